"""A convolutional network on Fashion-MNIST, with augmentation, a schedule and validation.

The data is Han Xiao, Kashif Rasul and Roland Vollgraf's, from Zalando Research. Give a folder with
its four .gz files, such as /usr/share/datasets/fashion-mnist from Debian's dataset-fashion-mnist.
Files that are not in the folder are downloaded into it.
"""

import argparse
import gzip
import time
import urllib.request
from pathlib import Path

import numpy as np
import optax

import fluxlike as fl

SOURCE = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"


def read(path, source, header):
    if not path.exists():
        with urllib.request.urlopen(source + path.name) as response:
            content = response.read()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def load(folder, part, source):
    images = read(Path(folder, f"{part}-images-idx3-ubyte.gz"), source, 16)
    labels = read(Path(folder, f"{part}-labels-idx1-ubyte.gz"), source, 8)
    return images.reshape(-1, 28, 28, 1) / np.float32(255), labels


def mirror(batch, rng):
    images, labels = batch
    return np.where(rng.random((len(images), 1, 1, 1)) < 0.25, images[:, :, ::-1], images), labels


def block(channels):
    conv = fl.Conv((3, 3), ..., channels, pad="same", bias=False)
    return fl.Chain(conv, fl.MaxPool((2, 2)), fl.BatchNorm(channels, fl.relu))


def loss(model, x, y):
    scores = model(x)
    return fl.logitcrossentropy(scores, y), {"accuracy": fl.accuracy(scores, y)}


def main(folder="fashion-mnist", epochs=10, plot=None, source=SOURCE):
    fl.seed(0)
    training, validation = fl.splitobs(load(folder, "train", source), 0.95)
    test = load(folder, "t10k", source)
    layers = (
        block(32),
        block(64),
        fl.flatten,
        fl.Dropout(0.25),
        fl.Dense(..., 256, fl.relu),
        fl.Dense(256, 10),
    )
    model = fl.autosize((1, 28, 28, 1), fl.Chain(*layers)) | fl.gpu
    data = fl.DataLoader(training, 128, shuffle=True, transform=mirror)
    schedule = optax.cosine_onecycle_schedule(epochs * len(data), 2e-3, pct_start=0.2)

    start = time.perf_counter()
    trainer = fl.Trainer(loss, model, optax.adamw(schedule, weight_decay=0.05))
    history = trainer.fit(data, epochs, validation=fl.DataLoader(validation, 500))
    seconds = time.perf_counter() - start
    _, metrics = fl.evaluate(loss, trainer.model, fl.DataLoader(test, 500))
    device = fl.get_device(model).device_kind
    print(f"Test accuracy {metrics['accuracy']:.2%} after {seconds:.0f} s on {device}")
    if plot:
        history.plot(plot)
    return metrics["accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="fashion-mnist")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--plot", help="a file for the learning curves")
    main(**vars(parser.parse_args()))
