"""What the module itself gives, with random values that a trace can repeat."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fluxlike.interop.aten.rules import RULES
from fluxlike.interop.aten.rules.table import apply
from fluxlike.interop.torch.trace.operators import all_arguments, name_of, type_name
from fluxlike.interop.torch.trace.subject import Refusal, Subject, as_numpy, as_torch, has_gradient

_IN_PLACE = {
    "bernoulli_.float": "bernoulli.p",
    "bernoulli_.Tensor": "bernoulli.Tensor",
    "normal_": "normal_functional",
    "uniform_": "uniform",
    "exponential_": "exponential",
}


def fixed_uniform(shape: tuple) -> jax.Array:
    """Values that depend on their number alone, so that the order of the draws is no matter."""
    count = math.prod(shape)
    return jax.random.uniform(jax.random.key(count), (count,), jnp.float32).reshape(shape)


class FixedDraws(TorchDispatchMode):
    """A mode in which PyTorch draws by our rules, and those from `fixed_uniform`."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result, name = operator(*args, **kwargs or {}), name_of(operator)
        name = _IN_PLACE.get(name, name)
        if name not in RULES or not RULES[name].draws:
            return result
        arguments = [*map(_for_jax, all_arguments(operator, args, kwargs or {}))]
        with jax.numpy_rank_promotion("allow"):
            ours = apply(name, arguments, fixed_uniform)
        for tensor, array in zip(jax.tree.leaves(result), jax.tree.leaves(ours), strict=True):
            tensor.copy_(as_torch(array))
        return result


def _for_jax(argument: Any) -> Any:
    if isinstance(argument, torch.dtype):
        return jax.dtypes.canonicalize_dtype(jnp.dtype(type_name(argument)))
    return jnp.asarray(as_numpy(argument)) if torch.is_tensor(argument) else argument


class Outcome(NamedTuple):
    """A run's arrays, each by its name."""

    outputs: dict[str, np.ndarray]
    buffers: dict[str, np.ndarray]
    gradients: dict[str, np.ndarray]  # of parameters and inputs


def weights_for(shape: Sequence[int], index: int) -> np.ndarray:
    """How much each value of an output counts in the number that is differentiated."""
    return np.random.default_rng(index).standard_normal(shape, np.float32)


def as_real(y: Any) -> Any:
    """An output of either library as real numbers, in which both parts of a complex one count."""
    return y.real + y.imag / 2 if "complex" in str(y.dtype) else y


def reference(
    subject: Subject, training: bool, tensors: Sequence[torch.Tensor], noise: float = 0.0
) -> tuple[Outcome, set[str]]:
    """The module's outcome, and the names of the custom backward passes in it.

    `noise` changes the parameters and the inputs by about that share first.
    """
    with subject.borrowed(training):
        torch.default_generator.manual_seed(0)
        inputs = {
            f"the input {name}": x.clone().requires_grad_(has_gradient(x))
            for name, x in zip(subject.names, tensors, strict=True)
        }
        named = dict(subject.module.named_parameters()) | inputs
        sources = {name: x for name, x in named.items() if x.requires_grad}
        for x in sources.values() if noise else ():
            x.data.mul_(1 + noise * torch.randn(x.shape))
        with FixedDraws():
            outputs, _ = subject.call(subject.module, list(inputs.values()))
        total = sum(
            (as_real(y).float() * torch.from_numpy(weights_for(y.shape, index))).sum()
            for index, y in enumerate(outputs.values())
            if y.requires_grad
        )
        buffers = {name: as_numpy(x) for name, x in subject.module.named_buffers()}
        custom, gradients = set(), {name: torch.zeros_like(x) for name, x in sources.items()}
        if torch.is_tensor(total):
            custom = _custom_backwards(total)
            with FixedDraws():  # a checkpointed part draws again
                gradients = _gradients(total, sources)
        if custom and (unknown := sources.keys() - gradients.keys()):
            raise Refusal(
                f"PyTorch gives no gradient for {min(unknown)}, so the custom backward pass of "
                f"{min(custom)} cannot be checked. Give checkpoint use_reentrant=False, and detach "
                "what has no gradient"
            )
        # Of a complex number, JAX's gradient is the conjugate of PyTorch's.
        dense = {name: as_numpy(x.to_dense().conj()) for name, x in gradients.items()}
        named_outputs = {name: as_numpy(y) for name, y in outputs.items()}
        return Outcome(named_outputs, buffers, dense), custom


def _gradients(total: torch.Tensor, sources: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those that PyTorch has. It has none through `x // 2`, or a value that is overwritten."""
    try:
        found = torch.autograd.grad(
            total, [*sources.values()], retain_graph=True, materialize_grads=True
        )
    except RuntimeError:
        if len(sources) == 1:
            return {}
        items, half = [*sources.items()], len(sources) // 2
        return _gradients(total, dict(items[:half])) | _gradients(total, dict(items[half:]))
    return dict(zip(sources, found, strict=True))


def _custom_backwards(total: torch.Tensor) -> set[str]:
    seen, waiting = set(), [total.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    custom = (node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction))
    return {node.name().removesuffix("Backward") for node in custom}


def size_of(array: np.ndarray) -> float:
    """The root mean square of the finite values."""
    finite = np.abs(array[np.isfinite(array)]).astype(np.float64)
    return math.sqrt(np.mean(finite**2)) if finite.size else 0.0


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    ours, theirs = (x.astype(np.promote_types(x.dtype, np.float32)) for x in (ours, theirs))
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return math.inf
    return size_of(ours[finite] - theirs[finite]) if np.isfinite(ours[finite]).all() else math.inf


def agree(ours: np.ndarray, theirs: np.ndarray, floats: torch.dtype, slack: float = 0.0) -> bool:
    """Whether two arrays are equal but for rounding in a module with that type of parameters."""
    share = max(1e-3, 8 * torch.finfo(floats).eps)
    return distance(ours, theirs) <= share * size_of(theirs) + slack
