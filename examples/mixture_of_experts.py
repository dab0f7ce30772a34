"""A mixture of experts on scikit-learn's digits. Each layer records a loss that balances them."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import fluxlike as fl


class Mixture(fl.Layer):
    """Each row is answered by the expert that the router likes best. All of them run."""

    def __init__(self, dim, experts):
        self.router = fl.Dense(dim, experts, fl.softmax)
        self.experts = fl.Ensemble(
            *[fl.Chain(fl.Dense(dim, dim, fl.relu), fl.Dropout(0.1)) for _ in range(experts)]
        )

    def __call__(self, x):
        scores = self.router(x)
        chosen = jax.nn.one_hot(scores.argmax(-1), len(self.experts))
        shares = chosen.mean(0)
        # It is 1 when the experts share the rows evenly, and their number when one has them all.
        fl.record(self, imbalance=len(self.experts) * shares @ scores.mean(0))
        return x + jnp.einsum("ne,ned->nd", chosen * scores, self.experts(x))


def main(epochs=30, weight=0.1):
    def loss(model, x, y):
        logits = model(x)
        (imbalances,) = fl.recorded(model, "imbalance")  # one entry, with a value for each layer
        metrics = {"accuracy": fl.accuracy(logits, y), "imbalance": imbalances.mean()}
        return fl.logitcrossentropy(logits, y) + weight * imbalances.mean(), metrics

    fl.seed(0)
    digits = load_digits()
    training, held_out = fl.splitobs((digits.data / 16, digits.target), 1536, shuffle=True)
    model = fl.Chain(fl.Dense(64, 32), fl.Stack(Mixture(32, 4), Mixture(32, 4)), fl.Dense(32, 10))
    trainer = fl.Trainer(loss, model | fl.gpu, optax.adam(3e-3))
    history = trainer.fit(fl.DataLoader(training, 64, shuffle=True), epochs, validation=held_out)
    accuracy, imbalance = history["val_accuracy"][-1], history["val_imbalance"][-1]
    print(f"Held-out accuracy {accuracy:.1%}, imbalance {imbalance:.2f}")
    return accuracy, imbalance


if __name__ == "__main__":
    main()
