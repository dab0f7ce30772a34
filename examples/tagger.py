"""A tagger on padded sequences: for each token, does it appear again in its sequence, and where?

The data is generated. Tags are 0 for nowhere else, 1 for later only, and 2 for earlier.
"""

import jax.numpy as jnp
import numpy as np
import optax

import fluxlike as fl

VOCAB, LONGEST = 6, 10


def example(rng):
    tokens = rng.integers(VOCAB, size=rng.integers(2, LONGEST + 1))
    tags = [2 if t in tokens[:i] else int(t in tokens[i + 1 :]) for i, t in enumerate(tokens)]
    return tokens, np.array(tags)


def pad(batch, rng):
    """Pad with -1 to one length, so that the step compiles once."""
    return tuple(
        np.stack([np.pad(row, (0, LONGEST - len(row)), constant_values=-1) for row in part])
        for part in batch
    )


def loss(model, tokens, tags):
    mask = tokens >= 0
    scores = model(tokens, mask=mask)
    right = fl.accuracy(scores, tags, mask=mask, agg=jnp.sum)
    return fl.logitcrossentropy(scores, tags, mask=mask), {"accuracy": (right, mask.sum())}


def main(epochs=30):
    fl.seed(0)
    rng = np.random.default_rng(0)
    training, held_out = fl.splitobs([example(rng) for _ in range(2560)], 0.8)
    model = fl.Chain(
        fl.Embedding(VOCAB, 16),
        fl.Bidirectional(fl.GRU(16, 32), fl.GRU(16, 32)),
        fl.Dense(64, 32, fl.relu),
        fl.Dense(32, 3),
    )
    history = fl.Trainer(loss, model | fl.gpu, optax.adam(1e-2)).fit(
        fl.DataLoader(training, 64, shuffle=True, transform=pad),
        epochs,
        validation=fl.DataLoader(held_out, 256, transform=pad),
        callbacks=[fl.EarlyStopping(patience=3)],
    )
    print(f"Held-out accuracy: {history['val_accuracy'][-1]:.1%} of tokens")
    return history["val_accuracy"][-1]


if __name__ == "__main__":
    main()
