"""`from_torch` and `load_torch`, against PyTorch itself."""

import functools
import itertools
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.helpers import assert_close, assert_equal, randn, trained

torch = pytest.importorskip("torch")
nn = torch.nn
Seq = nn.Sequential

# A case is a module as code, its input's shape in PyTorch, and for the input and the output
# whether we hold it with channels last ("c"), time second ("t"), or as PyTorch does ("-").
IMAGE, SIGNAL, VOLUME, ROWS = (2, 4, 7, 6), (2, 4, 9), (2, 4, 3, 4, 5), (5, 4)
CASES = [
    ("nn.Linear(4, 3, bias=False)", (2, 5, 4), "--"),
    ("nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2)", SIGNAL, "cc"),
    ("nn.Conv2d(4, 3, 2, padding='same', dilation=(3, 1), padding_mode='reflect')", IMAGE, "cc"),
    ("nn.Conv2d(4, 3, (2, 4), padding='same')", IMAGE, "cc"),
    ("nn.Conv2d(4, 3, 3, padding=(1, 2), padding_mode='circular', bias=False)", IMAGE, "cc"),
    ("nn.Conv3d(4, 2, (1, 2, 3), padding='valid', padding_mode='replicate')", VOLUME, "cc"),
    ("nn.ConvTranspose1d(4, 2, 2, padding=3)", SIGNAL, "cc"),
    ("nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2, dilation=2)", IMAGE, "cc"),
    ("nn.MaxPool2d(3, 2, 1)", IMAGE, "cc"),
    ("nn.MaxPool3d(2, ceil_mode=True)", VOLUME, "cc"),
    ("nn.AvgPool1d(3, 2, 1)", SIGNAL, "cc"),
    ("nn.AvgPool2d((2, 3), count_include_pad=False)", IMAGE, "cc"),
    ("nn.AdaptiveAvgPool2d((4, 9))", IMAGE, "cc"),
    ("nn.AdaptiveMaxPool2d((None, 4))", IMAGE, "cc"),
    ("nn.AdaptiveMaxPool1d(1)", SIGNAL, "cc"),
    ("nn.Upsample(scale_factor=(2, 3))", IMAGE, "cc"),
    ("nn.Upsample(scale_factor=3, mode='nearest-exact')", SIGNAL, "cc"),
    ("nn.Upsample(size=(5, 11), mode='bilinear')", IMAGE, "cc"),
    ("nn.Upsample(scale_factor=1.5, mode='linear', recompute_scale_factor=True)", SIGNAL, "cc"),
    ("nn.Upsample(scale_factor=2, mode='trilinear')", VOLUME, "cc"),
    ("nn.UpsamplingBilinear2d(scale_factor=1.5)", IMAGE, "cc"),
    ("nn.PixelShuffle(2)", (2, 8, 3, 2), "cc"),
    ("nn.PixelUnshuffle(2)", (2, 3, 4, 6), "cc"),
    ("Seq(nn.ZeroPad2d((1, 2, 0, 3)), nn.ReflectionPad2d((2, 0, 1, 1)))", IMAGE, "cc"),
    ("Seq(nn.ConstantPad1d(1, 3.5), nn.ReplicationPad1d(2), nn.CircularPad1d(3))", SIGNAL, "cc"),
    ("Seq(nn.BatchNorm2d(4, 0.1), nn.GroupNorm(2, 4), nn.PReLU(4), nn.Dropout2d())", IMAGE, "cc"),
    ("nn.BatchNorm1d(4, affine=False, track_running_stats=False)", SIGNAL, "cc"),
    ("nn.InstanceNorm2d(4)", IMAGE, "cc"),
    ("nn.InstanceNorm1d(4, affine=True, track_running_stats=True)", SIGNAL, "cc"),
    ("Seq(nn.LayerNorm(4, bias=False), nn.RMSNorm(4), nn.LayerNorm((5, 4)))", (2, 5, 4), "--"),
    ("nn.LayerNorm((4, 7, 6))", IMAGE, "cc"),
    ("Seq(nn.Conv2d(4, 3, 1), nn.LayerNorm((3, 7, 6)), nn.ReLU())", IMAGE, "cc"),
    ("Seq(nn.Conv2d(4, 6, 1), nn.Linear(6, 6), nn.Conv2d(6, 2, 1))", IMAGE, "cc"),
    ("Seq(nn.Conv2d(4, 3, 3), nn.Flatten(), nn.BatchNorm1d(60), nn.Linear(60, 2))", IMAGE, "c-"),
    ("Seq(nn.Conv1d(4, 3, 3), Seq(nn.Flatten()))", SIGNAL, "c-"),
    ("Seq(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2), nn.Softmax(1))", IMAGE, "c-"),
    ("Seq(nn.AdaptiveAvgPool2d(1), nn.Upsample(scale_factor=2), nn.Flatten())", IMAGE, "c-"),
    ("Seq(nn.Flatten(), nn.Linear(168, 2))", IMAGE, "c-"),
    ("Seq(nn.Flatten(), nn.Linear(36, 2))", SIGNAL, "--"),
    ("Seq(nn.Conv2d(4, 3, 1), nn.Flatten(2))", IMAGE, "cc"),
    ("Seq(nn.Linear(4, 24), nn.Unflatten(1, (2, -1, 4)), nn.ConvTranspose2d(2, 3, 2))", ROWS, "-c"),
    ("Seq(nn.Linear(4, 9), nn.Unflatten(1, (3, 3)), nn.BatchNorm1d(3))", ROWS, "-c"),
    ("Seq(nn.Flatten(), nn.Linear(168, 24), nn.Unflatten(1, (2, 3, 4)), nn.Tanh())", IMAGE, "cc"),
    ("Seq(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2), nn.LogSoftmax(1))", ROWS, "--"),
    ("Seq(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))", (2, 3, 4), "--"),
    ("Seq(nn.Upsample(scale_factor=2), nn.Linear(18, 3))", SIGNAL, "cc"),
    ("Seq(nn.Dropout2d(), nn.GLU(1), nn.Softmax(-1), nn.Softmax2d())", IMAGE, "cc"),
    ("Seq(nn.Conv2d(4, 6, 1), nn.GLU(1), nn.Softmax(-1), nn.LogSoftmax(2))", IMAGE, "cc"),
    ("Seq(nn.GroupNorm(2, 4), nn.Softmax(1), nn.Softmax(-1))", IMAGE, "cc"),
    ("nn.RNN(4, 3, nonlinearity='relu', batch_first=True)", (2, 5, 4), "--"),
    ("nn.LSTM(4, 3, 2, bidirectional=True, dropout=0.5, batch_first=True)", (2, 5, 4), "--"),
    ("Seq(nn.Linear(4, 4), nn.Softmax(-1), nn.GRU(4, 3, 2))", (5, 2, 4), "tt"),
    ("nn.GRU(4, 3, bias=False, bidirectional=True)", (5, 2, 4), "tt"),
    *((f"nn.{kind}Cell(4, 3)", ROWS, "--") for kind in ("RNN", "LSTM", "GRU")),
    ("nn.TransformerEncoderLayer(4, 2, 6, activation='gelu')", (5, 2, 4), "tt"),
    (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.1, nn.SiLU(), "
        "batch_first=True, norm_first=True), 2, nn.LayerNorm(4), enable_nested_tensor=False)",
        (2, 5, 4),
        "--",
    ),
]  # fmt: skip
ACTIVATIONS = """Identity() ReLU(True) ReLU6() LeakyReLU(0.2) ELU(2.) CELU(2.) SELU() GELU()
    GELU('tanh') SiLU() Mish() Sigmoid() Tanh() Softplus() Softsign() LogSigmoid() Hardsigmoid()
    Hardswish() Hardtanh() Hardtanh(0,6) Tanhshrink() Softshrink(0.3) Threshold(0.5,0) PReLU()
    Softmax(-1) GLU() Dropout() AlphaDropout()""".split()


def build(code):
    """A module in test mode, with no array left at a value that would hide a mistake."""
    torch.manual_seed(0)
    module = eval(code) if isinstance(code, str) else code
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 2) if "running_var" in name else (-0.7, 0.7)))
    return module.eval()


def first(output):
    return output[0] if isinstance(output, tuple) else output


def run(module, *inputs):
    return first(module(*map(torch.tensor, inputs))).detach().numpy()


def ours(x, layout):
    return np.moveaxis(x, 1, -1) if layout == "c" else x.swapaxes(0, 1) if layout == "t" else x


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:the module has batch_first")
@pytest.mark.parametrize(("code", "shape", "layouts"), CASES, ids=[case[0] for case in CASES])
def test_a_converted_module_gives_torchs_outputs(code, shape, layouts):
    module, x = build(code), randn(*shape)
    expected, x = ours(run(module, x), layouts[1]), ours(x, layouts[0])
    for example in (None, x, torch.tensor(randn(*shape))):
        assert_close(first(fl.from_torch(module, example)(x)), expected, 2e-5)


@pytest.mark.parametrize("code", ACTIVATIONS)
def test_an_activation_is_torchs(code):
    module, x = build(f"nn.{code}"), np.linspace(-24, 24, 386, dtype=np.float32).reshape(-1, 2)
    assert_close(fl.from_torch(module)(x), run(module, x), 2e-6)


def test_ceil_mode_keeps_the_windows_that_torch_keeps():
    for length, (window, stride, pad) in itertools.product(
        (5, 6), [(2, 2, 1), (3, 2, 0), (2, 3, 0), (4, 3, 2), (1, 3, 0)]
    ):
        module, x = nn.MaxPool1d(window, stride, pad, ceil_mode=True), randn(1, 1, length)
        assert_close(fl.from_torch(module)(ours(x, "c")), ours(run(module, x), "c"))


def test_modules_that_take_indices_or_several_inputs_convert():
    tokens, q, k = np.array([[1, 0, 4], [2, 2, 3]]), randn(2, 3, 4), randn(2, 5, 4)
    for code, inputs in [
        ("Seq(nn.Embedding(5, 4, padding_idx=-1), nn.Flatten(), nn.Linear(12, 2))", (tokens,)),
        *((f"nn.EmbeddingBag(5, 4, mode={mode!r})", (tokens,)) for mode in ("sum", "mean", "max")),
        ("nn.Bilinear(4, 4, 2)", (q, randn(2, 3, 4, seed=1))),
        ("nn.MultiheadAttention(4, 2, batch_first=True)", (q, k, 2 * k)),
    ]:
        module = build(code)
        assert_close(fl.from_torch(module, inputs)(*inputs), run(module, *inputs))


def test_an_example_settles_what_the_modules_leave_open():
    module = build("Seq(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))")
    assert list(map(type, fl.from_torch(module, randn(2, 4)))) == [fl.Dense, fl.BatchNorm, fl.Dense]
    with pytest.raises(ValueError, match="Pass an example"):
        fl.from_torch(nn.Softmax(1))
    image = ours(randn(*IMAGE), "c")
    assert_close(fl.from_torch(nn.Softmax(1), image)(image), fl.softmax(image))


def test_nearest_resizing_is_checked_because_torch_rounds_some_sizes_otherwise():
    x = torch.tensor(randn(1, 3, 2))
    with pytest.raises(ValueError, match=r"float32.*Pass an example"):
        fl.from_torch(nn.Upsample(size=(5,)))
    assert fl.from_torch(nn.Upsample(size=5), x).size == (5,)
    with pytest.raises(ValueError, match="first to differ"):
        fl.from_torch(nn.Upsample(size=82), x)


class Doubling(nn.Module):
    def __call__(self, x):
        return 2 * super().__call__(x)


def negated(module):
    return -nn.Module.__getattr__(module, "weight")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("nn.MaxPool2d(2, dilation=2)", "dilation=2"),
        ("nn.MaxPool2d(2, return_indices=True)", "return_indices"),
        ("nn.AvgPool2d(3, padding=1, count_include_pad=False)", "count_include_pad"),
        ("nn.AvgPool2d(3, ceil_mode=True)", "ceil_mode"),
        ("nn.AvgPool2d(3, divisor_override=1)", "divisor_override"),
        ("nn.Upsample(scale_factor=2, mode='bicubic')", "bicubic"),
        ("nn.Upsample(scale_factor=1.5)", "recompute_scale_factor"),
        ("nn.ZeroPad2d(-1)", "negative"),
        ("nn.BatchNorm2d(3, momentum=None)", "momentum=None"),
        ("nn.Embedding(3, 3, max_norm=1)", "max_norm"),
        ("nn.LSTM(3, 3, proj_size=2)", "proj_size"),
        ("nn.MultiheadAttention(4, 2, kdim=3)", "kdim"),
        ("nn.MultiheadAttention(4, 2, add_bias_kv=True)", "add_bias_kv"),
        ("nn.MultiheadAttention(4, 2, add_zero_attn=True)", "add_zero_attn"),
        ("nn.TransformerEncoderLayer(4, 2, activation=lambda x: x)", "unknown function"),
        ("nn.Softplus(2)", "beta=2"),
        ("nn.Hardtanh(-2, 2)", "min_val"),
        ("nn.LocalResponseNorm(2)", "no counterpart"),
        ("nn.LazyLinear(2)", "Run it once"),
        ("nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))", "remove_parametrizations"),
        ("nn.utils.spectral_norm(nn.Linear(2, 2))", "hooks"),
        ("type('Twice', (nn.ReLU,), {'forward': lambda self, x: 2 * x})()", "its own forward"),
        ("type('Part', (nn.ReLU,), {'forward': partialmethod(nn.Tanh.forward)})()", "own forward"),
        ("type('Got', (nn.ReLU,), {'forward': property(lambda self: abs)})()", "its own forward"),
        ("type('Late', (nn.ReLU, Doubling), {})()", "its own __call__"),
        ("type('Hidden', (nn.Linear,), {'weight': property(negated)})(2, 2)", "its own weight"),
        ("type('Skip', (Seq,), {'forward': lambda self, x: x})()", "its own forward"),
        ("type('Own', (nn.Module,), {'forward': lambda self, x: x})()", "load_torch"),
    ],
)
def test_what_cannot_be_converted_exactly_is_an_error_naming_the_module(code, reason):
    module = eval(code, globals() | {"partialmethod": functools.partialmethod})
    with pytest.raises(ValueError, match=rf"module 1\.0, {type(module).__name__}\(.*{reason}"):
        fl.from_torch(Seq(nn.ReLU(), Seq(module)))


def test_modules_that_do_not_fit_together_are_refused():
    with pytest.raises(ValueError, match=r"module 0, GRU.*tuple"):
        fl.from_torch(Seq(nn.GRU(2, 2), nn.ReLU()))
    with pytest.raises(ValueError, match=r"module 1, Flatten.*batch_first=False"):
        fl.from_torch(Seq(nn.TransformerEncoderLayer(4, 2), nn.Flatten()))
    with pytest.raises(ValueError, match="batch axis"):
        fl.from_torch(nn.Conv2d(3, 3, 1), torch.ones(3, 5, 5))
    with pytest.raises(ValueError, match="any other array in ours"):
        fl.from_torch(nn.Conv2d(3, 3, 1), np.ones((1, 3, 5, 5)))


def test_an_example_names_the_first_layer_that_differs(monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: 1.001 * torch.tanh(x))
    module = build("Seq(nn.Linear(4, 3), Seq(nn.ReLU(), nn.Tanh()), nn.Tanh())")
    with pytest.raises(ValueError, match=r"module 1\.1, Tanh\(\): it is the first to differ"):
        fl.from_torch(module, randn(5, 4))


def test_the_module_is_left_alone_and_shares_no_memory_with_the_model():
    module, x = (
        build("Seq(nn.ReLU(True), nn.BatchNorm1d(4), nn.Linear(4, 64))").train(),
        randn(5, 4),
    )
    before, example = [t.clone() for t in module.state_dict().values()], torch.tensor(x)
    model = fl.from_torch(module, example)
    assert module[1].training and torch.equal(example, torch.tensor(x))
    assert all(map(torch.equal, before, module.state_dict().values()))
    output = np.array(model(x))
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert_equal(model(x), output)


def test_names_ties_types_and_frozen_weights_carry_over():
    shared, norm = nn.Linear(3, 3), nn.BatchNorm1d(3).requires_grad_(False)
    shared.bias.requires_grad_(False)
    module = Seq(OrderedDict(a=shared, norm=norm, b=shared)).bfloat16()
    model = fl.from_torch(module, torch.ones(2, 3).bfloat16())
    assert model["a"].weight is model["b"].weight
    assert [(p.shape, p.dtype) for p in fl.params(model)] == [((3, 3), jnp.bfloat16)]
    assert trained(model, randn(4, 3))[1]["norm"].running_mean.any()


def test_an_output_layer_stays_tied_to_its_embedding():
    module, tokens = build("Seq(nn.Embedding(5, 3), nn.Linear(3, 5))"), np.array([[1, 4]])
    module[1].weight = module[0].weight
    model = fl.from_torch(module)
    assert [p.shape for p in fl.params(model)] == [(5, 3), (5,)]
    assert_close(model(tokens), run(module, tokens))


def test_a_tie_that_would_be_cut_is_refused():
    module = Seq(nn.Conv1d(2, 3, 1), nn.ConvTranspose1d(3, 2, 1))
    module[1].weight = module[0].weight
    with pytest.raises(ValueError, match=r"0.weight and 1.weight are one tensor"):
        fl.from_torch(module)
    module[1].weight = nn.Parameter(module[0].weight.detach())
    assert len(fl.params(fl.from_torch(module, torch.ones(1, 2, 4)))) == 4


def test_hooks_on_gradients_or_on_every_module_are_refused():
    module = nn.Linear(2, 2)
    for register in (
        module.register_full_backward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda *_: None), pytest.raises(ValueError, match="hooks"):
            fl.from_torch(module)


def test_a_module_with_time_first_gives_a_warning():
    with pytest.warns(UserWarning, match="batch_first=False"):
        fl.from_torch(nn.GRU(2, 2))


def test_a_converted_model_trains_as_torch_does():
    norm = nn.BatchNorm2d(3, momentum=0.3)
    module = build(Seq(nn.Conv2d(4, 3, 3), norm, nn.Flatten(), nn.Linear(60, 2)))
    x, model = randn(*IMAGE), fl.from_torch(module)
    step = fl.in_training(lambda m: jnp.square(m(ours(x, "c"))).mean())
    (_, model), (grads,) = fl.withgradient(step, model)
    _, model = fl.update(fl.setup(optax.sgd(0.1), model), model, grads)
    module.train()(torch.tensor(x)).square().mean().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert_close(model, fl.load_torch(model, module.state_dict()))


def test_a_converted_model_prints_as_code():
    module = Seq(nn.Conv2d(1, 2, 3, 2), nn.LeakyReLU(0.2), nn.MaxPool2d(2), nn.Flatten())
    module += Seq(nn.Linear(8, 3), nn.BatchNorm1d(3))
    assert [line.split("#")[0].strip() for line in repr(fl.from_torch(module)).splitlines()] == [
        *("Chain(", "CrossCor((3, 3), 1, 2, stride=2),", "partial(leakyrelu, slope=0.2),"),
        *("MaxPool((2, 2)),", "Chain(channels_first, flatten),", "Dense(8, 3),", "BatchNorm(3),"),
        ")",
    ]


@pytest.mark.filterwarnings("ignore:the module has batch_first")
def test_every_converted_model_is_saved_and_loaded_by_name(tmp_path):
    for code in [case[0] for case in CASES] + [f"nn.{code}" for code in ACTIVATIONS]:
        model = fl.from_torch(build(code))
        fl.save(tmp_path / "model.safetensors", model)
        loaded = fl.load(tmp_path / "model.safetensors")
        assert jax.tree.structure(loaded) == jax.tree.structure(model), code
        assert_equal(loaded, model)


class Residual(Seq):
    def forward(self, x):
        return x + super().forward(x)


TWINS = [
    ("nn.Conv2d(4, 6, (3, 2), groups=2)", lambda: fl.Conv((3, 2), 4, 6, groups=2), IMAGE, "cc"),
    ("nn.Conv3d(4, 8, 2, groups=4)", lambda: fl.DepthwiseConv((2, 2, 2), 4, 8), VOLUME, "cc"),
    (
        "Seq(nn.Conv2d(4, 3, 2), nn.ReLU(), Residual(nn.Conv2d(3, 3, 1)), nn.MaxPool2d(2), "
        "nn.Flatten(), nn.BatchNorm1d(18), nn.PReLU(18), nn.LayerNorm(18), nn.Linear(18, 2))",
        lambda: fl.Chain(
            fl.Conv((2, 2), 4, 3, fl.relu), fl.SkipConnection(fl.Conv((1, 1), 3, 3), jnp.add),
            fl.MaxPool((2, 2)), fl.flatten, fl.BatchNorm(18), fl.PReLU(18), fl.LayerNorm(18),
            fl.Remat(fl.Dense(18, 2)),
        ),
        IMAGE, "c-",
    ),
    (
        "Seq(nn.Conv2d(4, 3, 1), nn.LayerNorm((3, 7, 6)), nn.Flatten(), nn.GRUCell(126, 2))",
        lambda: fl.Chain(
            fl.Conv((1, 1), 4, 3), fl.LayerNorm((7, 6, 3)), fl.flatten,
            fl.GRUCell(126, 2, hidden_bias=True),
        ),
        IMAGE, "c-",
    ),
    (
        "Seq(nn.Conv2d(4, 8, 2, groups=2), nn.BatchNorm2d(8), nn.PixelShuffle(2), "
        "nn.ConvTranspose2d(2, 18, 2, groups=2), nn.PixelShuffle(3))",
        lambda: fl.Chain(
            fl.Conv((2, 2), 4, 8, groups=2), fl.BatchNorm(8), fl.PixelShuffle(2),
            fl.ConvTranspose((2, 2), 2, 18, groups=2), fl.PixelShuffle(3),
        ),
        IMAGE, "cc",
    ),
    (
        "Seq(nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 2)), nn.PixelShuffle(2))",
        lambda: fl.Chain(fl.WeightNorm(fl.Conv((2, 2), 4, 4)), fl.PixelShuffle(2)),
        IMAGE, "cc",
    ),
    *(
        (
            "Seq(nn.Linear(4, 24), nn.BatchNorm1d(24), nn.Unflatten(1, (4, 2, 3)), "
            "nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 2))",
            lambda steps=steps: fl.Chain(
                fl.Dense(4, 24), fl.BatchNorm(24), *steps, fl.BatchNorm(4),
                fl.ConvTranspose((2, 2), 4, 2),
            ),
            ROWS, "-c",
        )
        for steps in (
            [lambda x: x.reshape(-1, 2, 3, 4)],
            [lambda x: x.reshape(-1, 4, 2, 3), lambda x: fl.from_layout(x, "NCHW")],
        )
    ),
    (
        "nn.GRU(4, 3, 2, batch_first=True)",
        lambda: fl.Chain(fl.GRU(4, 3, hidden_bias=True), fl.GRU(3, 3, hidden_bias=True)),
        (2, 5, 4), "--",
    ),
]  # fmt: skip


@pytest.mark.parametrize(("code", "make", "shape", "layouts"), TWINS, ids=[x[0] for x in TWINS])
def test_torchs_weights_give_torchs_outputs_in_a_model_of_ours(code, make, shape, layouts):
    module, x = build(code), randn(*shape)
    model = fl.load_torch(make(), module.state_dict())
    assert_close(first(model(ours(x, layouts[0]))), ours(run(module, x), layouts[1]), 2e-5)


def test_a_bfloat16_file_from_torch_loads_as_its_state_dict_does(tmp_path):
    from safetensors.torch import save_file

    weights = build("nn.LSTM(3, 2)").bfloat16().state_dict()
    save_file(weights, tmp_path / "lstm.safetensors")
    model = fl.load_torch(fl.LSTM(3, 2), tmp_path / "lstm.safetensors")
    assert_equal(model, fl.load_torch(fl.LSTM(3, 2), weights))
    assert_equal(model.cell.weight_input, weights["weight_ih_l0"].float().numpy().T)
