"""Fit a network with SciPy's L-BFGS, which sees the model as one flat vector."""

import jax
import numpy as np
import scipy.optimize

import fluxlike as fl


def main(steps=300):
    """A network fitted to the sine on [-3, 3], and SciPy's result."""
    fl.seed(0)
    x = np.linspace(-3, 3, 64)[:, None]
    flat, rebuild = fl.destructure(fl.Chain(fl.Dense(1, 16, fl.tanh), fl.Dense(16, 1)))

    @jax.jit
    @jax.value_and_grad
    def loss(flat):
        return fl.mse(rebuild(flat)(x), np.sin(x))

    def in_float64(flat):  # which is what SciPy works in
        value, gradient = loss(flat)
        return float(value), np.asarray(gradient, np.float64)

    result = scipy.optimize.minimize(
        in_float64,
        np.asarray(flat, np.float64),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": steps},
    )
    return rebuild(result.x), result


if __name__ == "__main__":
    _, result = main()
    print(f"mean squared error {result.fun:.1e} after {result.nit} steps")
