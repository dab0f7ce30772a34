"""One file serves every size that its model takes, and raises an error at the others."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax

import fluxlike as fl
from fluxlike import dynamic, export_onnx
from fluxlike.interop.onnx.identities import identities
from tests.full.interop.onnx_cases import LAYERS, MASKED, each, run, signature, worn
from tests.helpers import assert_close, randn

SMALL = {"dim": 8, "depth": 1, "heads": 2}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def tokens(*shape):
    return np.random.default_rng(shape).integers(7, size=shape, dtype=np.int32)


def padding(rows, length):
    """A mask with padding on the right of one row and on the left of another."""
    steps = np.arange(length)
    return np.stack([steps <= length // 2, steps >= length // 3, *[steps >= 0] * rows])[:rows]


def like(x, *sizes):
    """Two new rows of the kind of `x`, with other sizes after the batch."""
    if isinstance(x, fl.OneHotArray):
        return fl.OneHotArray(tokens(2, *sizes), x.count)
    return (tokens if x.dtype.kind == "i" else randn)(2, *sizes, *x.shape[len(sizes) + 1 :])


def agree(path, model, *inputs, tol=1e-4, **keywords):
    with warnings.catch_warnings(action="ignore"):  # norms warn of a single position
        expected = jax.jit(lambda xs, keywords: model(*xs, **keywords))(inputs, keywords)
    assert_close(run(path, inputs, keywords), expected, tol)


def refuses(path, words, *inputs):
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match=words):
        run(path, *inputs)


def export(path, model, example, **keywords):
    export_onnx(path, model, example, **keywords)
    onnx.checker.check_model(path, full_check=True)


def images(x):
    return dynamic(x, height=1, width=2)


def sequences(x):
    return dynamic(x, length=1)


WITH_MASKS = {
    "bert": lambda: fl.models.bert(vocab=7, context=24, classes=3, **SMALL),
    "gpt2": lambda: fl.models.gpt2(vocab=7, context=24, **SMALL),
    "llama": lambda: fl.models.llama(vocab=7, kv_heads=1, **SMALL),
    "lstm": lambda: fl.Chain(fl.Embedding(7, 4), fl.LSTM(4, 3, return_state=True)),
}


@pytest.mark.parametrize("name", WITH_MASKS)
def test_one_file_runs_at_three_lengths_with_masks(path, name):
    model = worn(WITH_MASKS[name]())
    export(path, model, sequences(tokens(2, 5)), mask=sequences(padding(2, 5)))
    assert [shape for _, _, shape in signature(path)[:2]] == [["batch", "length"]] * 2
    for rows, length in (1, 1), (4, 11), (2, 24):
        agree(path, model, tokens(rows, length), mask=padding(rows, length))
    refuses(path, "named length must have the same size", tokens(2, 5), padding(2, 1))
    refuses(path, "named batch must have the same size", tokens(2, 5), padding(1, 5))
    refuses(path, "length must be", tokens(2, 0), padding(2, 0))
    if name in ("bert", "gpt2"):
        refuses(path, "length must be 1 to 24", tokens(2, 25), padding(2, 25))


def test_an_example_may_fill_the_context(path):
    model = worn(fl.models.gpt2(vocab=7, context=8, **SMALL))
    export(path, model, sequences(tokens(1, 8)))
    agree(path, model, tokens(2, 3))
    refuses(path, "length must be 1 to 8", tokens(1, 9))


@pytest.mark.parametrize("name", ["recurrent", "attention", "embeddings", "one-hot"])
def test_built_in_layers_at_any_length(path, name):
    model, x = LAYERS[name]()
    export(path, model := worn(model), sequences(x))
    agree(path, model, like(x, 8))


@pytest.mark.parametrize("name", MASKED)
def test_built_in_layers_at_any_length_with_masks(path, name):
    model, x = MASKED[name]()
    export(path, model := worn(model), sequences(x), mask=sequences(padding(3, 5)))
    agree(path, model, like(x, 9), mask=padding(2, 9))


@pytest.mark.parametrize("name", ["convolutions", "transposed convolutions", "pools", "resizing"])
def test_built_in_layers_at_any_image_size(path, name):
    model, x = LAYERS[name]()
    export(path, model := worn(model), images(x))
    agree(path, model, like(x, 5, 12))


def test_norms_at_any_height(path):
    model, x = LAYERS["norms"]()
    export(path, model := worn(model), dynamic(x, height=1))
    agree(path, model, like(x, 4))


def test_pools_with_masks(path):
    pools = fl.MaxPool((2,)), fl.MeanPool((3,)), fl.AdaptiveMaxPool((2,)), fl.AdaptiveMeanPool((3,))
    export(path, each(*pools), sequences(randn(3, 8, 4)), mask=sequences(padding(3, 8)))
    agree(path, each(*pools), randn(2, 13, 4), mask=padding(2, 13))
    refuses(path, "length must be at least 3", randn(2, 2, 4), padding(2, 2))


def test_attention_with_a_window_and_keys_of_another_length(path):
    model = worn(fl.MultiHeadAttention(4, heads=2, rotary=True, window=3))
    q, k = dynamic(randn(2, 2, 4), queries=1), dynamic(randn(2, 3, 4), keys=-2)
    export(path, model, (q, k), mask=dynamic(padding(2, 3), keys=1), causal=True)
    for queries, keys in (4, 9), (7, 2), (5, 5):
        inputs = randn(2, queries, 4), randn(2, keys, 4, seed=1), padding(2, keys)
        agree(path, lambda q, k, mask: model(q, k, mask=mask, causal=True), *inputs)


def test_decoding_a_prompt_of_any_length_into_a_cache(path):
    model = worn(fl.models.llama(vocab=7, **SMALL))
    export(path, model.decode, (sequences(tokens(2, 3)), model.cache(2, 6)))
    agree(path, model.decode, tokens(1, 6), model.cache(1, 6))
    refuses(path, "length must be 1 to 6", tokens(1, 7), *jax.tree.leaves(model.cache(1, 6)))


def test_resnet(path):
    model = fl.models.resnet(18, classes=5)
    export(path, model, images(randn(1, 32, 32, 3)))
    agree(path, model, randn(2, 45, 70, 3), tol=1e-3)


def test_vit_needs_to_resize_its_positions(path):
    model, x = worn(fl.models.vit(size=4, patch=2, classes=3, **SMALL)), images(randn(2, 4, 4, 3))
    with pytest.raises(ValueError, match=r"height cannot be free in ViT.*resize=True"):
        export(path, model, x)
    export(path, model, x, resize=True)
    agree(path, lambda x: model(x, resize=True), randn(1, 11, 6, 3))


def join(y, skip):
    return jnp.concatenate([y, skip], -1)


def unet(join, down=lambda: fl.MaxPool((2, 2))):
    def level(inner):
        body = fl.Chain(down(), inner, fl.ConvTranspose((2, 2), 2, 2, stride=2))
        return fl.Chain(fl.SkipConnection(body, join), fl.Conv((3, 3), 4, 2, fl.tanh, pad="same"))

    return worn(level(level(fl.Conv((3, 3), 2, 2, pad="same"))))


def test_a_unet_takes_the_sizes_at_which_its_skips_match(path):
    model = unet(join)
    export(path, model, images(randn(1, 8, 8, 2)))
    assert [shape for _, _, shape in signature(path)] == [["batch", "height", "width", 2]] * 2
    agree(path, model, randn(2, 4, 28, 2))
    refuses(path, "width must be at least 4, in steps of 4", randn(1, 8, 10, 2))


def padded(y, skip):
    extra = [(0, a - b) for a, b in zip(skip.shape, y.shape, strict=True)]
    return join(jnp.pad(y, extra), skip)


def cropped(y, skip):
    return join(y[:, : skip.shape[1], : skip.shape[2]], skip)


def stretched(y, skip):
    return join(fl.Upsample("bilinear", size=skip.shape[1:3])(y), skip)


@pytest.mark.parametrize("join", [padded, cropped, stretched])
def test_a_unet_that_fits_its_skips_takes_odd_sizes(path, join):
    strided = {"down": lambda: fl.Conv((3, 3), 2, 2, stride=2, pad="same")}
    model = unet(join, **strided if join is cropped else {})
    export(path, model, images(randn(1, 8, 8, 2)))
    agree(path, model, randn(2, 7, 18, 2))


def test_a_file_that_takes_fewer_sizes_than_its_model_says_so(path):
    model = fl.Chain(fl.Conv((3, 3), 2, 2, stride=2, pad=1), unet(join))
    with pytest.warns(UserWarning, match="in steps of 8. The model also works at 15"):
        export(path, model, dynamic(randn(1, 16, 16, 2), size=(1, 2)))
    agree(path, model, randn(2, 40, 40, 2))
    refuses(path, "size must be at least 8, in steps of 8", randn(1, 15, 15, 2))


def test_a_size_that_the_model_refuses_ends_the_range_with_a_warning(path):
    def not_eight(x):
        if 7 < x.shape[1] < 9:
            raise ValueError("any length but 8")
        return -x

    with pytest.warns(UserWarning, match="1 to 7. The model also works at 9"):
        export(path, not_eight, sequences(randn(2, 5, 4)))


@pytest.mark.parametrize(
    "model", [lambda x: x[0] if x.shape[0] == 1 else x, lambda x: -x if x.shape[0] == 1 else x]
)
def test_a_file_that_differs_on_a_batch_of_one_is_refused(path, model):
    with pytest.raises(RuntimeError, match="on a batch of 1,"):
        export(path, model, randn(2, 4))


@pytest.mark.parametrize(
    ("test", "error", "words"),
    [
        (lambda b, n: n == 8, RuntimeError, "length of 8"),
        (lambda b, n: b == 8, RuntimeError, "batch of 8"),
        (lambda b, n: n != 300, RuntimeError, "length of 300"),
        (lambda b, n: n + 1 in (20, 30), RuntimeError, "length of 19"),
        (lambda b, n: (b, n) == (9, 11), RuntimeError, "batch of 9, a length of 11"),
        (lambda b, n: n % 32, RuntimeError, "length of 32"),
        (lambda b, n: n == 100_000, ValueError, r"test_onnx_sizes.py:\d+ tests a free size"),
        (lambda b, n: n % 32 == 0, ValueError, "tests a free size"),
        (lambda b, n: n in {8, 16}, ValueError, "tests a free size"),
        (lambda b, n: n == b, ValueError, "tests a free size"),
    ],
)
def test_a_branch_that_a_trace_would_miss_is_refused(path, test, error, words):
    with pytest.raises(error, match=words):
        export(path, lambda x: 2 * x if test(*x.shape) else x, sequences(randn(2, 5)))
    assert not path.exists()


def test_a_branch_on_the_batch_is_refused_with_a_fix_that_works(path):
    with pytest.raises(RuntimeError, match=r"jnp.where\(jnp.asarray\(n\) == 8"):
        export(path, lambda x: 2 * x if x.shape[0] == 8 else x, randn(2, 5))

    def model(x):
        return jnp.where(jnp.asarray(x.shape[0]) == 8, 2 * x, x)

    export(path, model, randn(2, 5))
    for rows in 7, 8:
        agree(path, model, randn(rows, 5))


def test_tests_of_sizes_that_change_no_answer_are_kept(path):
    def model(x, y):
        assert x.shape == y.shape and x.shape[1] != 0
        return x + y if x.shape[1] == 1 else jnp.cumsum(x, 1) + y

    export(path, model, sequences((randn(2, 5), randn(2, 5))))
    for length in 1, 8:
        agree(path, model, randn(3, length), randn(3, length, seed=1))


def test_a_model_that_needs_two_rows_gives_a_file_that_does(path):
    def model(x):
        if x.shape[0] < 2:
            raise ValueError("one row has no variance")
        return x / x.std(0, keepdims=True)

    export(path, model, randn(4, 3))
    agree(path, model, randn(2, 3))
    refuses(path, "batch must be at least 2", randn(1, 3))


def halved(x):
    """Each of these is half the length, rounded up."""
    even = jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0)])
    same = lax.reduce_window(x, 0.0, lax.add, (1, 3, 1), (1, 2, 1), "SAME")
    valid = lax.reduce_window(x, 0.0, lax.add, (1, 1, 1), (1, 2, 1), "VALID")
    return x[:, ::2] + even[:, 1::2] + same + valid


def test_sizes_that_are_equal_but_written_differently(path):
    def model(x):
        return halved(halved(x)) + x[:, ::4]

    export(path, model, sequences(randn(1, 8, 2)))
    for length in 2, 6, 7:
        agree(path, model, randn(2, length, 2))


@pytest.mark.parametrize(
    "term",
    [
        *("floordiv(n - 5, 3)", "floordiv(- n, 4)", "floordiv(floordiv(n + 1, 2) - 3, 3)"),
        *("floordiv(n + mod(n, 2) + 1, 2)", "floordiv(2*n + 7, 6)"),
    ],
)
def test_the_equations_that_jax_is_given_are_true(term):
    ((variable, equation),) = identities(ValueError(f"shapes (2, {term} + 1) and (2, m)"))
    names = {"floordiv": np.floor_divide, "mod": np.mod, variable: np.arange(1000)}
    assert eval(equation, names).all()


def test_no_equation_is_made_up():
    terms = "floordiv(n + 1, 2), floordiv(3*n, 2), floordiv(n^2, 2), floordiv(n*m, 2)"
    others = "floordiv(max(n, 9), 2), floordiv(n + 2*mod(n, 3), 2), floordiv(n*mod(n, 2), 2)"
    assert not [*identities(ValueError(f"{terms}, {others}, floordiv(n - 1"))]


def test_a_smaller_image_becomes_a_sequence(path):
    def flat(x):
        return x.at[:, 0].set(1).reshape(x.shape[0], -1, 4)

    export(path, model := fl.Chain(fl.Conv((3, 3), 2, 4), flat), images(randn(1, 6, 6, 2)))
    agree(path, model, randn(2, 9, 4, 2))
    refuses(path, "height must be at least 3", randn(1, 2, 6, 2))


def test_an_input_smaller_than_a_kernel_is_refused_by_the_file(path):
    def model(x):
        y = lax.conv(x, randn(3, 2, 3), (2,), "VALID")
        return lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2), (1, 1, 2), "VALID")

    export(path, model, dynamic(randn(1, 2, 9), length=2))
    agree(path, model, randn(2, 2, 5))
    refuses(path, "length must be at least 5", randn(1, 2, 4))


def test_a_reflecting_pad_leaves_out_tiny_sizes(path):
    def model(x):
        return jnp.pad(x, [(0, 0), (3, 3)], "reflect")

    with pytest.warns(UserWarning, match="at least 4. The model also works at 1"):
        export(path, model, sequences(randn(1, 8)))
    agree(path, model, randn(2, 5))


def test_a_long_row_is_resized_exactly(path):
    model = each(fl.Upsample("linear", scale=2), fl.Upsample(scale=1.5))
    export(path, model, sequences(randn(1, 4, 1)))
    agree(path, model, randn(1, 70_001, 1))


def channels_first(x):
    """The operations of a network in PyTorch's layout, with sizes computed from its input's."""
    n, c, h, w = x.shape
    window, rows = ((1, 1, 3, 3), (1, 1, 2, 2)), jnp.pad(x, [(0, 0)] * 3 + [(0, -w % 4)])
    return [
        lax.conv(x, randn(3, 2, 3, 3), (2, 2), "SAME"),
        lax.conv_transpose(x, randn(3, 2, 3, 3), (2, 2), "SAME", None, ("NCHW", "OIHW", "NCHW")),
        *(
            lax.reduce_window(x, a, f, *window, "SAME")
            for a, f in ((0.0, lax.add), (-np.inf, lax.max))
        ),
        lax.reduce_window(x, np.inf, lax.min, *window, "SAME"),
        rows.reshape(n, c, h, (w + 3) // 4, 4).max(-1),
        *(jnp.roll(x, -1, 3), x[..., 1:], x[..., -1], x[..., ::-2], x[:, :, : h // 2], x / (h * w)),
        *(x[..., : jax.core.min_dim(w, 3)], jnp.tril(x), jnp.repeat(x, 2, 2), jnp.tile(x, 2)),
        *(f(x, 3) for f in (jnp.cumsum, jnp.cumprod, lax.cummax, lax.cumlogsumexp, jnp.sort)),
        *(x.at[..., 0].set(1), x.at[:, :, 1:].add(1), jnp.pad(x, 1, "edge"), x.var((2, 3))),
        *(jax.image.resize(x, (n, c, 2 * h, 3), method) for method in ("nearest", "linear")),
    ]


def test_functions_in_another_layout(path):
    export(path, channels_first, dynamic(randn(2, 2, 6, 5), height=2, width=3))
    for size in (1, 2), (9, 12):
        agree(path, channels_first, randn(1, 2, *size))


def max_pool_with_positions(x):
    def larger(a, b):
        later = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
        return jnp.where(later, b[0], a[0]), jnp.where(later, b[1], a[1])

    places, pads = lax.broadcasted_iota(int, x.shape, 2), [(0, 0), (0, 0), (1, 1)]
    return lax.reduce_window(
        (x, places), (-np.inf, -1), larger, (1, 2, 3), (1, 1, 2), pads, None, (1, 1, 2)
    )


def by_index(x):
    """Operations that PyTorch's models reach, along a free length."""
    order, rows, steps = jnp.argsort(x, -1), jnp.arange(x.shape[0]), jnp.arange(x.shape[2])
    whole = (3 * x).astype(int)
    return [
        *(jnp.take_along_axis(x, order, 2), x.at[rows[:, None], 0, order[:, 1] // 2].add(x[:, 1])),
        *(*lax.top_k(x, 2), jnp.cumsum(x > 0, 2), whole ** abs(whole), lax.erfc(x)),
        jnp.asarray(randn(8))[jnp.minimum(abs(steps[None] - steps[:, None]), 7)],
        x + jnp.asarray(randn(1, 1, 50))[..., : x.shape[2]],
        *max_pool_with_positions(jnp.round(x)),
    ]


def test_functions_that_index_along_a_free_length(path):
    export(path, by_index, dynamic(randn(2, 3, 6), length=2))
    for length in 3, 50:
        agree(path, by_index, randn(3, 3, length))
    refuses(path, "length must be 3 to 50", randn(1, 3, 51))


def test_the_batch_may_be_another_axis_or_none(path):
    model = worn(fl.GRU(4, 3))
    export(path, model, dynamic(randn(5, 4), length=0))
    assert signature(path)[0][2] == ["length", 4]
    agree(path, model, randn(9, 4))
    export(
        path, lambda x, y: x + y[None], (dynamic(randn(5, 2, 4), length=0, batch=1), randn(2, 4))
    )
    assert [x[2] for x in signature(path)[:2]] == [["length", "batch", 4], ["batch", 4]]


def checked(x):
    if not 3 <= x.shape[1] <= 100 or x.shape[1] % 3 == 1 or x.shape[1] % 3 == 2:
        raise ValueError("not this length")
    return x


def test_your_own_checks_on_sizes_are_kept(path):
    export(path, checked, sequences(randn(1, 12)))
    for length in 3, 99:
        agree(path, checked, randn(1, length))
    for length in 2, 13, 102:
        refuses(path, "length must be 3 to 99, in steps of 3", randn(1, length))


def test_a_norm_of_a_single_value_is_refused_by_the_file_too(path):
    export(path, model := fl.InstanceNorm(2), images(randn(1, 3, 3, 2)))
    agree(path, model, randn(1, 1, 2, 2))
    refuses(path, "must not all be at their least", randn(1, 1, 1, 2))


@pytest.mark.parametrize(
    ("layer", "error", "words"),
    [
        (fl.Chain(fl.flatten, fl.Dense(20, 2)), ValueError, r"layers.1.layers.1: Dense\(20, 2"),
        (fl.Scale(5, 4), ValueError, "length cannot be free in layers.1: Scale"),
        (lambda x: x * np.arange(x.shape[1])[None, :, None], ValueError, "free in layers.1"),
        (lambda x: x.reshape(x.shape[0], 20), ValueError, "free in layers.1"),
        (lambda x: -x if x.shape[1] > 40 else x, ValueError, "free in layers.1"),
        (lambda x: -x if x.shape[1] < 3 else x, ValueError, "free in layers.1"),
        (fl.Upsample(scale=0.29), ValueError, "layers.1: Upsample.*such as 1.25"),
        (lambda x: -x if x.shape[1] == 1 else x, RuntimeError, "length of 1.*differs is layers.1"),
        (lambda x: -x if x.shape[1] % 2 else x, RuntimeError, "length of 6.*differs is layers.1"),
    ],
)
def test_a_model_that_cannot_be_free_is_refused_with_the_path(path, layer, error, words):
    path.write_bytes(b"earlier")
    with pytest.raises(error, match=words):
        export(path, fl.Chain(fl.Dense(4, 4), layer, fl.tanh), sequences(randn(2, 5, 4)))
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"earlier"]


def test_a_mask_must_be_marked_too(path):
    with pytest.raises(ValueError, match=r"(?s)expected a mask of shape.*a mask's too"):
        export(path, fl.LSTM(4, 3), sequences(randn(2, 5, 4)), mask=padding(2, 5))


@pytest.mark.parametrize(
    ("mark", "error", "words"),
    [
        (lambda x: dynamic(x), TypeError, "needs a name"),
        (lambda x: dynamic(x, length=5), fl.ShapeError, "the axis, not its size"),
        (lambda x: dynamic(x, length=1.0), TypeError, "must be an integer"),
        (lambda x: dynamic(x, a=1, b=-1), ValueError, "named both a and b"),
        (lambda x: dynamic(x, max=1), ValueError, "cannot name a size"),
        (lambda x: dynamic((2, 5), length=1), TypeError, "np.zeros"),
        (lambda x: dynamic(fl.OneHotArray(x, 7), length=-1), fl.ShapeError, "classes"),
        (
            lambda x: sequences((x, x[:, :3])),
            fl.ShapeError,
            "length is 5, but 3 on axis 1 of input_1",
        ),
        (lambda x: sequences(x[:, :0]), fl.ShapeError, "empty length"),
        (lambda x: sequences(x)[:1], ValueError, "Call dynamic last"),
    ],
)
def test_bad_marks(path, mark, error, words):
    with pytest.raises(error, match=words):
        export(path, lambda *xs: xs, mark(tokens(2, 5)))
