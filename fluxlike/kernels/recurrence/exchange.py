"""Copies from one block's shared memory to the others' in its cluster, which Pallas lacks.

Each block owns one of the equal parts of a buffer, and sends that to the same place in every other
block. A block's `counter` is a barrier of the hardware's, which counts the bytes that have come.
"""

import math
from typing import Any

import jax
from jax.experimental.mosaic.gpu import FragmentedArray, utils
from jax.experimental.pallas import mosaic_gpu as plgpu

COUNTER = plgpu.SMEM((2,), "int32")

_START = """{{
    .reg .pred first; .reg .b32 thread;
    mov.u32 thread, %tid.x;
    setp.eq.u32 first, thread, 0;
    @first mbarrier.init.shared::cta.b64 [$0], 1;
    fence.mbarrier_init.release.cluster;
}}"""
# Every sixteenth thread serves one block. That of the block itself says how much is to come.
_SEND = """{{
    .reg .pred serves, sends, expects; .reg .b32 thread, peer, own, part, there, counter;
    mov.u32 thread, %tid.x;
    mov.u32 own, %cluster_ctarank;
    shr.u32 peer, thread, 4;
    and.b32 thread, thread, 15;
    setp.eq.u32 serves, thread, 0;
    setp.lt.and.u32 serves, peer, {blocks}, serves;
    setp.ne.and.u32 sends, peer, own, serves;
    setp.eq.and.u32 expects, peer, own, serves;
    mad.lo.u32 part, own, {size}, $1;
    @sends mapa.shared::cluster.u32 there, part, peer;
    @sends mapa.shared::cluster.u32 counter, $0, peer;
    @sends cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes
        [there], [part], {size}, [counter];
    @expects mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {expected};
}}"""
_WAIT = """{{
    .reg .pred done;
    WAITING: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
    @!done bra WAITING;
}}"""


_ZERO = """{{
    .reg .b32 none;
    mov.u32 none, %nctaid.x;
    shr.u32 none, none, 31;
    and.b32 $0, none, $1;
}}"""
_NUMBER = plgpu.Layout.WG_SPLAT


def _run(code: str, types: tuple, *args: Any, result: Any = None) -> Any:
    """Run PTX in every thread, on the addresses of buffers and on 32-bit integers."""

    @plgpu.inline_mgpu(arg_types=types, return_type=result)
    def run(_: Any, *given: Any) -> Any:
        operands = [
            x.registers.item() if isinstance(x, FragmentedArray) else utils.memref_ptr(x)
            for x in given
        ]
        kind = operands[0].type if result else ()
        ptx = utils.inline_ptx  # type: ignore[attr-defined]  # JAX has it from 0.11
        value = ptx(code, *operands, result_types=kind, has_side_effects=True)
        return result and FragmentedArray.splat(value, (), is_signed=True)

    return run(*args)


def zero_unknown_to_the_compiler(turn: jax.Array) -> jax.Array:
    """It seems to change with the turn, so nothing that depends on it is moved out of a loop."""
    number = plgpu.ShapeDtypeStruct((), turn.dtype, layout=_NUMBER)
    return _run(_ZERO.format(), (_NUMBER,), turn, result=number)


def start(counter: Any) -> None:
    """The blocks must meet between this and the first `send`."""
    _run(_START.format(), (plgpu.RefType(),), counter)


def send(counter: Any, buffer: Any, transforms: tuple, blocks: int) -> None:
    """Send this block's part, after `commit_smem`. No block may still be reading that part."""
    size = math.prod(buffer.shape) * buffer.dtype.itemsize // blocks
    code = _SEND.format(blocks=blocks, size=size, expected=size * (blocks - 1))
    _run(code, (plgpu.RefType(), plgpu.RefType(transforms)), counter, buffer)


def wait(counter: Any, turn: jax.Array) -> None:
    """Wait for all the parts of a turn, counted from 0."""
    _run(_WAIT.format(), (plgpu.RefType(), _NUMBER), counter, turn & 1)
