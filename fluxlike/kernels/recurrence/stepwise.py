"""A recurrence that multiplies each step's input inside the loop, for a CPU.

A step's gates then stay in the cache, where those of a whole sequence would go to memory and back
several times. In return, every step adds to the weights' gradients.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from fluxlike.core.arrays import is_fixed
from fluxlike.kernels.meshes import on_any_mesh
from fluxlike.kernels.precision import fast_matmul
from fluxlike.kernels.recurrence.loop import Gates, State, advance
from fluxlike.runtime import target

_MOST_FEATURES_A_ROW = 8  # with fewer rows, adding to the gradients costs more than is saved
_FEWEST_GATES = 1 << 20  # values in a whole sequence. Fewer stay in the cache anyway
_SUMS = "sums"  # all that the gradient keeps of a step, beside its state


def is_quicker(weight: jax.Array, x: Any) -> bool:
    """For `(T, N, features)`. Narrower types would add up their gradients with too few digits."""
    return (
        target.likely_platform() == "cpu"
        and isinstance(x, jax.Array)
        and x.dtype == weight.dtype == jnp.float32
        and x.ndim == 3
        and is_fixed(*x.shape)
        and x.shape[2] + len(weight) <= _MOST_FEATURES_A_ROW * x.shape[1]
        and x.shape[0] * x.shape[1] * weight.shape[1] >= _FEWEST_GATES
    )


@on_any_mesh(None)
def recur(gates: Gates, weight: jax.Array, extra: Any, inputs: tuple, state: State) -> tuple:
    """Every step's `h`, and the last state.

    `inputs` is `(project, x, mask)`, and `project` gives a step's `(pre, side)` from its `x`.
    """
    project, x, mask = inputs
    policy = jax.checkpoint_policies.save_only_these_names(_SUMS)

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def step(state: State, now: tuple) -> tuple:
        pre, side = project(now[0])
        pre, side = checkpoint_name((pre + fast_matmul(state[0], weight), side), _SUMS)
        new = advance(gates, now[1], pre, side, state, extra)
        return new, new[0]

    last, outputs = jax.lax.scan(step, state, (x, mask))
    return outputs, last
