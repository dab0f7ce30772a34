"""The functions that take data, each with a call."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_close

# Every type holds these exactly.
FLOATS = np.array([[0.25, 0.5, 0.25], [0.5, 0.125, 0.375], [0.0, 0.0, 1.0], [0.75, 0.25, 0.0]])
CLASSES = np.array([2, 0, 1, 1])
KEPT = np.array([True, False, True, True])


def _step(x, y, mask):
    def loss(m, x, y, mask):
        return fl.logitcrossentropy(m(x), y, mask=mask)

    trainer = fl.Trainer(loss, fl.Dense(3, 3), optax.sgd(1))
    trainer.step(x, y, mask)
    trainer.fit(fl.DataLoader((x, y, mask), 4))
    return trainer.model, fl.evaluate(loss, trainer.model, (x, y, mask))


def _each(names, call):
    return {name: lambda *data, name=name: call(getattr(fl, name), *data) for name in names.split()}


# Each takes floats, classes and a mask.
FUNCTIONS = {
    **_each(
        "crossentropy logitcrossentropy kldivergence focal_loss accuracy dice_coeff_loss "
        "tversky_loss",
        lambda f, x, y, mask: f(x, y, mask=mask),
    ),
    **_each(
        "mae mse msle huber_loss poisson_loss binarycrossentropy logitbinarycrossentropy "
        "binary_focal_loss siamese_contrastive_loss",
        lambda f, x, y, mask: (f(x, FLOATS[::-1], mask=mask), f(FLOATS[::-1], x)),
    ),
    **_each("hinge_loss squared_hinge_loss", lambda f, x, y, mask: f(x, -np.ones((4, 3)))),
    **_each("relu flatten onecold", lambda f, x, y, mask: f(x)),
    "class weights": lambda x, y, mask: fl.logitcrossentropy(FLOATS.T, CLASSES[:3], weight=y),
    "label_smoothing": lambda x, y, mask: fl.label_smoothing(x, 0.1),
    "from_layout": lambda x, y, mask: fl.from_layout(x, "HW"),
    "onehotbatch": lambda x, y, mask: (fl.onehotbatch(y, 3), fl.onehotbatch(x, np.arange(9) / 8)),
    "one-hot arrays": lambda x, y, mask: (
        fl.OneHotArray(y, 4)[mask] @ x,
        fl.onehot(0, 3)[None] - x,
    ),
    "Embedding": lambda x, y, mask: fl.Embedding(3, 2, padding_idx=1)(y, mask=mask),
    "EmbeddingBag": lambda x, y, mask: fl.EmbeddingBag(3, 2)(y, mask=mask),
    "Dense": lambda x, y, mask: fl.SkipConnection(fl.Dense(3, 3), jnp.add)(x, mask=mask),
    "LayerNorm": lambda x, y, mask: fl.LayerNorm(3)(x, mask=mask),
    "GRU": lambda x, y, mask: fl.GRU(3, 2)(x, mask=mask),
    "a state": lambda x, y, mask: fl.RNNCell(3, 3)(FLOATS, x),
    "attention": lambda x, y, mask: fl.MultiHeadAttention(3, heads=1)(x, mask=mask),
    "init": lambda x, y, mask: fl.f32(fl.Dense(4, 3, init=x)),
    "replace": lambda x, y, mask: fl.replace(fl.Dense(4, 3), {"weight": x}),
    "restructure": lambda x, y, mask: fl.restructure(fl.Dense(3, 1), y),
    "predict": lambda x, y, mask: [fl.predict(fl.Dense(3, 2), x, batchsize=n) for n in (None, 2)],
    "DataLoader": lambda *data: list(fl.DataLoader(fl.splitobs(data, 3)[0], 2)),
    "training": _step,
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def assert_one_result(function, forms):
    def result(form):
        fl.seed(0)
        return function(*map(form, (FLOATS, CLASSES, KEPT)))

    expected = result(np.asarray)
    for label, form in forms.items():
        try:
            assert_close(result(form), expected, 0.01 if "float16" in label else 1e-6)
        except Exception as error:
            error.add_note(f"The form: {label}")
            raise
