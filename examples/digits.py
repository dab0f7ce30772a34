"""Train a small convolutional network on scikit-learn's bundled 8x8 digits.

The digits are E. Alpaydin and C. Kaynak's, from the UCI Machine Learning Repository.
"""

import optax
from sklearn.datasets import load_digits

import fluxlike as fl


def load():
    """Training and held-out images, `(N, 8, 8, 1)` from 0 to 1, with their labels."""
    digits = load_digits()
    return fl.splitobs((digits.images[..., None] / 16, digits.target), 0.8, shuffle=True, seed=0)


def loss(model, x, y):
    return fl.logitcrossentropy(model(x), y)


def train(epochs=30, progress=True):
    fl.seed(0)
    model = fl.Chain(
        fl.Conv((3, 3), 1, 32, pad="same"), fl.BatchNorm(32, fl.relu), fl.MaxPool((2, 2)),
        fl.flatten, fl.Dropout(0.3), fl.Dense(512, 10),
    ) | fl.gpu  # fmt: skip
    data = fl.DataLoader(load()[0], batchsize=64, shuffle=True)
    return fl.train(loss, model, data, optax.adam(1e-3), epochs=epochs, progress=progress)


def main():
    model = train()
    images, labels = load()[1]
    accuracy = float(fl.read(fl.accuracy(model(images), labels)))
    device = fl.get_device(model)
    print(model)
    print(f"Device: {device} ({device.device_kind})")
    print(f"Held-out accuracy: {accuracy:.1%}")
    return model, accuracy


if __name__ == "__main__":
    main()
