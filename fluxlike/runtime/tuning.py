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
from fluxlike.runtime.backends import free_bytes

Options = tuple[tuple[str, Any], ...]


SECONDS_WORTH_KEEPING = 0.02  # a program that compiles sooner is not written to the disk


_LARGEST_REUSED = 31 << 20  # of the blocks that the C allocator keeps


class Compiler(NamedTuple):
    """The options for compiling one program."""

    options: Options = ()
    block_bytes: int = 0  # the least size of the blocks of its scratch memory, if it has blocks

    def chosen(self, jaxpr: Any) -> Options:
        """XLA complains of each array that exceeds a block, so the blocks fit the program."""
        needed = self.block_bytes and largest_bytes(jaxpr)
        size = next((x for x in (self.block_bytes, _LARGEST_REUSED) if needed <= x), 2 * needed)
        blocks = (("xla_multiheap_size_constraint_per_heap", size),)
        return self.options + blocks * (0 < size < 1 << 31)


class Tuning(NamedTuple):
    """A platform's choices for a trainer's programs."""

    compiler: Compiler = Compiler()
    packed_size: int = 0  # arrays up to this many values share one buffer of their type
    steps_a_dispatch: int = 1
    unroll: int = 0  # of a loop of exactly that many steps; with 0, one loop takes up to that many
    loop_options: Options = ()  # in addition, for many steps a dispatch


# These leave matrix products to cuBLAS, and time only cuDNN's choices. Timing none at all makes
# some convolutions twenty times slower. The estimator would be set up again for each choice.
_QUICK = Compiler(
    (
        ("xla_gpu_enable_triton_gemm", False),
        ("xla_gpu_experimental_enable_fusion_autotuner", False),
        ("xla_gpu_autotune_level", 1),
        ("xla_gpu_enable_analytical_sol_latency_estimator", False),
    )
)
# On a GPU each buffer of a call costs microseconds, and so does each call. On the CPU packing is
# slower, a convolution's gradient inside a loop is many times slower, and one program for every
# step is what makes a resumed run equal bit for bit.
_CONCURRENT = (("xla_gpu_command_buffer_scheduling_mode", "CONCURRENT"),)
LONG = Tuning(Compiler(), 1 << 18, 256, 4, _CONCURRENT)
# XLA's own matrix kernels are twice as fast as cuBLAS on small float32 products, and slower on
# the large half-precision ones.
_HALF = Compiler((("xla_gpu_enable_triton_gemm", False),))
# One large block of scratch memory would be mapped afresh, page by page, in every step. The C
# allocator keeps and reuses smaller ones.
_CPU = Tuning(Compiler(block_bytes=16 << 20))

# What `LONG` takes to compile, and what it saves: on each step, on each operation of the loss that
# runs, and on each value that those make.
SECONDS_TO_REPAY, _SAVED_A_STEP, _SAVED_AN_OPERATION, _SAVED_A_VALUE = 10, 1e-4, 4e-7, 1e-13
_LIGHT_VALUES, _LIGHT_OPERATIONS = 100_000_000, 1000  # of a loss


def quick(device: jax.Device) -> Compiler:
    """For a program that may run only a few times."""
    return _QUICK if device.platform == "gpu" else Compiler()


def tuning_for(devices: Sequence[jax.Device], *, half: bool, long: bool) -> Tuning:
    """For a short run, or for a `long` one, which repays a slower compilation."""
    if devices[0].platform != "gpu":
        return _CPU if devices[0].platform == "cpu" else Tuning()
    if not long:
        return Tuning(_QUICK, steps_a_dispatch=LONG.steps_a_dispatch if len(devices) == 1 else 1)
    compiler = _HALF if half else LONG.compiler
    return LONG._replace(compiler=compiler) if len(devices) == 1 else Tuning(compiler)


_HOST_ROOM = 2 << 30  # bytes for the members of a sweep, on a device that does not tell its own


def members_at_once(device: jax.Device, loss: Any, state_bytes: int, growth: float) -> int:
    """How many members of a sweep to map a step over, if a batch may have so much `growth`.

    A large step fills the device alone. The CPU has no quick kernel for a map of convolutions.
    """
    size = work(loss)
    if size.values > _LIGHT_VALUES or (device.platform == "cpu" and _convolves(loss)):
        return 1
    room = free_bytes(device) // 2 or _HOST_ROOM
    # The state is there with its gradient and its copies, and each value with its cotangent.
    return max(int(room // (4 * state_bytes + 8 * size.values * growth)), 1)


def _convolves(jaxpr: Any) -> bool:
    return any(
        x.primitive.name == "conv_general_dilated"
        or any(map(_convolves, jaxprs_in_params(x.params)))
        for x in jaxpr.eqns
    )


class Decoding(NamedTuple):
    """A platform's choices for `generate`. A GPU is seldom asked whether to go on: that stops it.

    XLA multiplies one row by a matrix of under ten million values as a sum, which on a GPU is
    several times faster along the last axis.
    """

    steps_a_check: int = 1
    transposed_size: int = 0  # smaller weights are stored transposed, for one prompt
    options: Options = ()
    steps_a_run: int = 1  # of `stream`: enough that the next is dispatched before they end


def decoding_for(arrays: Sequence[Any]) -> Decoding:
    devices = arrays[0].devices() if arrays and isinstance(arrays[0], jax.Array) else ()
    if all(device.platform != "gpu" for device in devices):
        return Decoding()
    return Decoding(8, 10_000_000, _CONCURRENT, 16) if len(devices) == 1 else Decoding(8, 0, (), 16)


# With convolutions in it too, the whole of a request is one CUDA graph, however short.
_ONE_GRAPH = (
    ("xla_gpu_enable_command_buffer", "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION"),
    ("xla_gpu_graph_min_graph_size", 1),
)
# For a request that reads and makes few values, waking a second core takes longer than it saves.
_ONE_CORE = (("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),)
_FEW_VALUES = 500_000


def serving(device: jax.Device, jaxpr: Any, weights: int) -> Compiler:
    """The compiler's options for a `Predictor` that has that many weights."""
    if device.platform == "gpu":
        return Compiler(_ONE_GRAPH)
    is_small = device.platform == "cpu" and weights + work(jaxpr).values < _FEW_VALUES
    return Compiler(_ONE_CORE if is_small else ())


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


class Work(NamedTuple):
    """The size of a program: the values that it makes, and the operations it runs and holds."""

    values: int = 0
    runs: int = 0
    operations: int = 0

    @property
    def is_light(self) -> bool:
        """Whether a step with this loss is so quick that dispatching it is a part of its time."""
        return self.values < _LIGHT_VALUES and self.operations < _LIGHT_OPERATIONS

    @property
    def steps_to_repay(self) -> int:
        """From how many steps with this loss a run is long."""
        saved = _SAVED_A_STEP + _SAVED_AN_OPERATION * self.runs + _SAVED_A_VALUE * self.values
        return math.ceil(SECONDS_TO_REPAY / saved)


def work(jaxpr: Any) -> Work:
    values = runs = operations = 0
    for equation in jaxpr.eqns:
        own = Work(sum(math.prod(getattr(x.aval, "shape", ())) for x in equation.outvars), 1, 1)
        inner = max(map(work, jaxprs_in_params(equation.params)), default=own)
        turns = equation.params.get("length", 1)
        values, runs = values + inner.values * turns, runs + inner.runs * turns
        operations += inner.operations
    return Work(values, runs, operations)


def largest_bytes(jaxpr: Any) -> int:
    """The size of the largest array that a program makes. The CPU widens narrow types."""
    sizes = [0]
    for equation in jaxpr.eqns:
        sizes += map(largest_bytes, jaxprs_in_params(equation.params))
        types = [var.aval for var in equation.outvars if hasattr(var.aval, "dtype")]
        sizes += [x.size * max(x.dtype.itemsize, 4) for x in types]
    return max(sizes)


class Packing:
    """A layout of a pytree in few buffers."""

    def __init__(self, tree: Any, packed_size: int) -> None:
        self.treedef: Any
        leaves, self.treedef = jax.tree.flatten(tree)
        self._shapes, self._types = [x.shape for x in leaves], [x.dtype for x in leaves]
        groups: dict[Any, list[int]] = {}
        for index, leaf in enumerate(leaves):
            small = 0 < leaf.size <= packed_size and not is_key(leaf)
            # A step's counters are of both signs, and either type holds the other's bits.
            kind = "int32" if leaf.dtype == jnp.uint32 else str(leaf.dtype)
            groups.setdefault(kind if small else index, []).append(index)
        # Sizes with the most factors of two come first, which keeps every start aligned.
        self.groups = [  # for each buffer, the leaves that it holds
            sorted(group, key=lambda i: -math.gcd(leaves[i].size, 1 << 62))
            for group in groups.values()
        ]

    def pack(self, tree: Any) -> list[jax.Array]:
        leaves = self.treedef.flatten_up_to(tree)
        return [
            jnp.concatenate([leaves[i].ravel().view(self._types[group[0]]) for i in group])
            if len(group) > 1
            else leaves[group[0]]
            for group in self.groups
        ]

    def unpack(self, buffers: Sequence[jax.Array]) -> Any:
        leaves = {}
        for group, buffer in zip(self.groups, buffers, strict=True):
            ends = list(itertools.accumulate(math.prod(self._shapes[i]) for i in group))
            for index, start, end in zip(group, [0, *ends], ends, strict=False):
                leaves[index] = (
                    buffer[start:end].view(self._types[index]).reshape(self._shapes[index])
                    if len(group) > 1
                    else buffer
                )
        return self.treedef.unflatten(leaves[index] for index in range(len(leaves)))
