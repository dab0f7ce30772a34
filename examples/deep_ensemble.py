"""Five networks trained at once. Where they disagree, the input is unlike the training data."""

import jax.numpy as jnp
import numpy as np
import optax

import fluxlike as fl


def network():
    return fl.Chain(
        fl.Dense(1, 32, bias=False),
        fl.BatchNorm(32, fl.relu),
        fl.Dropout(0.05),
        fl.Dense(32, 32, fl.relu),
        fl.Dense(32, 1),
    )


def loss(ensemble, x, y):
    predictions = ensemble(x)  # (N, members, 1)
    return fl.mse(predictions, jnp.broadcast_to(y[:, None], predictions.shape))


def main(epochs=100):
    fl.seed(0)
    x = np.linspace(-1, 1, 256)[:, None]
    data = fl.DataLoader((x, np.cos(3 * x)), 64, shuffle=True)
    ensemble = fl.Ensemble(*[network() for _ in range(5)]) | fl.gpu
    ensemble = fl.train(loss, ensemble, data, optax.adam(1e-2), epochs)
    near, far = (fl.read(fl.predict(ensemble, inputs).std(1).mean()) for inputs in (x, x + 4))
    print(f"The members differ by {near:.3f} on the training range, and by {far:.3f} far from it")
    return near, far


if __name__ == "__main__":
    main()
