"""The choices that make steps fast on each platform. None of them changes a result."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from fluxlike.core.arrays import is_key

Options = tuple[tuple[str, Any], ...]


class Tuning(NamedTuple):
    """A platform's choices for a trainer's programs."""

    packed_size: int = 0  # arrays up to this many values share one buffer of their type
    steps_a_dispatch: int = 1
    unroll: int = 1
    steps_to_repay: int = 0  # a shorter run would not repay the compilation of a loop
    options: Options = ()  # for the compiler
    loop_options: Options = ()  # in addition, for many steps a dispatch
    block_bytes: int = 0  # of scratch memory; XLA complains of each array that exceeds it

    def compiler_options(self, *, loop: bool = False) -> dict[str, Any]:
        blocks = (("xla_multiheap_size_constraint_per_heap", self.block_bytes),)
        limited = 0 < self.block_bytes < 1 << 31
        return known_options(self.options + blocks * limited + self.loop_options * loop)


# On a GPU each buffer of a call costs microseconds, and so does each call. On the CPU packing is
# slower, a convolution's gradient inside a loop is many times slower, and one program for every
# step is what makes a resumed run equal bit for bit.
_CONCURRENT = (("xla_gpu_command_buffer_scheduling_mode", "CONCURRENT"),)
GPU = Tuning(1 << 18, 256, 4, 1000, (), _CONCURRENT)
# XLA's own matrix kernels are twice as fast as cuBLAS on small float32 products, and slower on
# the large half-precision ones.
_HALF_OPTIONS = (("xla_gpu_enable_triton_gemm", False),)
# One large block of scratch memory would be mapped afresh, page by page, in every step. The C
# allocator keeps and reuses smaller ones.
CPU = Tuning(block_bytes=16 << 20)
_LIGHT_VALUES = 500_000_000
_LIGHT_OPERATIONS = 4000


def tuning_for(devices: Sequence[jax.Device], half: bool) -> Tuning:
    if devices[0].platform != "gpu":
        return CPU
    tuning = GPU._replace(options=GPU.options + _HALF_OPTIONS) if half else GPU
    return tuning if len(devices) == 1 else Tuning(options=tuning.options)


class Decoding(NamedTuple):
    """A platform's choices for `generate`. A GPU is seldom asked whether to go on: that stops it.

    XLA multiplies one row by a matrix of under ten million values as a sum, which on a GPU is
    several times faster along the last axis.
    """

    steps_a_check: int = 1
    transposed_size: int = 0  # smaller weights are stored transposed, for one prompt
    options: Options = ()


def decoding_for(arrays: Sequence[Any]) -> Decoding:
    devices = arrays[0].devices() if arrays and isinstance(arrays[0], jax.Array) else ()
    if all(device.platform != "gpu" for device in devices):
        return Decoding()
    return Decoding(8, 10_000_000, _CONCURRENT) if len(devices) == 1 else Decoding(8)


# With convolutions in it too, the whole of a request is one CUDA graph, however short.
_ONE_GRAPH = (
    ("xla_gpu_enable_command_buffer", "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION"),
    ("xla_gpu_graph_min_graph_size", 1),
)
# For a request that reads and makes few values, waking a second core takes longer than it saves.
_ONE_CORE = (("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),)
_FEW_VALUES = 500_000


def serving_options(device: jax.Device, jaxpr: Any, weights: int) -> dict[str, Any]:
    """The compiler's options for a `Predictor` that has that many weights."""
    if device.platform == "gpu":
        return known_options(_ONE_GRAPH)
    is_small = device.platform == "cpu" and weights + _work(jaxpr)[0] < _FEW_VALUES
    return known_options(_ONE_CORE) if is_small else {}


@functools.cache
def known_options(options: Options) -> dict[str, Any]:
    """The compiler options that this version of XLA accepts."""

    def accepted(name: str, value: Any) -> bool:
        try:
            jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
        except (RuntimeError, ValueError):
            return False
        return True

    return {name: value for name, value in options if accepted(name, value)}


def _work(jaxpr: Any) -> tuple[int, int]:
    """The number of values that a program makes, and of operations that it compiles."""
    values = operations = 0
    for equation in jaxpr.eqns:
        inner = [_work(sub) for sub in jaxprs_in_params(equation.params)]
        own = sum(math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars), 1
        made, count = max(inner, default=own)
        values += made * equation.params.get("length", 1)
        operations += count
    return values, operations


def largest_bytes(jaxpr: Any) -> int:
    """The size of the largest array that a program makes. The CPU widens narrow types."""
    sizes = [0]
    for equation in jaxpr.eqns:
        sizes += map(largest_bytes, jaxprs_in_params(equation.params))
        types = [var.aval for var in equation.outvars if hasattr(var.aval, "dtype")]
        sizes += [x.size * max(x.dtype.itemsize, 4) for x in types]
    return max(sizes)


def is_light(jaxpr: Any) -> bool:
    """Whether a step is so quick that dispatching it is a real part of its time."""
    values, operations = _work(jaxpr)
    return values < _LIGHT_VALUES and operations < _LIGHT_OPERATIONS


class Packing:
    """A layout of a pytree in few buffers."""

    def __init__(self, tree: Any, packed_size: int) -> None:
        self._treedef: Any
        leaves, self._treedef = jax.tree.flatten(tree)
        self._shapes = [leaf.shape for leaf in leaves]
        groups: dict[Any, list[int]] = {}
        for index, leaf in enumerate(leaves):
            small = 0 < leaf.size <= packed_size and not is_key(leaf)
            groups.setdefault(str(leaf.dtype) if small else index, []).append(index)
        # Sizes with the most factors of two come first, which keeps every start aligned.
        self._groups = [
            sorted(group, key=lambda i: -math.gcd(leaves[i].size, 1 << 62))
            for group in groups.values()
        ]

    def pack(self, tree: Any) -> list[jax.Array]:
        leaves = self._treedef.flatten_up_to(tree)
        return [
            jnp.concatenate([leaves[i].ravel() for i in group])
            if len(group) > 1
            else leaves[group[0]]
            for group in self._groups
        ]

    def unpack(self, buffers: Sequence[jax.Array]) -> Any:
        leaves = {}
        for group, buffer in zip(self._groups, buffers, strict=True):
            ends = list(itertools.accumulate(math.prod(self._shapes[i]) for i in group))
            for index, start, end in zip(group, [0, *ends], ends, strict=False):
                leaves[index] = (
                    buffer[start:end].reshape(self._shapes[index]) if len(group) > 1 else buffer
                )
        return self._treedef.unflatten(leaves[index] for index in range(len(leaves)))
