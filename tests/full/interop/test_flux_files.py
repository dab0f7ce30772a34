"""`load_flux` gives the answers that Flux's conventions give in NumPy, or says why it cannot."""

# ruff: noqa: RUF001 (Flux names its fields in Greek)

import re
import sys

import bson
import h5py
import jax.numpy as jnp
import numpy as np
import pytest

import fluxlike as fl
from fluxlike.interop.flux import records
from fluxlike.interop.flux.kinds import KINDS, NOT_IN_FLUX
from tests.full.interop import julia
from tests.full.interop.julia_files import datatype, lowered, save_bson, save_bson_state, save_jld2
from tests.helpers import assert_close, assert_equal

LAYOUTS = {2: "FN", 3: "FTN", 4: "WHCN", 5: "WHDCN"}
FORMATS = [save_jld2, save_bson, save_bson_state]
every_format = pytest.mark.parametrize("save", FORMATS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def load(twin, saved, path, save=save_bson, **options):
    save(path, {"model": saved})
    return fl.load_flux(twin, path, **options)


def assert_same_answer(model, saved, x, layout=None):
    """`x` is an input in Julia's layout, or its size."""
    x = julia.rand(*x) if isinstance(x, tuple) else x
    expected = saved(x)
    if x.dtype.kind == "i":
        actual = model(x.T)
    else:
        actual = model(fl.from_layout(x, layout or LAYOUTS[x.ndim]))
    assert_close(actual, fl.from_layout(expected, LAYOUTS[expected.ndim]).astype(np.float32), 2e-4)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def unflattened(x):
    return x.reshape(3, 2, 4, -1, order="F")


TOKENS = np.array([[0, 4], [2, 1], [3, 3]])
GEOMETRY = {"stride": (2, 1), "pad": (1, 0, 2, 1), "dilation": (1, 2)}
REVERSED = {"stride": (1, 2), "pad": [(2, 1), (1, 0)], "dilation": (2, 1)}

# Flux's model, its twin and an input. Sizes are often equal, so that shapes give nothing away.
CASES = {
    "dense": (
        julia.chain(
            julia.dense(3, 3, julia.relu),
            julia.dropout(),
            julia.dense(3, 3, bias=False),
            julia.softmax,
        ),
        lambda: fl.Chain(
            fl.Dense(3, 3, fl.relu), fl.Dropout(0.5), fl.Dense(3, 3, bias=False), fl.softmax
        ),
        (3, 4),
    ),
    "scale": (julia.scale(3, 3), lambda: fl.Scale(3, 3), (3, 3, 2)),
    "scale of an image": (julia.scale(3, 3, 3), lambda: fl.Scale(3, 3, 3), (3, 3, 3, 2)),
    "bilinear": (
        julia.chain(julia.bilinear(3, 3)),
        lambda: fl.Chain(lambda x: (x[:, :3], x[:, 3:]), fl.Bilinear(3, 3, 3)),
        (6, 2),
    ),
    "embedding": (julia.embedding(5, 5), lambda: fl.Embedding(5, 5), TOKENS),
    "bag": (julia.embedding_bag(5, 5), lambda: fl.EmbeddingBag(5, 5), TOKENS),
    "conv": (
        julia.conv((3, 3), 3, 3, julia.tanh),
        lambda: fl.Conv((3, 3), 3, 3, jnp.tanh),
        (6, 5, 3, 2),
    ),
    "grouped conv": (
        julia.conv((3, 2), 4, 6, groups=2, **GEOMETRY),
        lambda: fl.Conv((2, 3), 4, 6, groups=2, **REVERSED),
        (7, 6, 4, 2),
    ),
    "depthwise conv": (
        julia.conv((2, 2), 2, 4, groups=2),
        lambda: fl.DepthwiseConv((2, 2), 2, 4),
        (4, 3, 2, 2),
    ),
    "3-d conv": (julia.conv((2, 2, 2), 2, 2), lambda: fl.Conv((2, 2, 2), 2, 2), (5, 4, 3, 2, 2)),
    "crosscor": (
        julia.conv((3, 3), 3, 3, flip=False),
        lambda: fl.CrossCor((3, 3), 3, 3),
        (6, 5, 3, 2),
    ),
    "transposed conv": (
        julia.conv_transpose((3, 3), 4, 4, groups=2, outpad=(1, 0), **GEOMETRY),
        lambda: fl.ConvTranspose((3, 3), 4, 4, groups=2, outpad=(0, 1), **REVERSED),
        (4, 3, 4, 2),
    ),
    "norms of an image": (
        julia.chain(
            julia.conv((1, 1), 2, 4),
            julia.batch_norm(4, julia.sigmoid, eps=np.float32(0.1)),
            julia.batch_norm(4, kind="InstanceNorm"),
            julia.group_norm(4, 2),
            julia.layer_norm(4, 4, 4),
        ),
        lambda: fl.Chain(
            fl.Conv((1, 1), 2, 4),
            fl.BatchNorm(4, fl.sigmoid, eps=0.1),
            fl.InstanceNorm(4, affine=True, track_stats=True),
            fl.GroupNorm(4, 2),
            fl.LayerNorm((4, 4, 4)),
        ),
        (4, 4, 2, 2),
    ),
    "layer norm": (julia.layer_norm(4, f=julia.relu), lambda: fl.LayerNorm(4, fl.relu), (4, 3, 2)),
    **{
        f"{kind}, {age}": (
            julia.recurrent(kind, 3, 3, state0=state0),
            lambda kind=kind: getattr(fl, kind)(3, 3),
            (3, 4, 2),
        )
        for kind in ("RNN", "LSTM", "GRU", "GRUv3")
        for age, state0 in (("new", None), ("old", zeros))
    },
    "attention": (julia.attention(6, 2), lambda: fl.MultiHeadAttention(6, heads=2), (6, 4, 2)),
    "weight norm": (
        julia.chain(
            julia.weight_norm(julia.conv((2, 2), 2, 3), 4),
            julia.flatten,
            julia.weight_norm(julia.dense(18, 2), 1),
        ),
        lambda: fl.Chain(
            fl.WeightNorm(fl.Conv((2, 2), 2, 3)), fl.flatten, fl.WeightNorm(fl.Dense(18, 2))
        ),
        (4, 3, 2, 2),
    ),
    "containers": (
        julia.chain(
            a=julia.skip(julia.chain(julia.dense(3, 3), julia.tanh), julia.plus),
            f=julia.tanh,
            b=julia.parallel(julia.minus, julia.identity, julia.dense(3, 3)),
            c=julia.parallel(julia.minus, left=julia.dense(3, 3), right=julia.dense(3, 3)),
            d=julia.maxout(julia.dense(3, 3), julia.dense(3, 3)),
            e=julia.fusion(julia.plus, julia.dense(3, 3), julia.dense(3, 3)),
        ),
        lambda: fl.Chain(
            a=fl.SkipConnection(fl.Chain(fl.Dense(3, 3), fl.tanh), jnp.add),
            f=fl.tanh,
            b=fl.Parallel(jnp.subtract, fl.identity, fl.Remat(fl.Dense(3, 3))),
            c=fl.Parallel(jnp.subtract, left=fl.Dense(3, 3), right=fl.Dense(3, 3)),
            d=fl.Maxout(fl.Dense(3, 3), fl.Dense(3, 3)),
            e=fl.PairwiseFusion(jnp.add, fl.Dense(3, 3), fl.Dense(3, 3)),
            last=lambda outputs: outputs[-1],
        ),
        (3, 4),
    ),
    "dense after flatten": (
        julia.chain(
            julia.conv((3, 3), 1, 3, julia.relu),
            julia.max_pool((2, 3)),
            julia.flatten,
            julia.batch_norm(18),
            julia.dense(18, 2),
        ),
        lambda: fl.Chain(
            fl.Conv((3, 3), 1, 3, fl.relu),
            fl.MaxPool((3, 2)),
            fl.flatten,
            fl.BatchNorm(18),
            fl.Dense(18, 2),
        ),
        (8, 8, 1, 2),
    ),
    "image from a dense": (
        julia.chain(
            julia.dense(2, 24),
            julia.closure(unflattened),
            julia.conv((2, 2), 4, 8),
            julia.pixel_shuffle(2),
        ),
        lambda: fl.Chain(
            fl.Dense(2, 24),
            lambda x: x.reshape(-1, 2, 3, 4),
            fl.Conv((2, 2), 4, 8),
            fl.PixelShuffle(2),
        ),
        (2, 3),
    ),
    "layer norm along the width": (
        julia.chain(julia.conv((1, 1), 2, 3), julia.layer_norm(3)),
        lambda: fl.Chain(
            fl.Conv((1, 1), 2, 3),
            lambda x: x.swapaxes(2, 3),
            fl.LayerNorm(3),
            lambda x: x.swapaxes(2, 3),
        ),
        (3, 3, 2, 2),
    ),
    "upsample": (
        julia.chain(julia.conv((1, 1), 2, 2), julia.upsample((1, 2))),
        lambda: fl.Chain(fl.Conv((1, 1), 2, 2), fl.Upsample(scale=(2, 1))),
        (3, 3, 2, 2),
    ),
}


@every_format
@pytest.mark.parametrize("case", CASES)
def test_a_twin_gives_the_answer_of_flux(case, save, path):
    saved, twin, x = CASES[case]
    assert_same_answer(load(twin(), saved, path, save), saved, x)


def test_every_layer_is_known_or_refused():
    classes = [x for x in map(vars(fl).get, fl.__all__) if isinstance(x, type)]
    others = [x for x in classes if not issubclass(x, (*KINDS, *NOT_IN_FLUX))]
    assert {x for x in others if issubclass(x, fl.Layer)} == {fl.Layer, fl.Remat}


def test_a_dense_after_a_flattened_signal(path):
    saved = julia.chain(julia.conv((3,), 2, 3), julia.flatten, julia.dense(9, 2))
    twin = fl.Chain(fl.Conv((3,), 2, 3), fl.flatten, fl.Dense(9, 2))
    assert_same_answer(load(twin, saved, path), saved, (5, 2, 4), "TCN")


def test_structs_of_older_versions_of_flux(path):
    def first(layer, count):
        return layer.changed(dict([*layer.fields.items()][:count]))

    depthwise = first(julia.conv((2, 2), 2, 6, groups=2), 6)
    depthwise.kind = "Flux.DepthwiseConv"
    depthwise.fields["weight"] = depthwise.fields["weight"].reshape(2, 2, 3, 2, order="F")
    saved = julia.chain(first(julia.conv((2, 2), 1, 2, pad=(1, 1, 0, 0)), 6), depthwise)
    saved.fields["layers"][0].fields["pad"] = (1, 0)
    saved = julia.chain(saved, first(julia.batch_norm(6), 8))
    convs = fl.Chain(fl.Conv((2, 2), 1, 2, pad=(0, 1)), fl.DepthwiseConv((2, 2), 2, 6))
    assert_same_answer(load(fl.Chain(convs, fl.BatchNorm(6)), saved, path), saved, (4, 4, 1, 2))


class Started(fl.LSTM):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.state0 = fl.initialstates(self.cell)

    def __call__(self, x):
        return super().__call__(x, self.state0)


@every_format
def test_a_learned_initial_state_needs_a_place(save, path):
    saved = julia.recurrent("LSTM", 2, 3, state0=julia.rand)
    with pytest.raises(fl.CheckpointError, match=r"model\.cell\.state0 is a learned initial"):
        load(fl.LSTM(2, 3), saved, path, save)
    assert_same_answer(load(Started(2, 3), saved, path, save), saved, (2, 4, 5))


def test_an_lstm_of_flux_0_10_has_two_fields_for_its_state(path):
    saved = julia.recurrent("LSTM", 2, 3, state0=julia.rand)
    cell = saved.fields["cell"]
    fields = dict(cell.fields)
    h, c = (x.ravel() for x in fields.pop("state0"))
    old = {"cell": cell.changed(fields | {"h": h, "c": c}), "init": (h, c), "state": (h, c)}
    assert_same_answer(load(Started(2, 3), saved.changed(old), path), saved, (2, 4, 5))


class Net(fl.Layer):
    def __init__(self):
        self.conv = fl.Conv((2, 2), 1, 2)
        self.gain = 2.0
        self.heads = [fl.Dense(12, 3), fl.relu, fl.Dense(12, 3)]
        self.σ2 = jnp.zeros((3, 3))

    def __call__(self, x):
        x = fl.flatten(self.conv(x))
        return (self.heads[0](x) - self.heads[2](x)) @ self.σ2


def own_struct():
    conv, a, b, w = (
        julia.conv((2, 2), 1, 2),
        julia.dense(12, 3),
        julia.dense(12, 3),
        julia.rand(3, 3),
    )
    fields = {"gain": 2.0, "conv": conv, "heads": [a, julia.relu, b], "σ²": w}
    body = julia.chain(conv, julia.flatten, julia.parallel(julia.minus, a, b))
    return julia.Struct("Main.Net", fields, lambda x: w @ body(x))


@every_format
def test_a_users_struct_is_asked_for_what_its_code_hides(save, path):
    saved = own_struct()
    with pytest.raises(fl.CheckpointError, match=r"which Flux orders.*flattened=\{'heads.0'"):
        load(Net(), saved, path, save)
    model = load(Net(), saved, path, save, flattened={"heads.0": 2, "heads.2": 2})
    assert_same_answer(model, saved, (4, 3, 1, 2))


def test_names_count_and_not_their_order(path):
    a, b = julia.dense(2, 2), julia.dense(2, 2)
    model = load({"b": fl.Dense(2, 2), "a": fl.Dense(2, 2)}, {"a": a, "b": b}, path, save_jld2)
    assert_same_answer(model["a"], a, (2, 3))
    with pytest.raises(fl.CheckpointError, match=r"missing: c\n  unused: model\.b"):
        fl.load_flux({"a": fl.Dense(2, 2), "c": fl.Dense(2, 2)}, path)


def test_a_dict_and_a_vector_of_one_type_in_a_jld2_file(path):
    layers = [julia.embedding(5, 5), julia.embedding(5, 5)]
    with h5py.File(path, "w") as file:
        weights = [file.create_dataset(None, data=x.fields["weight"].T) for x in layers]
        file["_types/1"], file["_types/2"] = weights
        vector = np.array([(x.ref,) for x in weights], [("weight", h5py.ref_dtype)])
        entry = ("tables", file.create_dataset("_types/3", data=vector).ref)
        pair = [("first", h5py.string_dtype()), ("second", h5py.ref_dtype)]
        file["model"] = np.array([entry], pair)
    model = fl.load_flux({"tables": [fl.Embedding(5, 5), fl.Embedding(5, 5)]}, path)
    for ours, theirs in zip(model["tables"], layers, strict=True):
        assert_same_answer(ours, theirs, TOKENS)


def test_a_dict_with_strings_for_keys_in_a_bson_file(path):
    data = [["epoch", "model"], [3, lowered(DENSE, shared := {})]]
    document = {"tag": "struct", "type": datatype("Main.Base.Dict"), "data": data}
    path.write_bytes(bson.encode(document | {"_backrefs": [x for _, x in shared.values()]}))
    assert_same_answer(fl.load_flux(fl.Dense(2, 2), path, name="model"), DENSE, (2, 3))


def test_no_array_of_a_subclass_is_left_as_it_was(path):
    class Gated(fl.Remat):
        def __init__(self, layer):
            super().__init__(layer)
            self.gate = jnp.ones(2)

    with pytest.raises(fl.CheckpointError, match="missing: gate"):
        load(Gated(fl.Dense(2, 2)), DENSE, path)


@every_format
def test_ties_are_kept_and_must_be_in_the_file(save, path):
    shared, layer = julia.dense(2, 2), fl.Dense(2, 2)
    saved = julia.chain(shared, julia.tanh, shared)
    model = load(fl.Chain(layer, fl.tanh, layer), saved, path, save)
    assert len(fl.params(model)) == 2
    assert_same_answer(model, saved, (2, 3))
    with pytest.raises(fl.CheckpointError, match=r"layers\.1\.weight: is tied to layers\.0\."):
        load(fl.Chain(layer, layer), julia.chain(shared, julia.dense(2, 2)), path, save)


@every_format
def test_a_lazily_transposed_weight(save, path):
    table = julia.embedding(5, 5)
    head = julia.dense(5, 5, weight=table.fields["weight"].T)
    head.fields["weight"] = julia.Struct(
        "LinearAlgebra.Transpose", {"parent": table.fields["weight"]}
    )
    saved = julia.chain(table, head)
    model = load(fl.Chain(fl.Embedding(5, 5), fl.Dense(5, 5)), saved, path, save)
    assert_same_answer(model, saved, TOKENS)


def test_the_model_keeps_its_type_and_flags_and_the_file_may_be_compressed(path):
    saved = julia.dense(2, 3, weight=julia.rand(3, 2).astype(np.float64))
    save_jld2(path, {"model": saved}, compression="gzip")
    model = fl.load_flux(fl.freeze(fl.f16(fl.Dense(2, 3)), "bias"), str(path))
    assert_equal(fl.params(model), [saved.fields["weight"].T.astype(np.float16)])


def image_chain(*middle):
    return fl.Chain(fl.Conv((1, 1), 2, 2), *middle)


def saved_image_chain(*middle):
    return julia.chain(julia.conv((1, 1), 2, 2), *middle)


def pair():
    return fl.Dense(2, 2), fl.Dense(2, 2)


DENSE, POOL = julia.dense(2, 2), julia.max_pool((2, 3))

MISFITS = [
    (
        julia.dense(2, 3),
        lambda: fl.Dense(3, 2),
        "model.weight to have size (2, 3) in Julia, not (3,",
    ),
    (julia.dense(2, 2, bias=False), lambda: fl.Dense(2, 2), "missing: bias; Flux's layer has none"),
    (DENSE, lambda: fl.Dense(2, 2, bias=False), "unused: model.bias"),
    (julia.chain(DENSE), lambda: fl.Chain(*pair()), "missing: layers.1"),
    (julia.chain(DENSE, DENSE), lambda: fl.Chain(fl.Dense(2, 2)), "unused: model.layers.2"),
    (julia.dense(2, 2, weight=np.eye(2, dtype=int)), lambda: fl.Dense(2, 2), "weight holds int64"),
    (julia.conv((2, 2), 2, 2), lambda: fl.CrossCor((2, 2), 2, 2), "not Flux's CrossCor"),
    (julia.conv((2, 2), 2, 2, flip=False), lambda: fl.Conv((2, 2), 2, 2), "not Flux's Conv,"),
    (julia.conv_transpose((2, 2), 2, 2), lambda: fl.Conv((2, 2), 2, 2), "not Flux's Conv,"),
    (julia.conv((2,), 2, 4, groups=2), lambda: fl.Conv((2,), 1, 4), "needs groups=2, not 1"),
    (
        julia.conv((2, 2), 2, 2, stride=(2, 1)),
        lambda: fl.Conv((2, 2), 2, 2, stride=(2, 1)),
        "needs stride=(1, 2), not (2, 1)",
    ),
    (julia.conv((2,), 2, 2, pad=(0, 1)), lambda: fl.Conv((2,), 2, 2, pad="same"), "pad=((0, 1),)"),
    (julia.conv((2,), 2, 2, dilation=(2,)), lambda: fl.Conv((2,), 2, 2), "dilation=(2,)"),
    (julia.conv_transpose((2,), 2, 2, outpad=(1,)), lambda: fl.ConvTranspose((2,), 2, 2), "outpad"),
    (julia.batch_norm(2, eps=np.float32(1e-3)), lambda: fl.BatchNorm(2), "needs eps=0.001"),
    (julia.batch_norm(2), lambda: fl.BatchNorm(2, track_stats=False), "unused: model.μ"),
    (julia.batch_norm(2), lambda: fl.LayerNorm(2), "not Flux's LayerNorm"),
    (julia.group_norm(4, 2), lambda: fl.GroupNorm(4, 1), "needs groups=2"),
    (julia.attention(4, 2), lambda: fl.MultiHeadAttention(4, heads=1), "needs heads=2"),
    (julia.attention(4, 2), lambda: fl.MultiHeadAttention(4, heads=2, rotary=True), "rotary=False"),
    (julia.attention(4, 2), lambda: fl.MultiHeadAttention(4, heads=2, scale=1), "scale=None"),
    (julia.attention(4, 2), lambda: fl.MultiHeadAttention(4, heads=2, qk_norm=1), "q_norm: Flux's"),
    (julia.recurrent("GRUv3", 2, 2), lambda: fl.GRU(2, 2), "not Flux's GRUCell"),
    (
        julia.recurrent("GRU", 2, 2),
        lambda: fl.GRU(2, 2, hidden_bias=True),
        "cell.bias_hidden: Flux",
    ),
    (saved_image_chain(POOL), lambda: image_chain(fl.MaxPool((2, 3))), "needs window=(3, 2)"),
    (saved_image_chain(POOL), image_chain, "model.layers.2: the model has nothing there"),
    (
        saved_image_chain(julia.conv((1, 1), 2, 2)),
        lambda: image_chain(fl.MaxPool((2, 2)), fl.Conv((1, 1), 2, 2)),
        "layers.1: the file has no MaxPool",
    ),
    (
        saved_image_chain(julia.upsample((2, 2))),
        lambda: image_chain(fl.Upsample(scale=3)),
        "scale=",
    ),
    (
        saved_image_chain(julia.batch_norm(2), julia.layer_norm(2)),
        lambda: image_chain(fl.BatchNorm(2), fl.LayerNorm(2)),
        "layers.2: on an image, Flux's layer works along the width",
    ),
    (
        julia.chain(a=DENSE, b=DENSE),
        lambda: fl.Chain(b=fl.Dense(2, 2), a=fl.Dense(2, 2)),
        "has the layers ['a', 'b'], but the model has ['b', 'a']",
    ),
    (
        julia.parallel(julia.minus, a=DENSE, b=DENSE),
        lambda: fl.Parallel(jnp.subtract, b=fl.Dense(2, 2), a=fl.Dense(2, 2)),
        "has the branches ['b', 'a']",
    ),
    (
        julia.parallel(julia.minus, julia.identity, DENSE),
        lambda: fl.Parallel(jnp.subtract, fl.Dense(2, 2), fl.identity),
        "unused: model.layers.2",
    ),
    ([*DENSE.fields.values()][:1], lambda: fl.Dense(2, 2), "lists 1 arrays"),
    (julia.chain(DENSE, DENSE), lambda: fl.Stack(*pair()), "Flux has no Stack"),
    (julia.chain(DENSE, DENSE), lambda: fl.Ensemble(*pair()), "Flux has no Ensemble"),
    (DENSE, lambda: fl.SpectralNorm(fl.Dense(2, 2)), "Flux has no SpectralNorm"),
    (julia.chain(DENSE), lambda: fl.Chain(fl.RMSNorm(2)), "layers.0: Flux has no RMSNorm"),
    (DENSE, fl.PReLU, "Flux has no PReLU"),
    (DENSE, lambda: fl.Bidirectional(fl.RNN(2, 2), fl.RNN(2, 2)), "Flux has no Bidirectional"),
]
# Only a file of the model itself names types and functions.
NAMED_MISFITS = [
    (
        julia.dense(2, 2, julia.sigmoid),
        lambda: fl.Dense(2, 2),
        "is identity, but model.σ is sigmoid",
    ),
    (
        julia.chain(DENSE, julia.softmax),
        lambda: fl.Chain(fl.Dense(2, 2)),
        "there for NNlib.softmax",
    ),
    (julia.chain(DENSE), lambda: fl.Chain(fl.Dense(2, 2), fl.relu), "the file has no relu"),
    (
        julia.skip(DENSE, julia.plus),
        lambda: fl.SkipConnection(fl.Dense(2, 2), jnp.multiply),
        "jnp.add",
    ),
    (julia.maxout(DENSE, DENSE), lambda: fl.Chain(*pair()), "is Flux.Maxout"),
    (saved_image_chain(POOL), lambda: image_chain(fl.MeanPool((3, 2))), "is Flux.MaxPool"),
    (julia.embedding_bag(2, 2), lambda: fl.EmbeddingBag(2, 2, reduction=jnp.sum), "is jnp.mean"),
]


@pytest.mark.parametrize(
    ("saved", "twin", "words", "formats"),
    [(*case, FORMATS) for case in MISFITS] + [(*case, [save_bson]) for case in NAMED_MISFITS],
)
def test_what_is_not_a_twin_is_refused(saved, twin, words, formats, path):
    for save in formats:
        with pytest.raises(fl.CheckpointError, match=re.escape(words)):
            load(twin(), saved, path, save)


@every_format
def test_a_name_picks_a_variable_or_a_part_of_one(save, path):
    other = julia.dense(2, 2)
    save(path, {"epoch": 3, "model": DENSE})
    assert_same_answer(fl.load_flux(fl.Dense(2, 2), path), DENSE, (2, 3))
    save(path, {"model": DENSE, "run": {"best": (DENSE, other), "epoch": 3}})
    assert_same_answer(fl.load_flux(fl.Dense(2, 2), path, name="run.best.2"), other, (2, 3))
    for name, words in [
        (None, "model, run all hold arrays; pick one"),
        ("state", "no variable 'state', only model, run"),
        ("run.last", "run has no field 'last'; it has best, epoch"),
        ("run.epoch", "holds no arrays"),
    ]:
        with pytest.raises(fl.CheckpointError, match=words):
            fl.load_flux(fl.Dense(2, 2), path, name=name)


@every_format
def test_a_truncated_file_is_refused(save, path):
    save(path, {"model": DENSE})
    whole = path.read_bytes()
    for size in (0, 3, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(fl.CheckpointError, match=r"cannot load .*model: it is truncated"):
            fl.load_flux(fl.Dense(2, 2), path)


def test_other_kinds_of_file_are_refused(path):
    fl.save(path, fl.Dense(2, 2))
    with pytest.raises(fl.CheckpointError, match="neither a JLD2 nor a BSON"):
        fl.load_flux(fl.Dense(2, 2), path)
    path.write_bytes(bson.encode({"user": "someone"}))
    with pytest.raises(fl.CheckpointError, match="none of its variables is a model"):
        fl.load_flux(fl.Dense(2, 2), path)
    with pytest.raises(FileNotFoundError):
        fl.load_flux(fl.Dense(2, 2), path.with_name("absent"))
    with pytest.raises(TypeError, match="then the path"):
        fl.load_flux(path, fl.Dense(2, 2))


def backref(number):
    return {"tag": "backref", "ref": number}


ARRAY = {"tag": "array", "type": datatype("Core.Float32"), "size": [2], "data": bytes(8)}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"model": [ARRAY | {"size": [1 << 40, 2]}]}, "damaged"),
        ({"model": [ARRAY | {"data": bytes(7)}]}, "damaged"),
        ({"model": {"tag": "struct"}}, "damaged"),
        ({"model": backref(0), "_backrefs": [[ARRAY]]}, "no shared value 0"),
        ({"model": backref(1), "_backrefs": [backref(1)]}, "contains itself"),
        ({"model": backref(1), "_backrefs": [[backref(1)]]}, "contains itself"),
        ({"model": [0] * 100_001}, "more than 100,000 values"),
        (
            # Two to the fiftieth arrays, if each use were followed.
            {
                "model": backref(1),
                "_backrefs": [*([backref(n)] * 2 for n in range(2, 52)), ARRAY],
            },
            "does not fit",
        ),
    ],
)
def test_a_damaged_or_endless_bson_file_is_refused(document, words, path):
    path.write_bytes(bson.encode(document))
    with pytest.raises(fl.CheckpointError, match=words):
        fl.load_flux(fl.Dense(2, 2), path)


@every_format
def test_files_past_the_limits_are_refused(save, path, monkeypatch):
    nested = [DENSE]
    for _ in range(records.MAX_DEPTH):
        nested = [nested]
    with pytest.raises(fl.CheckpointError, match="more than 64 levels"):
        load(fl.Dense(2, 2), nested, path, save)
    save(path, {"model": DENSE})
    monkeypatch.setattr(records, "MAX_BYTES", path.stat().st_size - 1)
    with pytest.raises(fl.CheckpointError, match="GiB"):
        fl.load_flux(fl.Dense(2, 2), path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shape": (1 << 20, 1 << 20), "chunks": (8, 8)}, "more than 8 GiB"),
        ({"shape": (2, 2)}, "lacks its data"),
        ({"shape": (2, 2), "external": [("elsewhere", 0, 16)]}, "in another file"),
        ({"data": zeros(2, 2), "compression": "lzf"}, "compress=false"),
    ],
)
def test_an_array_that_is_not_plainly_in_a_jld2_file_is_refused(options, words, path):
    with h5py.File(path, "w") as file:
        file.create_dataset("model/weight", dtype="f4", **options)
    with pytest.raises(fl.CheckpointError, match=words):
        fl.load_flux(fl.Dense(2, 2, bias=False), path)


def test_a_jld2_file_that_contains_itself_is_refused(path):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("model", (), h5py.ref_dtype)
        dataset[()] = dataset.ref
    with pytest.raises(fl.CheckpointError, match="contains itself"):
        fl.load_flux(fl.Dense(2, 2), path)


@pytest.mark.parametrize(("save", "module"), [(save_jld2, "h5py"), (save_bson, "bson")])
def test_a_missing_library_names_the_extra(save, module, path, monkeypatch):
    save(path, {"model": DENSE})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match="'flux' extra"):
        fl.load_flux(fl.Dense(2, 2), path)


@every_format
@pytest.mark.parametrize(("theirs", "ours"), [(None, None), (4, 3)])
def test_an_embedding_with_a_padding_index(path, save, theirs, ours):
    saved = julia.padded_embedding(5, 5, theirs)
    assert_same_answer(load(fl.Embedding(5, 5, padding_idx=ours), saved, path, save), saved, TOKENS)


def test_a_padding_index_is_one_less_than_julias(path):
    with pytest.raises(fl.CheckpointError, match="needs padding_idx=3, not 4"):
        load(fl.Embedding(5, 5, padding_idx=4), julia.padded_embedding(5, 5, 4), path)


@pytest.mark.parametrize("name", CASES)
def test_a_list_of_parameters_gives_fluxs_answer_or_is_refused(path, name):
    saved, twin, x, *layout = CASES[name]
    twin, arrays = twin(), julia.params(saved)
    if any(place.endswith(("running_mean", "gain")) for place in fl.state(twin)):
        with pytest.raises(fl.CheckpointError, match=r"[Ss]ave Flux.state\(model\)"):
            load(twin, arrays, path)
    else:
        assert_same_answer(load(twin, arrays, path), saved, x, *layout)


@every_format
@pytest.mark.parametrize("wrap", [list, julia.zygote_params])
def test_parameters_load_from_each_kind_of_file(path, save, wrap):
    shared, norm = julia.dense(4, 4), julia.group_norm(4, 2)
    saved, twin = julia.chain(shared, norm, shared, julia.dense(4, 4)), fl.Dense(4, 4)
    twin = fl.Chain(twin, fl.GroupNorm(4, 2), twin, fl.Dense(4, 4))
    assert_same_answer(load(twin, wrap(julia.params(saved)), path, save), saved, (4, 3))


def test_a_list_of_parameters_has_no_statistics(path):
    saved = julia.batch_norm(3)
    with pytest.raises(fl.CheckpointError, match="track_stats=False"):
        load(fl.BatchNorm(3), julia.params(saved), path)
    model = load(fl.BatchNorm(3, track_stats=False), julia.params(saved), path)
    assert_equal([model.bias, model.weight], [saved.fields["β"], saved.fields["γ"]])


@pytest.mark.parametrize(
    ("twin", "saved", "words"),
    [
        (
            lambda: fl.Dense(3, 2, bias=False),
            julia.dense(3, 2),
            "lists 2 arrays, but the model has 1",
        ),
        (lambda: fl.Dense(3, 2), julia.dense(3, 2, bias=False), "lists 1 arrays"),
        (lambda: fl.Dense(2, 3), julia.dense(3, 2), r"weight: has shape \(2, 3\).*model.1"),
        (
            lambda: fl.LSTM(3, 2),
            julia.recurrent("LSTM", 3, 2, state0=julia.rand),
            "learned initial",
        ),
    ],
)
def test_a_list_of_parameters_that_does_not_fit_is_refused(path, twin, saved, words):
    with pytest.raises(fl.CheckpointError, match=words):
        load(twin(), julia.params(saved), path)
