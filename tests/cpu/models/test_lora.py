"""What `lora` adapts and freezes, and what `merge_lora` gives back."""

import jax
import jax.numpy as jnp
import pytest

import fluxlike as fl
from tests.helpers import KEY, assert_close, assert_equal, randn
from tests.samples.language import worn

X = randn(3, 4)


def dense(**options):
    return fl.Dense(4, 4, fl.tanh, **options)


def trainable(model):
    return list(fl.state(model, trainable=True))


def tuned(model):
    """As if it had been trained."""
    return fl.replace(model, worn(fl.state(model, trainable=True)))


def shared():
    layer = dense()
    return fl.Chain(fl.Chain(layer), dense(), layer)


class Reader(fl.Layer):
    def __init__(self):
        self.layer = dense()

    def __call__(self, x):
        return x @ self.layer.weight.T + self.layer.bias[None]


MODELS = {
    "alone": dense,
    "shared": shared,
    "stack": lambda: fl.Stack(dense(), dense(bias=True)),
    "partly frozen": lambda: fl.freeze(fl.Chain(dense(), fl.BatchNorm(4)), "layers.1", "**.bias"),
    "attention": lambda: fl.MultiHeadAttention(4, heads=2),
    "reads the weight": Reader,
}


@pytest.mark.parametrize("name", MODELS)
def test_outputs_start_unchanged_and_merging_gives_the_first_structure(name):
    model = MODELS[name]()
    assert_close(fl.lora(model, rank=2)(X), model(X), 1e-6)
    adapted = tuned(fl.lora(model, rank=2))
    merged = fl.merge_lora(adapted)
    assert all(path.endswith(("down", "up")) for path in trainable(adapted))
    assert jax.tree.structure(merged) == jax.tree.structure(model) and repr(merged) == repr(model)
    assert_close(merged(X), adapted(X), 1e-4)
    assert abs(merged(X) - model(X)).max() > 0.1


def test_the_change_is_scaled_by_alpha_over_rank():
    model = dense()
    adapted = tuned(fl.lora(model, rank=2, alpha=3))
    assert_close(fl.merge_lora(adapted).weight, model.weight + 1.5 * adapted.down @ adapted.up)


def test_globs_choose_what_is_adapted_and_what_is_trained_in_full():
    model = fl.Chain(a=fl.Chain(dense()), b=dense(), norm=fl.LayerNorm(4))
    assert trainable(fl.lora(model, "layers.a", train=["**.norm.bias"])) == [
        *("layers.a.layers.0.down", "layers.a.layers.0.up", "layers.norm.bias")
    ]
    for globs, options, message in [
        (["layers.c"], {}, "matches nothing"),
        (["layers.norm"], {}, r"holds a Dense.*'layers\.a\.layers\.0'.*'\*\*\.b'"),
        ([], {"train": "head"}, "matches nothing"),
        ([], {"rank": 0}, "rank"),
    ]:
        with pytest.raises(ValueError, match=message):
            fl.lora(model, *globs, **options)
    with pytest.raises(ValueError, match="already has adapters"):
        fl.lora(fl.lora(model))
    with pytest.raises(ValueError, match="no adapters"):
        fl.merge_lora(model)


def test_a_negative_index_counts_from_the_end():
    model = fl.Chain(dense(), fl.Chain(dense(), dense()), dense())
    paths = trainable(fl.lora(model, "layers.-2.layers.-1", train="layers.-1"))
    assert paths == trainable(fl.lora(model, "layers.1.layers.1", train="layers.2"))
    assert "layers.2.weight" in trainable(fl.lora(model, train="layers.-1"))


def test_what_is_no_glob_is_named():
    for globs, options in [([8], {}), ([["layers.0"]], {}), ([], {"train": None})]:
        with pytest.raises(TypeError, match=r"expected .*glob"):
            fl.lora(fl.Chain(dense()), *globs, **options)


def test_a_familys_classifier_stays_trainable_inside_another_model():
    model = fl.Chain(fl.models.bert(vocab=9, dim=4, depth=1, heads=1, classes=2), fl.Dense(2, 2))
    paths = trainable(fl.lora(model, "**.q_proj"))
    assert [path.split(".", 2)[2].replace("layers.", "") for path in paths] == [
        *("blocks.0.attention.q_proj.down", "blocks.0.attention.q_proj.up"),
        *(
            "head.pooler.weight",
            "head.pooler.bias",
            "head.classifier.weight",
            "head.classifier.bias",
        ),
    ]


def test_a_tied_weight_is_adapted_only_if_named():
    first = dense()
    model = fl.Chain(first, dense(init=first.weight), dense())
    assert trainable(fl.lora(model)) == ["layers.2.down", "layers.2.up"]
    adapted = tuned(fl.lora(model, "layers.1"))
    with pytest.warns(UserWarning, match="untied"):
        assert_close(fl.merge_lora(adapted)(X), adapted(X), 1e-4)


def test_a_dense_that_computes_something_else_is_not_adapted_in_silence():
    model = fl.Chain(fl.WeightNorm(dense()), dense())
    with pytest.warns(UserWarning, match="without an adapter"):
        assert_close(fl.lora(model)(X), model(X))
    with pytest.raises(ValueError, match="unwrap"):
        fl.lora(model, "layers.0")


def test_merging_leaves_a_frozen_neighbour_frozen():
    pair = fl.merge_lora(fl.Chain(fl.freeze(dense()), fl.lora(fl.Chain(dense(), fl.Scale(4)))))
    assert len(trainable(pair)) == 4 and all(x.startswith("layers.1.") for x in trainable(pair))


@pytest.mark.parametrize("wrap", [lambda x: fl.Stack(*x), lambda x: fl.Chain(*map(fl.Remat, x))])
def test_merging_recalls_what_was_frozen_after_the_layers_have_moved(wrap):
    def moved(model):
        return fl.replace(model, {"layers.body": wrap(model["body"])})

    model = fl.freeze(fl.Chain(body=fl.Chain(dense(), dense()), last=fl.Scale(4)), "**.bias")
    assert trainable(fl.merge_lora(moved(fl.lora(model)))) == trainable(moved(model))


def test_a_key_gives_each_adapter_its_own_draw():
    model = fl.Chain(dense(), dense())
    first, second = (fl.lora(model, key=KEY) for _ in range(2))
    assert_equal(first, second)
    assert (first[0].down != first[1].down).all()


def test_a_half_precision_model_gets_wide_adapters_and_a_warning_at_the_merge():
    adapted = fl.lora(fl.bf16(dense()))
    assert adapted.up.dtype == jnp.float32 and adapted(X).dtype == jnp.bfloat16
    with pytest.warns(UserWarning, match="f32"):
        fl.merge_lora(adapted)
    assert fl.merge_lora(fl.f32(adapted)).weight.dtype == jnp.float32


def test_an_adapter_file_and_a_whole_file_both_come_back(tmp_path):
    model = MODELS["partly frozen"]()
    adapted = tuned(fl.lora(model))
    fl.save(tmp_path / "adapter", fl.state(adapted, trainable=True))
    assert_equal(fl.replace(fl.lora(model), fl.load(tmp_path / "adapter")), adapted)
    fl.save(tmp_path / "whole", adapted)
    assert trainable(fl.merge_lora(fl.load(tmp_path / "whole"))) == trainable(model)


def test_decoding_works_through_an_adapter():
    class Adapter(fl.Layer):
        def __init__(self, base):
            self.up, self.down, self.base = jnp.zeros((2, 8)), jnp.ones((8, 2)), base

        def __call__(self, x):
            return self.base(x) + x @ self.down @ self.up

    plain, x = fl.MultiHeadAttention(8, heads=2), randn(1, 3, 8)
    adapted = fl.map_layers(Adapter, plain, "q_proj")
    assert_close(adapted.decode(x, adapted.cache(1, 3))[0], plain(x, causal=True))
