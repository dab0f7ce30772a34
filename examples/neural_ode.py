"""Learn the equation of a damped pendulum from its paths, through a diffrax solver."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fluxlike as fl

TIMES = np.linspace(0, 3, 16)


def pendulum(state):
    angle, speed = state
    return jnp.array([speed, -jnp.sin(angle) - 0.3 * speed])


def paths(field, starts):
    """The solution of `dy/dt = field(y)` from each start, as `(N, times, 2)`."""
    term = diffrax.ODETerm(lambda t, y, args: field(y))

    def solve(start):
        saved = diffrax.SaveAt(ts=TIMES)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 3, 0.2, start, saveat=saved, max_steps=16
        ).ys

    return jax.vmap(solve)(starts)


def loss(model, observed):
    return fl.mse(paths(model, observed[:, 0]), observed)


def main(steps=400):
    """The error on paths from unseen starts, before and after training."""
    fl.seed(0)
    starts = np.random.default_rng(0).uniform(-1.5, 1.5, (80, 2)).astype(np.float32)
    train, test = fl.splitobs(paths(pendulum, starts), at=64)
    model = fl.Chain(fl.Dense(2, 32, fl.tanh), fl.Dense(32, 2))
    trained = fl.train(loss, model, [(train,)], optax.adam(2e-2), epochs=steps)
    return fl.evaluate(loss, model, (test,)), fl.evaluate(loss, trained, (test,))


if __name__ == "__main__":
    print("mean squared error: {:.2g} before, {:.2g} after".format(*main()))
