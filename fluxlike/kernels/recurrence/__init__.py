"""A recurrent layer whose only product with the past is `h @ weight`, in the fastest form.

`gates(pre, side, state, extra)` gives the next state, a tuple that starts with `h`. `pre` has the
step's input plus `h @ weight` for each gate. `side` is more input, and `extra` is more parameters.
Time is the first axis, and a step that a mask drops carries the state over.
"""

import functools
from typing import Any

import jax

from fluxlike.kernels.meshes import on_any_mesh
from fluxlike.kernels.recurrence import hopper, stepwise
from fluxlike.kernels.recurrence.loop import Gates, State, advance, plain, tuned
from fluxlike.runtime import target

__all__ = ["Gates", "State", "advance", "plain", "recur", "stepwise", "tuned"]

GPU_UNROLL, _HURRIED_UNROLL = 8, 4  # the first is a little faster, and slower to compile


@functools.partial(jax.jit, static_argnums=0)
@on_any_mesh(None)
def recur(gates: Gates, weight: jax.Array, extra: Any, inputs: tuple, state: State) -> tuple:
    """Every step's `h`, and the last state. `inputs` is `(pre, side, mask)`.

    On a GPU each turn of a loop costs a launch, so the loop is unrolled, or is one kernel.
    """
    most = _HURRIED_UNROLL if target.is_hurried() else GPU_UNROLL
    on_gpu, looped = (functools.partial(tuned, gates, unroll) for unroll in (most, 1))
    if extra is None and not target.is_hurried() and hopper.takes(weight, inputs[0], state):
        on_gpu = functools.partial(hopper.recur, gates)
    return target.by_platform(weight, extra, inputs, state, cuda=on_gpu, default=looped)
