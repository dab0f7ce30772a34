"""Exports give JAX's outputs in onnxruntime, and whatever cannot be exported says why."""

import os
import sys
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

import fluxlike as fl
from fluxlike.interop.onnx import export_onnx, serialise
from fluxlike.interop.onnx.translate import RULES
from fluxlike.models import gpt2, resnet
from tests.full.interop.onnx_cases import (
    ACTIVATIONS,
    FUNCTIONS,
    IMAGES,
    LAYERS,
    MASK,
    MASKED,
    ROWS,
    SEQUENCES,
    TOKENS,
    each,
    run,
    signature,
    worn,
)
from tests.helpers import ROOT, assert_close, assert_equal, python, randn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def round_trip(path, model, *inputs, tol=1e-4, **keywords):
    """Export from one row, and compare with JAX on rows that the export has not seen."""
    first, first_keywords = jax.tree.map(lambda x: x[:1], (inputs, keywords))
    export_onnx(path, model, first, **first_keywords)
    onnx.checker.check_model(path, full_check=True)
    expected = jax.jit(lambda inputs, keywords: model(*inputs, **keywords))(inputs, keywords)
    actual = run(path, inputs, keywords)
    assert [y.dtype for y in actual] == [y.dtype for y in jax.tree.leaves(expected)]
    assert_close(actual, expected, tol)


@pytest.mark.parametrize("name", LAYERS)
def test_built_in_layers(path, name):
    model, x = LAYERS[name]()
    round_trip(path, worn(model), x)


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_is_an_input(path, name):
    model, x = MASKED[name]()
    round_trip(path, worn(model), x, mask=MASK)


def test_no_built_in_layer_is_left_untested():
    def kinds(node):
        children = jax.tree.leaves(vars(node), is_leaf=lambda x: isinstance(x, fl.Layer))
        return {type(node)}.union(*(kinds(x) for x in children if isinstance(x, fl.Layer)))

    tested = set().union(*(kinds(build()[0]) for build in LAYERS.values()))
    public = (getattr(fl, name) for name in fl.__all__)
    assert {x for x in public if isinstance(x, type) and issubclass(x, fl.Layer)} - tested == {
        fl.Layer
    }


def test_activations(path):
    x = np.array([[0, 1e-6, -1e-6, 0.5, -1, 3], [-3, 6, 20, -20, 100, -100]], np.float32)
    round_trip(path, each(*(getattr(fl, name) for name in ACTIVATIONS)), x, tol=1e-5)


def test_resnet(path):
    round_trip(path, resnet(18, classes=5), randn(2, 32, 32, 3), tol=1e-3)


def test_the_other_families_with_adapters(path):
    sizes, models = {"dim": 8, "depth": 1, "heads": 2}, fl.models
    for model in (
        models.bert(vocab=7, classes=3, **sizes),
        models.llama(vocab=7, kv_heads=1, **sizes),
    ):
        round_trip(path, worn(fl.lora(model)), TOKENS, mask=MASK)
    round_trip(path, worn(models.vit(size=4, patch=2, classes=3, **sizes)), randn(3, 4, 4, 3))


def test_gpt2_stores_its_tied_table_once(path):
    model = worn(gpt2(vocab=7, context=8, dim=8, depth=2, heads=2))
    round_trip(path, model, TOKENS, mask=MASK)
    tables = [t.name for t in onnx.load(path).graph.initializer if sorted(t.dims) == [7, 8]]
    assert tables == ["tokens.weight"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_jax_numpy(path, name):
    round_trip(path, FUNCTIONS[name], randn(4, 6))


def test_log1p_and_expm1_keep_tiny_values(path):
    x = np.array([[1e-12, -3e-8, 2e-5, -1e-3, 0.3]], np.float32)
    export_onnx(path, lambda x: (jnp.log1p(x), jnp.expm1(x)), x)
    np.testing.assert_allclose(run(path, x), [np.log1p(x), np.expm1(x)], rtol=2e-6)


def test_the_bits_of_floats_are_exact(path):
    powers = np.exp2(np.arange(-126, 128)).astype(np.float32)
    x = np.concatenate([powers, np.nextafter(powers[1:], 0), ROWS[0], [0, np.inf]], dtype="f4")
    x = np.stack([x, -x])
    export_onnx(path, lambda x, n: (x.view(jnp.uint32), n.view(jnp.float32)), (x, x.view(np.int32)))
    assert_equal(run(path, x, x.view(np.int32)), [x.view(np.uint32), x])


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_the_default_platform_branch_is_exported(path):
    def model(x):
        return lax.platform_dependent(x, cpu=lambda x: x + x, default=lambda x: 2 * x)

    round_trip(path, model, ROWS)
    assert operators(path) == ["Mul", "Identity"]


def test_a_network_uses_the_operators_that_runtimes_tune(path):
    model = fl.Chain(
        fl.Conv((3, 3), 4, 4),
        fl.BatchNorm(4, fl.relu),
        fl.ConvTranspose((2, 2), 4, 2, stride=2),
        fl.MaxPool((3, 3), stride=2),
    )
    export_onnx(path, model, IMAGES)
    assert {"Conv", "Relu", "ConvTranspose", "MaxPool"} <= set(operators(path))
    assert not {"Expand", "Gather", "Shape"} & set(operators(path))


def test_weights_are_stored_under_their_paths(path):
    shared = fl.Dense(4, 4)
    model = fl.Chain(conv=fl.Conv((2, 2), 4, 4), norm=fl.BatchNorm(4), a=shared, b=shared)
    model = worn(model)
    export_onnx(path, model, IMAGES)
    tensors = {t.name: t for t in onnx.load(path).graph.initializer if t.name[0] != "/"}
    assert_equal({k: onnx.numpy_helper.to_array(t) for k, t in tensors.items()}, fl.state(model))
    assert list(tensors) == list(fl.state(model))


def test_inputs_and_outputs_are_named_and_typed(path):
    def model(x, extras, *, scale, flip):
        y = extras["table"][extras["ids"]] * scale
        return {"sum": x.sum(1) * (-1 if flip else 1), "pair": (y, y > 0)}

    extras = {"ids": TOKENS.astype(np.int64), "table": randn(7)}
    export_onnx(path, model, (ROWS.astype(np.float64), extras), scale=np.array(2.0), flip=True)
    assert signature(path) == [
        ("input_0", "float", ["batch", 6]),
        ("input_1_ids", "int32", ["batch", 5]),
        ("input_1_table", "float", [7]),
        ("scale", "float", []),
        ("output_sum", "float", ["batch"]),
        ("output_pair_0", "float", ["batch", 5]),
        ("output_pair_1", "bool", ["batch", 5]),
    ]
    total, scaled, _ = run(path, ROWS, TOKENS, randn(7), np.float32(3))
    assert_close((total, scaled), (-ROWS.sum(1), 3 * randn(7)[TOKENS]))


def test_several_inputs(path):
    round_trip(path, fl.MultiHeadAttention(4, heads=2), SEQUENCES, randn(3, 2, 4))
    round_trip(path, fl.LSTM(4, 6, return_state=True), SEQUENCES, (ROWS, -ROWS))


def test_decoding_with_a_cache(path):
    class Step(fl.Layer):
        def __init__(self):
            self.gpt = worn(gpt2(vocab=7, context=8, dim=4, depth=1, heads=2))

        def __call__(self, tokens, caches):
            return self.gpt.decode(tokens, caches)

    step = Step()
    caches = step.gpt.cache(3, 6)
    export_onnx(path, step, (TOKENS[:, :1], caches))
    state = jax.tree.leaves(caches)
    for position in range(5):
        logits, *state = run(path, TOKENS[:, position, None], *state)
    assert_close(logits[:, 0], jax.jit(lambda m: m(TOKENS))(step.gpt)[:, -1], 1e-4)


def test_64_bit_mode(path):
    with jax.enable_x64(True):
        model = fl.f64(fl.Chain(fl.Embedding(7, 3), fl.Dense(3, 2, fl.softplus)))
        round_trip(path, model, TOKENS.astype(np.int64), tol=1e-12)


def test_one_array_given_twice_is_two_inputs(path):
    export_onnx(path, jnp.subtract, (ROWS, ROWS))
    assert_close(run(path, ROWS, -ROWS), 2 * ROWS)


def test_lists_and_bytes_are_inputs(path):
    export_onnx(path, fl.Dense(2, 1), [[1.0, 2.0]])
    assert signature(path) == [("input", "float", ["batch", 2]), ("output", "float", ["batch", 1])]
    round_trip(path, lambda x: x / 255, np.array([[0, 200], [255, 3]], np.uint8))
    assert signature(path)[0] == ("input", "uint8", ["batch", 2])


def test_a_weight_may_share_its_name_with_an_input(path):
    class Shift(fl.Layer):
        def __init__(self):
            self.input, self.unused = fl.param((1, 6), fl.ones), jax.random.key(0)

        def __call__(self, x):
            return x + self.input

    round_trip(path, Shift(), ROWS)
    assert [t.name for t in onnx.load(path).graph.initializer] == ["model.input"]


@pytest.mark.parametrize("half", [fl.f16, fl.bf16])
def test_half_precision_weights_stay_small_and_compute_in_float32(path, half):
    model = half(worn(fl.Chain(fl.Conv((2, 2), 4, 3, fl.gelu), fl.flatten, fl.Dense(90, 2))))
    export_onnx(path, model, IMAGES)
    weights = [t for t in onnx.load(path).graph.initializer if t.name in fl.state(model)]
    assert sum(len(t.raw_data) for t in weights) == sum(2 * p.size for p in fl.params(model))
    assert_close(run(path, IMAGES), fl.f32(model)(IMAGES), 1e-4)


def test_a_cast_to_half_precision_rounds(path):
    export_onnx(path, lambda x: jnp.tanh(x.astype(jnp.bfloat16)), ROWS)
    (y,) = run(path, ROWS)
    assert_close(y, np.tanh(ROWS), 1e-2)
    assert_equal(y, y.astype(jnp.bfloat16).astype(np.float32))


def test_an_index_out_of_range_gives_nan_as_under_jit(path):
    export_onnx(path, fl.Embedding(7, 2), TOKENS)
    assert np.isnan(run(path, TOKENS + 1)[0]).all()


def noisy(x):
    return x + jax.random.normal(jax.random.key(0), x.shape[1:])[None]


def in_groups(x):
    return lax.conv_general_dilated(
        x[None], x[:, None], (1,), "VALID", feature_group_count=x.shape[0]
    )


def in_a_loop(x):
    return lax.scan(lambda c, _: (lax.lgamma(c), None), x, length=2)[0]


@pytest.mark.parametrize(
    ("model", "example", "error", "words"),
    [
        (lambda x: jnp.fft.fft(x).real, ROWS, ValueError, r"`fft` at .*test_onnx.py:\d+"),
        (noisy, ROWS, ValueError, "`random_seed`"),
        (in_a_loop, ROWS, ValueError, "`lgamma`"),
        (lambda x: jnp.abs(x * 1j), ROWS, ValueError, "complex64"),
        (in_groups, ROWS, ValueError, "groups that depend on a free size"),
        (lambda x: x.reshape(len(x), 2, 3), ROWS, ValueError, r"x.shape\[0\] for len\(x\)"),
        (lambda x: x.reshape(3, 6), ROWS, ValueError, "needs a fixed batch size"),
        (fl.Dense(6, 2), ROWS[0], ValueError, "Give the example a batch axis"),
        (fl.Dense(5, 2), ROWS, fl.ShapeError, r"expected 5 features.*\(3, 6\)"),
        (fl.Embedding(3, 2), TOKENS, ValueError, "only NaN"),
        (lambda x: None, ROWS, ValueError, "returns no arrays"),
        (jnp.sin, (1, 6), TypeError, r"np.zeros\(shape\)"),
        (jnp.sin, ROWS[:0], fl.ShapeError, "empty batch"),
        (jnp.sin, ROWS * 1j, TypeError, "input is complex"),
        ("model", ROWS, TypeError, "model must be a function or a layer"),
    ],
)
def test_a_refusal_says_why_and_keeps_the_earlier_file(path, model, example, error, words):
    path.write_bytes(b"earlier")
    with pytest.raises(error, match=words):
        export_onnx(path, model, example)
    assert path.read_bytes() == b"earlier"
    assert list(path.parent.iterdir()) == [path]


def test_an_unsupported_operation_that_no_output_needs_is_ignored(path):
    round_trip(path, lambda x: (jnp.fft.fft(x), jax.debug.callback(lambda _: None, x), -x)[2], ROWS)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda g, x: g.op("Sin", x), r"on the example.*'output' differs.*at \(0, \d\) it is"),
        (lambda g, x: g.op("Sqrt", g.op("Neg", g.op("Abs", x))), "it is nan"),
        (lambda g, x: g.flip(g.op("Tanh", x), [0]), "on a batch of 3,"),
        (lambda g, x: g.op("Reshape", g.op("Tanh", x), g.sizes([1, 6])), "cannot run|its shape"),
        (lambda g, x: g.op("NoSuchOperator", x), "onnxruntime cannot run"),
    ],
)
def test_a_wrong_translation_is_caught(path, monkeypatch, wrong, words):
    monkeypatch.setitem(RULES, "tanh", lambda graph, step, x: wrong(graph, x))
    path.write_bytes(b"earlier")
    with pytest.raises(RuntimeError, match=words):
        export_onnx(path, jnp.tanh, ROWS[:1])
    assert path.read_bytes() == b"earlier"


def test_an_example_of_zeros_still_checks_something(path, monkeypatch):
    monkeypatch.setitem(RULES, "tanh", lambda graph, step, x: graph.op("Sin", x))
    with pytest.raises(RuntimeError, match="differs"):
        export_onnx(path, jnp.tanh, np.zeros((1, 6)))


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError("no space left")

    path.write_bytes(b"earlier")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="no space left"):
        export_onnx(path, jnp.tanh, ROWS)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"earlier"]


def test_bad_paths(path):
    with pytest.raises(TypeError, match="the path comes first"):
        export_onnx(fl.Dense(6, 2), path, ROWS)
    with pytest.raises(IsADirectoryError, match="name a file"):
        export_onnx(path.parent, jnp.tanh, ROWS)
    with pytest.raises(FileNotFoundError, match="create it first"):
        export_onnx(path / "inside.onnx", jnp.tanh, ROWS)


def files(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


def large(shift=0.0):
    model = worn(fl.Chain(fl.Dense(6, 301), fl.bf16(fl.Dense(301, 2, init=fl.ones))))
    return fl.fmap(lambda x: x + shift, model)


def test_weights_past_the_limit_go_to_a_data_file(path, monkeypatch):
    monkeypatch.setattr(serialise, "MOST_BYTES", 4000)
    export_onnx(path, model := large(), ROWS)
    (data,) = path.parent.glob("model.onnx.*.data")
    assert path.stat().st_size < 4000 < data.stat().st_size
    (moved := path.parent / "elsewhere").mkdir()
    data.rename(moved / data.name)
    path = path.rename(moved / "renamed.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert_close(run(path, ROWS), fl.f32(model)(ROWS), 1e-4)
    tensors = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
    assert_equal({name: tensors[name] for name in fl.state(model)}, fl.state(model))


def test_a_new_export_removes_only_its_own_earlier_data(path, monkeypatch):
    monkeypatch.setattr(serialise, "MOST_BYTES", 4000)
    export_onnx(path.with_name("other.onnx"), large(), ROWS)
    path.with_name("model.onnx.mine.data").write_bytes(b"mine")
    export_onnx(path, large(2.0), ROWS)
    path.rename(path.with_name("renamed.onnx"))
    others = files(path)
    for model, count in (first := large(), 2), (first, 2), (large(1.0), 2), (fl.Dense(6, 2), 1):
        export_onnx(path, model, ROWS)
        assert_close(run(path, ROWS), fl.f32(model)(ROWS), 1e-4)
        assert others.items() <= files(path).items()
        assert len(files(path)) == len(others) + count


@pytest.mark.parametrize("same_weights", [False, True])
@pytest.mark.parametrize("stage", ["write", "check", "rename"])
def test_a_failure_keeps_the_earlier_file_and_its_data(path, monkeypatch, stage, same_weights):
    def fail(*_):
        raise OSError("no space left")

    monkeypatch.setattr(serialise, "MOST_BYTES", 4000)
    export_onnx(path, model := large(), ROWS)
    before, replace = files(path), Path.replace
    if stage == "write":
        monkeypatch.setattr("os.fsync", fail)
    elif stage == "check":
        monkeypatch.setitem(RULES, "add", lambda graph, step, x, y: x)
    else:
        monkeypatch.setattr(Path, "replace", lambda a, b: (fail if b == path else replace)(a, b))
    with pytest.raises((OSError, RuntimeError), match=r"no space left|differs"):
        export_onnx(path, model if same_weights else large(1.0), ROWS)
    assert files(path) == before


@pytest.mark.parametrize("module", ["onnx", "onnxruntime"])
def test_a_missing_package_names_the_extra(path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match="'onnx' extra"):
        export_onnx(path, jnp.tanh, ROWS)


def test_importing_loads_neither_package():
    code = "import sys, fluxlike.interop.onnx; print({'onnx', 'onnxruntime'} & {*sys.modules})"
    assert python("-c", code).strip() == "set()"


EDGES = np.array([0, -0.0, 1e-30, 0.5, 1, 1.2, 2.5, 18, 80, 300, 3e9, 1e30, np.inf], np.float32)
EDGES = np.concatenate([EDGES, -EDGES, [np.nan]], dtype=np.float32)[None]
UNARY = """abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cosh exp exp2 expm1 floor
    isfinite log log1p log2 negative reciprocal round sign sinh sqrt square tanh""".split()


def test_elementwise_rules_agree_with_jax_at_their_edges(path):
    def everything(x):
        x = jnp.asarray(x)
        pairs = x[:, :, None], x[:, None]
        return {
            **{name: getattr(jnp, name)(x) for name in UNARY},
            **{name: x.astype(name) for name in ("uint8", "int8", "int32", "uint32", "bool")},
            **{
                name: getattr(jnp, name)(*pairs)
                for name in ("arctan2", "divide", "maximum", "minimum")
            },
            "log of sigmoid": jnp.log(jax.nn.sigmoid(x)),
            "relu": jax.nn.relu(x),
        }

    export_onnx(path, everything, np.full_like(EDGES, 0.5))
    expected, wrong = jax.jit(everything)(EDGES), []
    for name, actual in zip(everything(EDGES), run(path, EDGES), strict=True):
        if (bad := ~np.isclose(actual, expected[name], 1e-4, 1e-6, equal_nan=True)).any():
            wrong.append((name, actual[bad][:4], expected[name][bad][:4], np.argwhere(bad)[:4]))
    assert not wrong, "\n".join(map(str, wrong))


def test_the_lowest_versions_that_are_declared_work(tmp_path):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    lowest = [requirement.replace(">=", "==") for requirement in extras["onnx"]]
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, *lowest)
    tests = "half_precision or bits_of_floats or at_their_edges"
    python(
        "-m", "pytest", __file__, "-k", tests, env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    )


def test_erfc_keeps_its_digits_in_the_tail(path):
    def model(x):
        return lax.erfc(x), jnp.log(lax.erfc(x))

    x = np.append(np.linspace(-6, 9, 301), [12, 1e30, np.inf, -np.inf, np.nan]).astype("f")[None]
    export_onnx(path, model, np.zeros_like(x))
    for actual, expected, floor in zip(run(path, x), model(x), (0, 1e-6), strict=True):
        np.testing.assert_allclose(actual, expected, 3e-5, floor)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "uint32"])
def test_integers_wrap_and_divide_as_in_jax(path, dtype):
    def model(x):
        at, pairs = np.array([0, 0, 1, 1, 0, 2, 2, 1]), (x[:, :, None], x[:, None])
        results = [
            *(getattr(x.at[:, at], how)(x) for how in ("add", "subtract", "multiply")),
            *(f(x | 1, 1, dtype=x.dtype) for f in (jnp.sum, jnp.prod)),
            *(f(*jnp.broadcast_arrays(*pairs)) for f in (lax.div, lax.rem)),
            jnp.einsum("bi,bi->b", x, x),
            x[:, :0].prod(1),
        ]
        return [(y, y.astype(jnp.float32)) for y in results]  # an output's own cast wraps too

    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([[most, most - 1, least, 0, 3, most // 2 + 7, most // 3, -1]]).astype(dtype)
    export_onnx(path, model, np.ones_like(x))
    assert_equal(run(path, x), jax.tree.leaves(jax.jit(model)(x)))


def test_extremes_keep_a_nan(path):
    def model(x):
        return [f(x, 1) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin)]

    x = np.float32([[1, np.nan, 3, 0, np.nan], [np.inf, -np.inf, 0, 1, 2]])
    export_onnx(path, model, np.ones_like(x))
    for actual, expected in zip(run(path, x), model(x), strict=True):
        np.testing.assert_array_equal(actual, expected)
