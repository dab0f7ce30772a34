"""A character-level LSTM that learns a text file, by default this one, and then writes."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import fluxlike as fl

WINDOW = 48


def loss(model, windows):
    return fl.logitcrossentropy(model(windows[:, :-1]), windows[:, 1:])


@jax.jit
def next_letter(model, state, letter, key):
    y, state = model["lstm"].cell(model["embed"](letter), state)
    return state, jax.random.categorical(key, model["head"](y) / 0.5)


def main(path=__file__, steps=600):
    fl.seed(0)
    text = Path(path).read_text()
    alphabet = sorted(set(text))
    codes = fl.read(fl.onehotbatch(text, alphabet).indices)
    windows = np.lib.stride_tricks.sliding_window_view(codes, WINDOW + 1)
    model = fl.Chain(
        embed=fl.Embedding(len(alphabet), 32),
        lstm=fl.LSTM(32, 128),
        head=fl.Dense(128, len(alphabet)),
    )
    data = fl.DataLoader(windows, 32, shuffle=True, partial=False)
    trainer = fl.Trainer(
        loss, model | fl.gpu, optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-2))
    )
    history = trainer.fit(data, steps=int(steps))

    model, state, letters = trainer.model, None, [codes[0]]
    for key in jax.random.split(jax.random.key(0), 300):
        state, letter = next_letter(model, state, letters[-1], key)
        letters.append(letter)
    print("".join(alphabet[code] for code in fl.read(letters)))
    return history["loss"]


if __name__ == "__main__":
    main(*sys.argv[1:])
