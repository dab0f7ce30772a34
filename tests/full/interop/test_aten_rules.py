"""Each rule for an ATen operator, against the operator itself.

`FLUXLIKE_ATEN_CALLS=40` compares that many of PyTorch's sample calls for each rule, not two.
"""

import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import fluxlike as fl
from fluxlike.core.errors import BadValue, TooFewValues
from fluxlike.interop.aten.rules import RULES
from fluxlike.interop.aten.rules.table import ChannelsLast, apply

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")  # which PyTorch's samples import

from tests.full.interop import aten_calls, aten_checks  # noqa: E402
from tests.full.interop.aten_calls import DECOMPOSITIONS, DROPPED, mapped, name_of, operator  # noqa: E402
from tests.full.interop.aten_cases import EXTRA, FREE  # noqa: E402

CALLS = int(os.environ.get("FLUXLIKE_ATEN_CALLS", 2))
OURS = {"fluxlike.recur"}  # no ATen operator; it is tested through the recurrent modules
ATTENTION = "scaled_dot_product_attention"
RANDOM = {name for name, rule in RULES.items() if rule.draws} - {ATTENTION}


@pytest.fixture(autouse=True)
def _quick_to_compile():
    """Each program is tiny and runs a few times."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
    jax.clear_caches()  # thousands of live programs would use up the process's memory maps


@pytest.fixture(scope="module")
def sampled():
    return aten_calls.from_samples(most=6 * CALLS)


@pytest.fixture(scope="module")
def extra():
    return aten_calls.from_code(EXTRA)


def run(name, *arguments, seed=0):
    """A rule's result, with a new key for each draw."""
    keys = iter(jax.random.split(jax.random.key(seed), 4))
    with jax.numpy_rank_promotion("allow"):
        return apply(name, list(arguments), lambda shape: jax.random.uniform(next(keys), shape))


@pytest.mark.parametrize("name", sorted(RULES.keys() - RANDOM - OURS))
def test_a_rule_agrees_with_pytorch_in_value_and_gradient(name, sampled, extra):
    rng = random.Random(name)
    calls = [call for call in sampled.get(name, []) if not call.get("dropout_p")]
    calls = rng.sample(calls, min(CALLS, len(calls))) + extra.get(name, [])
    found = [
        (pool, mapped(lambda x: f"{x.dtype}{list(x.shape)}", drawn), complaints)
        for call in calls
        for variant in aten_checks.variants(call, rng, count=1 if CALLS <= 2 else 3)
        for pool, drawn, complaints in aten_checks.check(name, variant, rng)
    ]
    assert found, "this rule has no case; add a call to EXTRA"
    assert not [case for case in found if case[-1]]


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (lambda x: jax.nn.relu(x) * 1.0001, "result 0"),
        (lambda x: jax.nn.relu(x).astype(jnp.float16), "result 0: float16"),
        (lambda x: jnp.where(x > 0, x, 0), "result 0: [0."),  # for NaN
        (lambda x: jnp.maximum(x, 0), "gradient 0"),  # at zero
    ],
)
def test_the_comparison_finds_a_wrong_rule(monkeypatch, wrong, complaint):
    monkeypatch.setitem(RULES, "relu", RULES["relu"]._replace(function=wrong))
    found = aten_checks.check("relu", {"self": torch.linspace(-2, 2, 50)}, random.Random(0))
    assert any(text.startswith(complaint) for *_, texts in found for text in texts)


def test_a_whole_quotient_is_exact_so_that_it_can_become_an_index():
    counts, widths = np.arange(1, 50)[:, None], np.arange(1, 200)
    quotients = jax.jit(lambda x, y: run("div.Tensor", x, y))(counts * widths, widths)
    assert (quotients == counts).all()
    each = jax.jit(lambda x: run("histc", x, 41, 0, 41))(jnp.arange(41.0))
    assert each.tolist() == [1] * 41


NO_RULE = {
    "_adaptive_avg_pool2d_backward": "JAX derives the gradients",
    "avg_pool2d_backward": "JAX derives the gradients",
    "convolution_backward": "JAX derives the gradients",
    "max_pool2d_with_indices_backward": "JAX derives the gradients",
    "nonzero": "its shape depends on the values",
    "_local_scalar_dense": "it takes a value into Python",
    "sym_numel": "sizes are formulas, not operators",
    "sym_storage_offset": "arrays have no storage to look into",
    "resize_": "a trace has no operator that writes in place",
    "atan2.out": "a trace has no operator that writes in place",
    "_native_batch_norm_legit": "a trace has its functional form",
}


def test_every_core_operator_has_a_rule_or_a_decomposition():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    operators = [operator(name.removeprefix("aten::")) for name in names]
    core = [op for op in operators if torch.Tag.core in op.tags and op not in DECOMPOSITIONS]
    assert {name_of(op) for op in core} - RULES.keys() == NO_RULE.keys()


class Shape(tuple):
    """Stands for a tensor, whose sizes may be symbols."""

    dtype = torch.float32

    def drawn(self):
        return torch.randn(self)


class Places(Shape):
    dtype = torch.int64

    def drawn(self):
        return torch.randint(4, self)


class Mask(Shape):
    dtype = torch.bool

    def drawn(self):
        return torch.rand(self) < 0.6


def _free_call(case, b, n, tensor):
    """An operator's name, and its arguments with `tensor(shape)` for each tensor."""
    name, code = case.split(": ")
    kinds = {"r": Shape, "i": Places, "m": Mask}
    names = {key: lambda *sizes, kind=kind: kind(sizes) for key, kind in kinds.items()}
    values = eval(f"[{code}]", names | {"b": b, "n": n, "torch": torch})
    keys = [a.name for a in operator(name)._schema.arguments if a.name not in DROPPED]
    return name, mapped(tensor, dict(zip(keys, values, strict=True)), Shape)


@pytest.mark.parametrize("case", FREE)
def test_a_rule_takes_free_sizes(case):
    b, n = jax.export.symbolic_shape("b, n", constraints=["n >= 4", "n <= 64"])
    shapes = []
    name, free = _free_call(case, b, n, lambda shape: shapes.append(shape) or torch.empty(0))
    specs = [jax.ShapeDtypeStruct(tuple(s), aten_checks.jax_type(s.dtype)) for s in shapes]
    function = jax.jit(lambda _, arrays: aten_checks.in_jax(name, free, arrays))
    exported = jax.export.export(function)(jax.ShapeDtypeStruct((b, n), jnp.float32), specs)
    torch.manual_seed(0)
    for sizes in (1, 6), (3, 11):
        call = _free_call(case, *sizes, lambda shape: shape.drawn())[1]
        arrays = mapped(aten_checks.to_numpy, aten_calls.tensors_in(call))
        results = exported.call(np.zeros(sizes, np.float32), arrays)
        assert results
        for ours, theirs in zip(results, aten_calls.in_pytorch(name, call), strict=False):
            np.testing.assert_allclose(ours, aten_checks.to_numpy(theirs), 1e-4, 1e-5, strict=True)


def test_known_indices_can_read_an_axis_of_free_size():
    places = jnp.array([2, 0])
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x: run("index_select", x, 0, places)))(spec)
    assert exported.call(jnp.arange(5.0, 9)).tolist() == [7, 5]
    assert np.isnan(exported.call(jnp.arange(2.0))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: run("upsample_nearest1d.vec", x, None, [0.7]), "give interpolate a size"),
        (lambda x: run("arange.start_step", 0, x.shape[2], 0.5, None), "whole numbers"),
    ],
)
def test_a_size_that_depends_on_rounding_cannot_be_free(call, message):
    with pytest.raises(fl.ShapeError, match=message):
        jax.eval_shape(call, jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 1, n"), "float32"))


COUNT = 20_000
ZEROS = np.zeros(COUNT, np.float32)
INTEGERS = stats.randint(-3, 4)
# Each random operator's arguments, and the distribution and type of its values.
DRAWS = {
    "rand": ([[COUNT], None], stats.uniform(), "float32"),
    "rand_like": ([ZEROS, None], stats.uniform(), "float32"),
    "uniform": ([ZEROS, -1.0, 3.0], stats.uniform(-1, 4), "float32"),
    "randn": ([[COUNT], np.dtype("float16")], stats.norm(), "float16"),
    "randn_like": ([ZEROS, None], stats.norm(), "float32"),
    "normal_functional": ([ZEROS, 1.0, 3.0], stats.norm(1, 3), "float32"),
    "normal.float_float": ([1.0, 3.0, [COUNT], None], stats.norm(1, 3), "float32"),
    "normal.Tensor_Tensor": ([ZEROS + 1, ZEROS + 3], stats.norm(1, 3), "float32"),
    "normal.Tensor_float": ([ZEROS + 1, 3.0], stats.norm(1, 3), "float32"),
    "normal.float_Tensor": ([1.0, ZEROS + 3], stats.norm(1, 3), "float32"),
    "exponential": ([ZEROS, 4.0], stats.expon(scale=0.25), "float32"),
    "randint": ([10**9, [COUNT], None], stats.randint(0, 10**9), "int32"),
    "randint.low": ([-3, 4, [COUNT], None], INTEGERS, "int32"),
    "randint_like": ([ZEROS, 5, None], stats.randint(0, 5), "float32"),
    "randint_like.low_dtype": ([ZEROS, -3, 4, np.dtype("int8")], INTEGERS, "int8"),
    "randperm": ([COUNT, None], stats.randint(0, COUNT), "int32"),
    "bernoulli": ([ZEROS + 0.3], stats.bernoulli(0.3), "float32"),
    "bernoulli.p": ([ZEROS, 0.3], stats.bernoulli(0.3), "float32"),
    "bernoulli.Tensor": ([ZEROS > 0, ZEROS + 0.3], stats.bernoulli(0.3), "bool"),
    "multinomial": ([np.float32([1, 3, 3, 1, 0]), COUNT, True], stats.binom(3, 0.5), "int32"),
}


@pytest.mark.parametrize("name", sorted(RANDOM - {"native_dropout"}))
def test_random_values_are_independent_and_have_pytorchs_distribution(name):
    arguments, distribution, dtype = DRAWS[name]
    assert len(arguments) == sum(a.name not in DROPPED for a in operator(name)._schema.arguments)
    arguments = mapped(jnp.asarray, arguments, np.ndarray)
    first, second = (run(name, *arguments, seed=seed) for seed in (0, 1))
    assert (first.shape, first.dtype) == ((COUNT,), dtype)
    values = np.asarray(first, float)
    points = distribution.ppf(np.linspace(0.01, 0.99, 50))
    limit = 4 / math.sqrt(COUNT)  # a correlation's deviation is a quarter of this
    assert np.abs((values[:, None] <= points).mean(0) - distribution.cdf(points)).max() < limit / 2
    low, high = distribution.support()
    assert low <= values.min() and values.max() <= high
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < limit
    assert abs(np.corrcoef(values, np.asarray(second, float))[0, 1]) < limit


@pytest.mark.parametrize("value", [0, 1 - 2**-23])
def test_the_extreme_uniform_values_give_values_in_range(value):
    def extreme(name, *arguments):
        return apply(name, list(arguments), lambda shape: jnp.full(shape, value, jnp.float32))

    assert jnp.isfinite(extreme("randn", [], None))
    assert 0 < extreme("exponential", jnp.zeros(()), 1.0) < math.inf
    assert 0 <= extreme("rand", [], jnp.dtype("bfloat16")) < 1
    assert extreme("multinomial", jnp.array([0.0, 1.0]), 1, False) == 1


def test_draws_without_replacement_do_not_repeat():
    assert sorted(run("randperm", 500, None).tolist()) == list(range(500))
    weights = jnp.broadcast_to(jnp.array([1.0, 0, 2, 5]), (COUNT, 4))
    picks = np.asarray(run("multinomial", weights, 3, False))
    assert (np.sort(picks) == [0, 2, 3]).all()
    assert ((picks[:, 0] == 3) & (picks[:, 1] == 2)).mean() == pytest.approx(
        5 / 8 * 2 / 3, abs=0.02
    )


@pytest.mark.parametrize(("p", "train"), [(0.25, True), (1.0, None), (0.0, True), (0.5, False)])
def test_dropout_scales_what_it_keeps(p, train):
    x = jnp.linspace(1, 2, COUNT)
    y, back, kept = jax.vjp(lambda x: run("native_dropout", x, p, train), x, has_aux=True)
    share = 1 if train is False else 1 - p
    assert kept.mean() == pytest.approx(share, abs=0.02)
    gain = np.where(kept, 1 / (share or 1), 0)
    np.testing.assert_allclose(y, gain * x, 1e-6)
    np.testing.assert_allclose(back(jnp.ones_like(x))[0], gain, 1e-6)


def test_attention_drops_single_weights():
    q, k, v = jnp.zeros((2, 500, 4)), jnp.zeros((2, 4, 4)), jnp.stack([jnp.eye(4)] * 2)
    weights = np.asarray(run(ATTENTION, q, k, v, None, 0.2, False, None, False))
    np.testing.assert_allclose(np.unique(weights), [0, 0.25 / 0.8])
    assert (weights == 0).mean() == pytest.approx(0.2, abs=0.03)
    assert (weights == 0).any(-1).mean() == pytest.approx(1 - 0.8**4, abs=0.06)


READS = {
    "embedding": lambda x, at: run("embedding", x[:, None], at, -1, False, False),
    "index_select": lambda x, at: run("index_select", x, 0, at),
    "index.Tensor": lambda x, at: run("index.Tensor", x, [at]),
    "gather": lambda x, at: run("gather", x, 0, at, False),
    "index_put": lambda x, at: run("index_put", x, [at], x[:2], False),
    "scatter.src": lambda x, at: run("scatter.src", x, 0, at, x),
    "scatter_reduce.two": lambda x, at: run("scatter_reduce.two", x, 0, at, x, "prod", True),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_raises_or_under_jit_gives_nan(name, index):
    x, at = jnp.ones(3), jnp.array([0, index])
    with pytest.raises(BadValue, match=f"index {index} is out of range"):
        READS[name](x, at)
    assert jnp.isnan(jax.jit(READS[name])(x, at)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: run("select.int", x, 0, 3), fl.ShapeError, "out of range"),
        (lambda x: run("as_strided", x, [2], [3], 0), fl.ShapeError, "beyond its tensor"),
        (lambda x: run("index.Tensor", x, [x > 0]), fl.ShapeError, "torch.where"),
        (lambda x: run("index_put", x, [x > 0], x, False), fl.ShapeError, "torch.where"),
        (lambda x: run("repeat_interleave.Tensor", x, None), fl.ShapeError, "output_size"),
        (lambda x: run("_grouped_mm", x, x, x, None, None), fl.ShapeError, "groups of rows"),
        (lambda x: run("mul.Tensor", x.astype(int), 2**40), BadValue, "jax_enable_x64"),
        (lambda x: run("_assert_async.msg", x[0] < 0, "too small"), BadValue, "too small"),
        (
            lambda x: run("_native_batch_norm_legit.no_stats", x[None], None, None, True, 0.1, 0.1),
            TooFewValues,
            "larger batches",
        ),
    ],
)
def test_what_a_rule_cannot_do_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones(3))


def test_an_image_keeps_its_channels_last_through_pointwise_rules():
    y = run("max_pool2d", jnp.ones((2, 3, 8, 10)), [2], [], [0], [1], False)
    y = run("relu", run("add.Tensor", jnp.ones((3, 1, 1)), y, 1))
    assert isinstance(y, ChannelsLast)
    assert y.array.shape == (2, 4, 5, 3)
