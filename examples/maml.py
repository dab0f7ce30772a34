"""MAML: weights that fit any sine wave after a few steps on ten of its points."""

import numpy as np
import optax

import fluxlike as fl


def tasks(count=16, seed=0):
    """Endless batches of waves: the points to adapt on, and the points to be judged on."""
    rng = np.random.default_rng(seed)
    while True:
        x = rng.uniform(-3, 3, (count, 20, 1))
        y = rng.uniform(0.5, 2, (count, 1, 1)) * np.sin(
            x + rng.uniform(0, 2 * np.pi, (count, 1, 1))
        )
        yield x[:, :10], y[:, :10], x[:, 10:], y[:, 10:]


def adapted(model, x, y):
    def descend(model, _):
        (grads,) = fl.gradient(lambda m: fl.mse(m(x), y), model)
        return fl.fmap(lambda weight, grad: weight - 0.02 * grad, model, grads), None

    return fl.scan(descend, model, length=3)[0]


def loss(model, *batch):
    def one_task(x, y, new_x, new_y):
        return fl.mse(adapted(model, x, y)(new_x), new_y), fl.mse(model(new_x), new_y)

    after, before = fl.vmap(one_task)(*batch)
    return after.mean(), {"unadapted": before}


def main(steps=3000):
    fl.seed(0)
    model = fl.Chain(
        fl.BatchNorm(1),
        fl.Dense(1, 40, fl.tanh),
        fl.Dense(40, 40, fl.tanh),
        fl.Dropout(0.05),
        fl.Dense(40, 1),
    )
    model = fl.train(loss, model | fl.gpu, tasks(), optax.adam(3e-3), steps=steps)
    after, metrics = fl.evaluate(loss, model, next(tasks(256, seed=1)))
    print(f"Error on 256 new waves: {metrics['unadapted']:.2f}, and {after:.2f} after three steps")
    return metrics["unadapted"], after


if __name__ == "__main__":
    main()
