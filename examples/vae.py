"""A variational autoencoder on scikit-learn's digits. It draws its noise with `rng()`."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import fluxlike as fl


class VAE(fl.Layer):
    def __init__(self, pixels, hidden, latent):
        self.encoder = fl.Chain(fl.Dense(pixels, hidden, fl.relu), fl.Dense(hidden, 2 * latent))
        self.decoder = fl.Chain(fl.Dense(latent, hidden, fl.relu), fl.Dense(hidden, pixels))

    def __call__(self, x):
        mean, log_var = jnp.split(self.encoder(x), 2, axis=-1)
        z = mean + jnp.exp(log_var / 2) * jax.random.normal(self.rng(), mean.shape)
        return self.decoder(z), mean, log_var


def loss(model, x):
    logits, mean, log_var = model(x)
    reconstruction = fl.logitbinarycrossentropy(logits, x, agg=jnp.sum) / len(x)
    divergence = (jnp.exp(log_var) + mean**2 - 1 - log_var).sum(-1).mean() / 2
    return reconstruction + divergence, {"divergence": divergence}


def main(epochs=100):
    fl.seed(0)
    training, held_out = fl.splitobs(load_digits().data / 16, 0.9, shuffle=True)
    trainer = fl.Trainer(loss, VAE(64, 128, 4) | fl.gpu, optax.adam(3e-3))
    history = trainer.fit(fl.DataLoader(training, 64, shuffle=True), epochs, validation=held_out)
    print(f"Held-out negative ELBO: {history['val_loss'][-1]:.1f} nats. New digits:")
    images = fl.sigmoid(trainer.model.decoder(jax.random.normal(jax.random.key(0), (6, 4))))
    for rows in fl.read(images).reshape(6, 8, 8).swapaxes(0, 1):
        print("  ".join("".join(" .+#"[int(3.99 * pixel)] for pixel in row) for row in rows))
    return history["val_loss"]


if __name__ == "__main__":
    main()
