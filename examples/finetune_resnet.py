"""Train a new head on a frozen, pretrained ResNet-18.

    python examples/finetune_resnet.py [FOLDER]

FOLDER holds one folder of images for each class. Without it, scikit-learn's digits are used,
which are E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository.
"""

import sys
from pathlib import Path

import numpy as np
import optax
from PIL import Image, ImageOps

import fluxlike as fl

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])  # ImageNet's


def read_folder(folder):
    suffixes = Image.registered_extensions()
    paths = sorted(path for path in Path(folder).glob("*/*") if path.suffix.lower() in suffixes)
    if not paths:
        raise SystemExit(f"{folder} must hold one folder of images for each class")
    return map(Image.open, paths), [path.parent.name for path in paths]


def read_digits():
    from sklearn.datasets import load_digits

    digits = load_digits()
    return map(Image.fromarray, (digits.images * 255 / 16).astype(np.uint8)), digits.target


def prepare(batch, rng):
    images, labels = batch
    return (images / np.float32(255) - MEAN) / STD, labels


def loss(model, x, y):
    logits = model(x)
    return fl.logitcrossentropy(logits, y), {"accuracy": fl.accuracy(logits, y)}


def main(folder=None, *, size=None, epochs=5):
    """The tuned model, and its accuracy on a fifth of the images that it was not trained on."""
    fl.seed(0)
    pictures, names = read_folder(folder) if folder else read_digits()
    size = size or (224 if folder else 64)
    images = np.stack([ImageOps.fit(p.convert("RGB"), (size, size)) for p in pictures])
    classes, labels = np.unique(names, return_inverse=True)
    train, test = fl.splitobs((images, labels), at=0.8, shuffle=True)

    model = fl.models.resnet(18, classes=len(classes), pretrained="timm/resnet18.a1_in1k")
    model = fl.thaw(fl.freeze(model), "layers.head") | fl.gpu

    data = fl.DataLoader(train, batchsize=32, shuffle=True, transform=prepare)
    model = fl.train(loss, model, data, optax.adam(1e-2), epochs=epochs)
    _, metrics = fl.evaluate(loss, model, fl.DataLoader(test, batchsize=32, transform=prepare))
    return model, metrics["accuracy"]


if __name__ == "__main__":
    print(f"accuracy on held-out images: {main(*sys.argv[1:])[1]:.1%}")
