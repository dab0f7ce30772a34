"""A traced module as a layer, and what `torch.export` would lose."""

import copy
import dataclasses
import pickle
import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fluxlike as fl
from tests.full.interop import trace_cases
from tests.full.interop.trace_cases import (
    F,
    Module,
    arrays,
    assert_same_output,
    assert_same_state,
    nn,
    torch,
)
from tests.helpers import assert_close, assert_equal

IMAGES = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
ROWS = IMAGES[:, :, 0, 0].contiguous()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    module = trace_cases.resnet()
    module(IMAGES)
    return fl.trace_torch(module, IMAGES[:2]), module


def train_pass(model, x, seed=0):
    return fl.in_training(lambda m, x: m(x))(model, x.numpy(), key=jax.random.key(seed))


def assert_same_gradient(module, x=ROWS):
    model = fl.testmode(fl.trace_torch(module, x))
    ours = jax.grad(lambda x: jnp.sin(model(x)).sum())(x.numpy())
    x = x.clone().requires_grad_()
    module.eval()(x).sin().sum().backward()
    assert_close(ours, x.grad.numpy())


def test_training_steps_equal_pytorchs(pair):
    model, module = pair[0], copy.deepcopy(pair[1]).train()
    labels, optimiser = torch.tensor([0, 3, 1, 4]), torch.optim.SGD(module.parameters(), 0.1, 0.9)
    trainer = fl.Trainer(lambda m, x, y: fl.logitcrossentropy(m(x), y), model, optax.sgd(0.1, 0.9))
    for _ in range(3):
        optimiser.zero_grad()
        (loss := F.cross_entropy(module(IMAGES), labels)).backward()
        optimiser.step()
        assert_close(trainer.step(IMAGES.numpy(), labels.numpy()), loss.item(), 1e-4)
    assert_same_state(fl.state(trainer.model), module)
    module.load_state_dict({k: torch.tensor(np.array(x)) for k, x in fl.state(model).items()})
    assert_same_output(model, module, IMAGES)


@pytest.mark.parametrize("rest", [fl.freeze, fl.testmode])
def test_one_norm_can_rest_while_the_others_train(pair, rest):
    model, module = rest(pair[0], "2.first"), copy.deepcopy(pair[1]).train()
    module[2].first.eval()
    y, after = train_pass(model, IMAGES)
    assert_close(y, arrays(module(IMAGES)), 1e-4)
    assert_same_state(fl.state(after), module)
    assert_close(train_pass(rest(model), IMAGES)[0], model(IMAGES), 1e-4)


def test_a_part_can_be_replaced_and_watched(pair):
    model, module = pair
    features = module.eval()[:3](IMAGES)
    assert_close(fl.activations(model, IMAGES, at=["2"])["2"], arrays(features), 1e-4)
    pooled = arrays(features.mean((2, 3)))
    assert_close(fl.replace(model, {"3.2": fl.identity})(IMAGES), pooled, 1e-4)
    new = fl.Dense(8, 2)
    assert_close(fl.replace(model, {"3.2": new})(IMAGES), new(pooled), 1e-4)
    with pytest.raises(fl.ShapeError, match=r"3\.2: Dense\(9, 2\): expected 9"):
        fl.replace(model, {"3.2": fl.Dense(9, 2)})(IMAGES)
    assert "3.2" in str(fl.summary(model, (1, 3, 16, 16)))
    assert "2: TorchPart(Linear(in_features=8, out_features=5, bias=True))" in repr(model)
    assert model[3][2].weight.shape == (5, 8)
    with pytest.raises(TypeError, match="activations"):
        model[0](IMAGES)


def test_a_replacement_that_the_graph_would_miss_is_an_error():
    def forward(self, x):
        return self.parts[0](x) @ self.read.weight + self.both(x, x)

    both = Module(lambda self, x, y: x * y)
    parts = {"parts": nn.ModuleList([nn.Tanh()]), "read": nn.Linear(3, 3), "both": both}
    model = fl.trace_torch(Module(lambda self, x: forward(self, x) + both(x, 2 * x), **parts), ROWS)
    for path, message in {
        "parts": "calls parts.0",
        "read": "read outside",
        "both": "one tensor",
    }.items():
        with pytest.raises(ValueError, match=message):
            fl.replace(model, {path: fl.identity})(ROWS)


def test_it_saves_and_loads_where_there_is_no_pytorch(pair, tmp_path):
    model = fl.freeze(pair[0], "0")
    fl.save(tmp_path / "model.safetensors", model)
    np.save(tmp_path / "x.npy", IMAGES.numpy())
    script = """if True:
        import sys
        sys.modules["torch"] = None
        import numpy as np, fluxlike as fl
        y, model = fl.in_training(lambda m, x: m(x))(fl.load("model.safetensors"), np.load("x.npy"))
        fl.save("after.safetensors", [y, model])
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(fl.load(tmp_path / "after.safetensors"), list(train_pass(model, IMAGES)), 1e-4)
    assert_equal(pickle.loads(pickle.dumps(model))(IMAGES), model(IMAGES))


def test_it_exports_with_a_free_image_size(pair, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    example = fl.dynamic(IMAGES.numpy(), height=2, width=3)
    fl.export_onnx(tmp_path / "model.onnx", pair[0], example)
    x = torch.randn(1, 3, 21, 30)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x.numpy()})
    assert_close(y, arrays(pair[1].eval()(x)), 1e-4)


def test_it_computes_in_the_type_that_it_is_cast_to(pair):
    model = fl.bf16(pair[0])
    assert (model[0][0].weight.dtype, model[0][1].weight.dtype) == (jnp.bfloat16, jnp.float32)
    y = model(IMAGES)
    assert y.dtype == jnp.bfloat16
    assert_close(y.astype(jnp.float32), pair[0](IMAGES), 5e-2)
    module = Module(lambda self, x: self.dense(x.float().exp().bfloat16()), dense=nn.Linear(3, 2))
    model = fl.trace_torch(module.bfloat16(), ROWS.bfloat16())
    assert model(ROWS).dtype == jnp.bfloat16
    assert_close(fl.f32(model)(ROWS), arrays(module.dense.float()(ROWS.exp())))


def test_it_works_in_containers_and_transforms():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model = fl.trace_torch(module, ROWS)
    y, after = train_pass(fl.Stack(model, copy.deepcopy(model)), ROWS)
    assert_close(y, arrays(module(module(ROWS))), 1e-3)
    assert fl.state(after[1])["1.num_batches_tracked"] == 1

    class Gated(nn.Module):
        def forward(self, x, gate):
            return x * gate

    chain = fl.Chain(fl.trace_torch(Gated(), ROWS, gate=ROWS), jnp.tanh)
    assert_close(chain(ROWS.numpy(), gate=ROWS.numpy()), arrays((ROWS * ROWS).tanh()))


def test_dropout_draws_anew_and_can_rest():
    def forward(self, x):
        return F.dropout(self.inner(x), 0.5, self.training)

    model, ones = fl.trace_torch(Module(forward, inner=nn.Dropout(0.5)), ROWS), torch.ones(999, 3)
    first, second = (train_pass(model, ones, seed)[0] for seed in range(2))
    assert set(np.unique(first)) == {0, 4} and abs(first.mean() - 1) < 0.1
    assert (first != second).any()
    assert set(np.unique(train_pass(fl.testmode(model, "inner"), ones)[0])) == {0, 2}
    assert_equal(train_pass(fl.testmode(model), ones)[0], ones.numpy())
    with pytest.raises(fl.TrainingError, match="no test mode for it alone"):
        train_pass(fl.testmode(fl.testmode(model), "inner", on=False), ones)
    with pytest.warns(UserWarning, match="in_training"):
        fl.gradient(lambda m: m(ROWS).sum(), model)


def test_ties_buffers_and_frozen_flags_carry_over_and_the_module_is_untouched():
    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
            self.peak.data = torch.maximum(self.peak, x.max())
        return (
            self.norm(self.second(self.norm(self.first(x)))) * self.table - self.mean + self.plain
        )

    buffers = {"mean": torch.zeros(3), "peak": torch.zeros(())}
    parts = {"first": nn.Linear(3, 3), "second": nn.Linear(3, 3), "norm": nn.BatchNorm1d(3)}
    module = Module(forward, buffers, plain=torch.randn(3), **parts)
    module.register_buffer("table", torch.randn(3), persistent=False)
    module.second.weight = module.first.weight
    module.first.bias.requires_grad_(False)
    before, seed = copy.deepcopy(module), torch.get_rng_state()
    with torch.inference_mode():
        model = fl.trace_torch(module, ROWS.numpy())
    assert_equal(arrays(dict(module.state_dict())), arrays(dict(before.state_dict())))
    assert module.training and not module.first.bias.requires_grad and not module._forward_hooks
    assert torch.equal(seed, torch.get_rng_state())

    assert model.first.weight is model.second.weight and len(fl.params(model)) == 4
    y, after = train_pass(model, ROWS)
    assert_close(y, arrays(module(ROWS)), 1e-4)
    assert fl.state(after).keys() == module.state_dict().keys() - {"second.weight"}
    for name, array in fl.state(after).items():
        assert_close(array, arrays(module.state_dict()[name]))


def test_parametrisations_are_kept():
    wrap = nn.utils.parametrizations
    module = nn.Sequential(wrap.spectral_norm(nn.Linear(3, 4)), wrap.weight_norm(nn.Linear(4, 2)))
    y, after = train_pass(fl.trace_torch(module, ROWS), ROWS)
    assert_close(y, arrays(module(ROWS)))
    assert_close(dict(fl.state(after)), arrays(dict(module.state_dict())))


def teacher(self, x):
    with torch.no_grad():
        target = self.teacher(x)
    return x * target


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + (x.round() - x).detach(),
        lambda self, x: x * x.data,
        lambda self, x: x * (2 * x).detach_(),
        lambda self, x: torch.utils.checkpoint.checkpoint(self.teacher, x, use_reentrant=False),
        teacher,
    ],
)
def test_a_stopped_gradient_stays_stopped(forward):
    assert_same_gradient(Module(forward, teacher=nn.Linear(3, 3)))


def test_a_part_under_no_grad_is_still_a_part():
    model = fl.trace_torch(Module(teacher, teacher=nn.BatchNorm1d(3)), ROWS)
    assert_close(train_pass(fl.testmode(model, "teacher"), ROWS)[0], model(ROWS))
    replaced = fl.replace(model, {"teacher": jnp.exp})
    assert_close(jax.grad(lambda x: replaced(x).sum())(ROWS.numpy()), arrays(ROWS.exp()))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        context.gain = gain
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return context.gain * gradient, None


def test_a_custom_backward_pass_is_refused_unless_it_is_the_gradient():
    with pytest.raises(ValueError, match=r"gradient of the input.*Scaled"):
        fl.trace_torch(Module(lambda self, x: Scaled.apply(x, -1)), ROWS)
    with pytest.warns(UserWarning, match="Scaled gets the gradient of its forward pass"):
        assert_same_gradient(Module(lambda self, x: Scaled.apply(x, 2)))


def hooked(self, x):
    y = 2 * x
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


def clipping(self, x):
    self.dense.weight.data.clamp_(-0.1, 0.1)
    return self.dense(x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: x if random.random() < 2 else -x, "draws from Python's random"),
        (lambda self, x: x * np.random.rand(), "draws from np.random"),
        (lambda self, x: x * self.generator.random(), "draws from generator"),
        (lambda self, x: x[x > 0], "depends on a tensor's values"),
        (lambda self, x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
        (lambda self, x: x * x.max().item(), "depends on a tensor's values"),
        (lambda self, x: x + self.calls.add_(1), "writes to calls in eval"),
        (lambda self, x: torch.special.bessel_j0(x) + torch.special.airy_ai(x), "airy_ai, .*j0"),
        (lambda self, x: x + torch.compiler.is_exporting(), "output differs"),
        (clipping, "writes to dense.weight, which is not a buffer"),
        (hooked, "hooks on gradients"),
    ],
)
def test_what_a_trace_would_lose_is_refused(forward, message):
    parts = {"dense": nn.Linear(3, 3), "generator": np.random.default_rng(0)}
    module = Module(forward, {"calls": torch.zeros(())}, **parts)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match=message):
        fl.trace_torch(module, ROWS)
    assert_equal(arrays(dict(module.state_dict())), arrays(dict(before)))


def test_a_module_whose_training_is_lost_runs_in_test_mode_only():
    module = Module(lambda self, x: x * (random.random() if self.training else 2))
    with pytest.raises(ValueError, match=r"in train\(\) mode.*trace module.eval\(\)"):
        fl.trace_torch(module, ROWS)
    with pytest.warns(UserWarning, match="test mode only"):
        model = fl.trace_torch(module.eval(), ROWS)
    assert_equal(train_pass(fl.testmode(model), ROWS)[0], arrays(2 * ROWS))
    with pytest.raises(fl.TrainingError, match="Python's random"):
        train_pass(model, ROWS)


def test_a_number_that_changes_is_refused_until_it_has_settled():
    def warming(self, x):
        self.steps = min(self.steps + 1, 1)
        self.part.eval()
        return x * self.steps

    module = Module(warming, steps=0, gap=float("nan"), part=nn.Dropout())
    with pytest.raises(ValueError, match=r"changes the number steps.*call it once"):
        fl.trace_torch(module, ROWS)
    module(ROWS)
    assert_same_output(fl.trace_torch(module.train(), ROWS), module, ROWS)


def test_a_part_in_another_mode_is_refused():
    module = nn.Sequential(nn.Dropout(), nn.Dropout().eval())
    with pytest.raises(ValueError, match=r"1 is in eval\(\) mode.*testmode\(model, '1'\)"):
        fl.trace_torch(module, ROWS)
    model = fl.testmode(fl.trace_torch(module.train(), ROWS), "1")
    assert set(np.unique(train_pass(model, torch.ones(99, 3))[0])) == {0, 2}


def test_float64_gets_a_warning():
    with pytest.warns(UserWarning, match="float64 becomes float32"):
        fl.trace_torch(nn.Linear(3, 2).double(), ROWS.double())
    with pytest.warns(UserWarning, match="float64 becomes float32"):
        fl.trace_torch(Module(lambda self, x: x.double().cumsum(0).float()), ROWS)


@pytest.mark.parametrize(
    "grow",
    [
        lambda x: x * 1000003,
        lambda x: x << 20,
        lambda x: x**3,
        lambda x: x.prod(0),
        lambda x: (x * 1e6).long(),
        lambda x: (x * 400000).sum() + 1,
    ],
)
def test_an_integer_that_would_wrap_is_an_error(grow):
    module, large = Module(lambda self, x: grow(x) % 17), torch.tensor([5000, 5001, 5002])
    model = fl.trace_torch(module, torch.arange(3))
    assert_same_output(model, module, torch.arange(1, 5))
    for run in model, lambda x: fl.predict(model, x), lambda x: fl.trace_torch(module, x):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            run(large.numpy())
    with jax.enable_x64(True):
        assert_same_output(model, module, large)


@pytest.mark.parametrize("convert", [fl.f16, fl.bf16])
def test_a_finite_mask_stays_finite_in_half_precision(convert):
    def forward(self, x):
        return self.dense(x).masked_fill(x > -9, torch.finfo(x.dtype).min).softmax(-1)

    model = convert(fl.trace_torch(Module(forward, dense=nn.Linear(3, 3)), ROWS))
    assert_close(fl.f32(model(convert(ROWS.numpy()))), np.full((4, 3), 1 / 3), 1e-2)


def test_pytorchs_own_encoder_takes_a_padding_mask_at_any_batch():
    module = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True), 1)
    x, padding = torch.randn(3, 5, 8), torch.arange(5) >= torch.tensor([[3], [5], [4]])
    model = fl.trace_torch(module, x[:2], src_key_padding_mask=padding[:2])
    assert torch.backends.mha.get_fastpath_enabled()
    for n in 1, 3:
        assert_same_output(model, module, x[:n], src_key_padding_mask=padding[:n])


def test_common_slips_in_a_module_are_named():
    with pytest.raises(ValueError, match="0 has momentum=None"):
        fl.trace_torch(nn.Sequential(nn.BatchNorm1d(3, momentum=None)), ROWS)
    with pytest.raises(fl.TrainingError, match=r"training=self\.training"):
        fl.trace_torch(Module(lambda self, x: F.dropout(x, 0.5)), ROWS)(ROWS)
    with pytest.raises(fl.ShapeError, match=r"len\(x\)"):
        fl.trace_torch(Module(lambda self, x: x.view(len(x), -1)), ROWS)(ROWS[:3])


@pytest.mark.parametrize(
    ("forward", "example", "good", "bad"),
    [
        (lambda self, x: -x if x.shape[0] == 1 else x, 4, 2, 1),
        (lambda self, x: -x if x.shape[0] == 1 else x, 1, 1, 2),
        (lambda self, x: -x if x.shape[0] > 5 else x, 4, 1, 6),
        (lambda self, x: -x if x.shape[0] % 2 else x, 3, 5, 4),
        (lambda self, x: x * sum(1 for _ in x), 3, 3, 4),
    ],
)
def test_a_branch_on_a_size_is_guarded(forward, example, good, bad):
    module = Module(forward)
    model = fl.trace_torch(module, torch.randn(example, 3))
    assert_same_output(model, module, torch.randn(good, 3))
    with pytest.raises(fl.ShapeError, match="trace it with"):
        model(torch.randn(bad, 3))


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


class Structured(nn.Module):
    def forward(self, batch, pair, scale=1.0, *, ids=None):
        batch["x"] += pair.low
        return {"y": [batch["x"] * scale, None], "pair": Pair(pair.high, ids + 1)}


def test_structures_go_in_and_out_and_all_but_tensors_is_fixed():
    ids, x = torch.arange(4), ROWS.clone()
    model = fl.trace_torch(Structured(), {"x": x}, Pair(x, x), scale=2.0, ids=ids)
    assert torch.equal(x, ROWS)
    result = model({"x": x[:2]}, Pair(x[2:], x), 2.0, ids=[1, 2])
    assert_close(result["y"], [arrays(2 * (x[:2] + x[2:])), None])
    assert result["pair"].high.tolist() == [2, 3]
    for change, message in (
        ({"scale": 3.0}, "scale was 2.0"),
        ({"batch": {"z": x}}, "batch was a dict"),
        ({"ids": None}, "ids was a tensor"),
        ({"ids": x[0]}, "ids was traced as int32"),
        ({"mask": x}, "takes just those"),
    ):
        with pytest.raises(TypeError, match=message):
            model(**{"batch": {"x": x}, "pair": Pair(x, x), "ids": ids} | change)


def test_a_wrong_call_names_its_cause(pair):
    with pytest.raises(fl.ShapeError, match=r"in PyTorch's layout; got \(4, 16, 16, 3\)"):
        pair[0](IMAGES.permute(0, 2, 3, 1))
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        fl.trace_torch(torch.relu, ROWS)
    with pytest.raises(TypeError, match="needs an example"):
        fl.trace_torch(nn.ReLU())
    with pytest.raises(RuntimeError, match="Raised by the module itself"):
        fl.trace_torch(nn.Linear(4, 2), ROWS)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: (x * self.weight).abs(),
        lambda self, x: torch.fft.fft(x) * self.weight.conj(),
        lambda self, x: (x + torch.ones(3, dtype=torch.float32)).floor() * self.weight.real,
    ],
)
def test_a_complex_parameter_is_traced(forward):
    module = Module(forward, weight=nn.Parameter(torch.randn(3, dtype=torch.cfloat)))
    assert_same_output(fl.trace_torch(module, ROWS), module, torch.randn(5, 3))


def test_a_complex_input_is_traced_and_its_gradient_is_checked():
    x = torch.randn(4, 3, dtype=torch.cfloat)
    module = nn.Linear(3, 2, dtype=torch.cfloat)
    assert_same_output(fl.trace_torch(module, x.numpy().astype(complex)), module, 2 * x)
    with pytest.raises(ValueError, match="gradient of the input"):
        fl.trace_torch(Module(hooked), x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x // 2,
        lambda self, x: self.dense(5 * x // 2) + 7 // x,
        lambda self, x: self.dense(x.sigmoid().mul_(2)),
    ],
)
def test_a_module_that_lacks_a_gradient_in_pytorch_is_traced(forward):
    module = Module(forward, dense=nn.Linear(3, 3))
    assert_same_output(fl.trace_torch(module, ROWS), module, 3 * torch.randn(5, 3))


def test_the_gradients_that_pytorch_has_are_still_checked():
    module = Module(lambda self, x: hooked(self, self.dense(x // 2)), dense=nn.Linear(3, 3))
    with pytest.raises(ValueError, match="gradient of dense"):
        fl.trace_torch(module, ROWS)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: torch.einsum("bi,oij,bj->bo", x, self.weight, x),
        lambda self, x: torch.einsum(x, [..., 1], self.weight, [2, 1, 3], x, [..., 3], [..., 2]),
        lambda self, x: torch.linalg.multi_dot([x, self.weight[0], self.weight[1]]),
    ],
)
def test_a_product_of_three_keeps_the_batch_free(forward):
    module = Module(forward, weight=nn.Parameter(torch.randn(2, 3, 3)))
    model = fl.trace_torch(module, ROWS)
    for rows in 1, 2, 50:
        assert_same_output(model, module, torch.randn(rows, 3))


def test_a_graph_net_takes_one_node_and_exports(tmp_path):
    def forward(self, x, edges):
        source, target = edges
        ones = torch.ones(target.size(0))
        degree = torch.zeros(x.size(0)).scatter_add(0, target, ones).clamp(min=1)
        total = torch.zeros_like(x).index_add(0, target, self.dense(x)[source])
        return x + total / degree[:, None]

    onnxruntime = pytest.importorskip("onnxruntime")
    module, edges = Module(forward, dense=nn.Linear(3, 3)), torch.tensor([[3, 1, 2], [1, 0, 3]])
    model = fl.trace_torch(module, ROWS, edges)
    example = ROWS.numpy(), fl.dynamic(edges.numpy(), edges=1)
    fl.export_onnx(tmp_path / "model.onnx", model, example)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for nodes, count in (1, 1), (1, 2), (7, 1), (7, 12):
        x, edges = torch.randn(nodes, 3), torch.randint(nodes, (2, count))
        assert_same_output(model, module, x, edges)
        (y,) = session.run(None, {"input_0": x.numpy(), "input_1": edges.int().numpy()})
        assert_close(y, arrays(module(x, edges)), 1e-4)


@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_reads_one_triangle(upper):
    module = Module(lambda self, x: torch.linalg.cholesky(x, upper=upper))
    x = torch.tensor([[2.0, 0], [1, 2]])
    assert_same_output(fl.trace_torch(module, 2 * torch.eye(2)), module, x)
    assert_same_gradient(module, x)


EYE, ONES = [[1.0, 0], [0, 1]], [[1.0, 1], [1, 1]]


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda x: 7 // x, [1, 2], [1, 0], "divided by zero"),
        (lambda x: torch.div(x + 7, x, rounding_mode="trunc"), [1, 2], [1, 0], "by zero"),
        (lambda x: 7 % x, [1, 2], [1, 0], "divided by zero"),
        (lambda x: (x + 7).fmod(x), [1, 2], [1, 0], "divided by zero"),
        (torch.linalg.cholesky, EYE, ONES, "positive definite"),
        (torch.linalg.inv, EYE, ONES, "singular"),
        (lambda x: torch.linalg.solve(x, x[0]), EYE, ONES, "singular"),
        (lambda x: F.one_hot(x, 3), [0, 2], [0, 3], "one_hot"),
        (lambda x: F.binary_cross_entropy(x, x.detach() / 4), [0.2, 0.5], [0.2, 2], "from 0 to 1"),
        (lambda x: x.repeat_interleave(x, output_size=3), [1, 2], [1, 1], "output_size"),
        (lambda x: F.embedding_bag(x, torch.eye(3), x), [0, 1], [1, 1], "offsets"),
        (lambda x: torch.zeros(3).index_add(0, x, torch.ones(2)), [0, 1], [0, -1], "out of range"),
        (lambda x: torch.zeros(3).index_copy(0, x, torch.ones(2)), [0, 1], [0, -1], "out of range"),
        (lambda x: x.detach().histc(2), [0.0, 1], [0, np.inf], "finite"),
        (lambda x: x.detach().bernoulli(), [0.0, 1], [0.0, 2], "from 0 to 1"),
        (lambda x: x.multinomial(1), [0.0, 1], [0.0, 0], "multinomial"),
        (lambda x: torch.normal(0, x), [1.0, 1], [1.0, -1], "deviation"),
    ],
)
def test_values_that_pytorch_refuses_are_an_error(function, good, bad, message):
    good, bad = torch.tensor(good), torch.tensor(bad)
    with pytest.raises((RuntimeError, IndexError)):
        function(bad)
    model = fl.trace_torch(Module(lambda self, x: function(x)), good)
    train_pass(model, good)
    with pytest.raises(ValueError, match=message):
        train_pass(model, bad)
