"""A DCGAN on scikit-learn's digits: two models and two optimisers, stepped by hand."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

import fluxlike as fl

NOISE = 16


def build():
    generator = fl.Chain(
        fl.ConvTranspose((2, 2), NOISE, 64, bias=False), fl.BatchNorm(64, fl.relu),
        fl.ConvTranspose((4, 4), 64, 32, stride=2, pad=1, bias=False), fl.BatchNorm(32, fl.relu),
        fl.ConvTranspose((4, 4), 32, 1, fl.tanh, stride=2, pad=1),
    )  # fmt: skip
    critic = fl.Chain(
        fl.Conv((4, 4), 1, 32, fl.leakyrelu, stride=2, pad=1), fl.Dropout(0.1),
        fl.Conv((4, 4), 32, 64, fl.leakyrelu, stride=2, pad=1), fl.flatten, fl.Dense(256, 1),
    )  # fmt: skip
    return generator, critic


def judged(scores, label):
    return fl.logitbinarycrossentropy(scores, jnp.full_like(scores, label))


# Both models are in each pass, so both are in training mode.
@fl.in_training
def critic_loss(models, real):
    generator, critic = models
    fake = generator(jax.random.normal(generator.rng(), (len(real), 1, 1, NOISE)))
    return judged(critic(real), 1) + judged(critic(fake), 0)


@fl.in_training
def generator_loss(models, count):
    generator, critic = models
    return judged(critic(generator(jax.random.normal(generator.rng(), (count, 1, 1, NOISE)))), 1)


@jax.jit
def step(models, opts, real, key):
    (generator, critic), (first, second) = models, jax.random.split(key)
    (_, (generator, critic)), (grads,) = fl.withgradient(
        lambda c: critic_loss((generator, c), real, key=first), critic
    )
    critic_opt, critic = fl.update(opts[1], critic, grads)
    (_, (generator, _)), (grads,) = fl.withgradient(
        lambda g: generator_loss((g, critic), len(real), key=second), generator
    )
    generator_opt, generator = fl.update(opts[0], generator, grads)
    return (generator, critic), (generator_opt, critic_opt)


def main(epochs=40):
    fl.seed(0)
    digits = load_digits().images[..., None] / 8 - 1
    models = build() | fl.gpu
    opts = tuple(fl.setup(optax.adam(1e-3, b1=0.5), model) for model in models)
    data, key = fl.DataLoader(digits | fl.gpu, 64, shuffle=True, partial=False), jax.random.key(0)
    for _ in range(epochs):
        for real in data:
            key, subkey = jax.random.split(key)
            models, opts = step(models, opts, real, subkey)
    images = fl.read(fl.predict(models[0], jax.random.normal(key, (256, 1, 1, NOISE))))
    for rows in images[:6, ..., 0].swapaxes(0, 1):
        print("  ".join("".join(" .+#"[int(1.99 * (pixel + 1))] for pixel in row) for row in rows))
    gap = float(abs(images.mean(0) - digits.mean(0)).mean())
    print(f"The mean generated image is within {gap:.2f} of the mean real one, on a scale of 2")
    return gap


if __name__ == "__main__":
    main()
