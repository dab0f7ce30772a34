"""What `quantize` takes, how near it stays, and what it refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.models import from_pretrained, save_pretrained
from tests.helpers import assert_equal, randn


def quantised(model):
    return [path.removesuffix(".integers") for path in fl.state(model) if "integers" in path]


def test_8_bits_are_within_half_a_step_and_4_beat_plain_rounding():
    weight = randn(64, 40)
    weight[:, 0] = 0
    dense = fl.Dense(64, 40, init=weight)
    error = abs(np.asarray(fl.quantize(dense).weight) - weight)
    assert (error <= abs(weight).max(0, keepdims=True) / 253.9).all()
    groups = weight[:, 1:].reshape(2, 32, -1)
    step = abs(groups).max(1, keepdims=True) / 7
    plain = np.square(np.round(groups / step) * step - groups).sum()
    assert np.square(np.asarray(fl.quantize(dense, bits=4).weight) - weight).sum() < 0.75 * plain


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_still_shows(bits, value):
    weight = randn(32, 2)
    weight[5, 1] = value
    y = fl.quantize(fl.Dense(32, 2, init=weight), bits=bits)(randn(1, 32))
    assert np.isfinite(y).tolist() == [[True, False]]


def test_ties_and_a_classifier_stay_wide_and_only_the_weights_are_frozen():
    first = fl.Dense(4, 4)
    model = fl.Chain(first, fl.Dense(4, 4, init=first.weight), fl.Dense(4, 2), fl.Dense(2, 2))
    assert quantised(fl.quantize(model)) == ["layers.2", "layers.3"]
    assert quantised(fl.quantize(model, "layers.-1")) == ["layers.3"]
    part = fl.quantize(fl.freeze(model, "layers.3"), "layers.[23]")[2:]
    assert [*fl.state(part, trainable=True)] == ["layers.0.bias"]
    assert repr(part[0]).startswith("QuantizedDense(4, 2, bits=8)")
    bert = fl.models.bert(vocab=5, dim=4, depth=1, heads=1, classes=2)
    assert {path.split(".")[0] for path in quantised(fl.quantize(bert))} == {"blocks"}


@pytest.mark.parametrize(("bits", "dtype"), [(8, jnp.bfloat16), (4, None)])
def test_loading_gives_what_quantize_does_and_a_file_keeps_it(bits, dtype, tmp_path):
    save_pretrained(tmp_path, fl.models.gpt2(vocab=5, context=4, dim=32, depth=1, heads=2))
    model = from_pretrained(tmp_path, bits=bits, dtype=dtype)
    fl.save(tmp_path / "file", model)
    expected = fl.quantize(from_pretrained(tmp_path, dtype=dtype), bits=bits)
    for other in (expected, fl.load(tmp_path / "file")):
        assert jax.tree.structure(other) == jax.tree.structure(model)
        assert_equal(other, model)
    with pytest.raises(ValueError, match=r"q_proj is quantised.*save_adapter"):
        save_pretrained(tmp_path, model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fl.quantize(x, bits=4), "layers.1 has 6 inputs, which groups of 32 do not"),
        (lambda x: fl.quantize(x, bits=2), "8 or 4"),
        (lambda x: fl.quantize(x, group=2), "leave group out"),
        (lambda x: fl.quantize(x, bits=4, group=3), "must be even"),
        (lambda x: fl.quantize(x, "layers.2"), "matches nothing that is or holds a Dense"),
        (lambda x: fl.quantize(fl.quantize(x)), "no Dense to quantise"),
        (lambda x: fl.quantize(fl.lora(x)), "quantize before lora"),
        (lambda x: fl.quantize(fl.WeightNorm(x[0]), "layer"), "computed by a norm"),
        (lambda x: fl.lora(fl.quantize(x), train="layers.1"), "layers.1 is quantised"),
        (lambda x: fl.lora(fl.quantize(x), train="layers.-2"), "layers.1 is quantised"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(fl.Chain(fl.Dense(32, 6), fl.Dense(6, 2), fl.LayerNorm(2)))
