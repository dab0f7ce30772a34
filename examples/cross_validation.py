"""Pick a learning rate for the iris data by five-fold cross-validation, and plot the result."""

import matplotlib.pyplot as plt
import numpy as np
import optax
from sklearn.datasets import load_iris

import fluxlike as fl

RATES = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]


def loss(model, x, y):
    scores = model(x)
    return fl.logitcrossentropy(scores, y), {"accuracy": fl.accuracy(scores, y)}


def main(epochs=20):
    fl.seed(0)
    x, y = load_iris(return_X_y=True)
    model = fl.Chain(fl.Dense(4, 16, fl.relu), fl.Dense(16, 3))
    models, optimizers = [model] * len(RATES), [optax.adam(rate) for rate in RATES]
    losses = []
    for training, held_out in fl.kfolds((x, y), 5, shuffle=True, stratified=y):
        data = fl.DataLoader(training, 32, shuffle=True)
        results = fl.sweep(loss, models, data, optimizers, epochs, validation=held_out)
        losses.append([history.get("val_loss", [np.inf])[-1] for _, history in results])
    results.plot("last_fold.png", labels=RATES)

    means = np.mean(losses, 0)
    figure, panel = plt.subplots(layout="constrained")
    panel.errorbar(RATES, means, np.std(losses, 0), marker="o", capsize=3)
    panel.set(xscale="log", xlabel="learning rate", ylabel="held-out loss, over five folds")
    figure.savefig("rates.png")
    plt.close(figure)
    best = RATES[means.argmin()]
    print(f"The best rate is {best}, with a held-out loss of {means.min():.2f}; see rates.png")
    return best, means


if __name__ == "__main__":
    main()
