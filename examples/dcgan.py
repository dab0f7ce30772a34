"""A DCGAN on scikit-learn's digits: one model of two networks, and an optimiser for each."""

import jax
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
    return {"generator": generator, "critic": critic}


def generated(gan, count):
    generator = gan["generator"]
    return generator(jax.random.normal(generator.rng(), (count, 1, 1, NOISE)))


def judged(gan, images, label):
    return fl.logitbinarycrossentropy(gan["critic"](images), label)


# Each loss gets both networks, so both are in training mode.
def critic_loss(gan, real):
    return judged(gan, real, 1) + judged(gan, generated(gan, len(real)), 0)


def generator_loss(gan, real):
    return judged(gan, generated(gan, len(real)), 1)


def main(epochs=40):
    fl.seed(0)
    digits = load_digits().images[..., None] / 8 - 1
    gan, adam = build() | fl.gpu, optax.adam(1e-3, b1=0.5)
    critic_opt = fl.setup(adam, gan, only="critic")
    generator_opt = fl.setup(adam, gan, only="generator")
    data = fl.DataLoader(digits | fl.gpu, 64, shuffle=True, partial=False)
    for _ in range(epochs):
        for real in data:
            _, gan, critic_opt = fl.trainstep(critic_loss, gan, real, critic_opt)
            _, gan, generator_opt = fl.trainstep(generator_loss, gan, real, generator_opt)
    noise = jax.random.normal(jax.random.key(0), (256, 1, 1, NOISE))
    images = fl.read(gan["generator"](noise))
    for rows in images[:6, ..., 0].swapaxes(0, 1):
        print("  ".join("".join(" .+#"[int(1.99 * (pixel + 1))] for pixel in row) for row in rows))
    gap = float(abs(images.mean(0) - digits.mean(0)).mean())
    print(f"The mean generated image is within {gap:.2f} of the mean real one, on a scale of 2")
    return gap


if __name__ == "__main__":
    main()
