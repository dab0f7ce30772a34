"""A recurrence as a loop of XLA's, which runs anywhere."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fluxlike.core.arrays import at_least_f32
from fluxlike.kernels.precision import fast_matmul

State = tuple[jax.Array, ...]
Gates = Callable[[list[jax.Array], Any, State, Any], State]


def advance(gates: Gates, kept: Any, pre: Any, side: Any, state: State, extra: Any) -> State:
    """The next state. `pre` is one array for all the gates, or already a list with each one's."""
    if not isinstance(pre, list):
        pre = jnp.split(pre, pre.shape[-1] // state[-1].shape[-1], -1)
    new = gates(pre, side, state, extra)
    return new if kept is None else jax.tree.map(lambda a, b: jnp.where(kept, a, b), new, state)


def _like(x: jax.Array, other: jax.Array) -> jax.Array:
    return x.astype(other.dtype)


def _forward(
    gates: Gates, unroll: int, weight: jax.Array, extra: Any, inputs: tuple, state: State
) -> tuple:
    def step(state: State, now: tuple) -> tuple:
        x, side, kept = now
        pre = x + fast_matmul(state[0], weight)
        new = advance(gates, kept, pre, side, state, extra)
        return new, (new[0], pre, state[1:])

    return lax.scan(step, state, inputs, unroll=unroll)


def plain(
    gates: Gates, unroll: int, weight: jax.Array, extra: Any, inputs: tuple, state: State
) -> tuple:
    """Every step's `h`, and the last state. `inputs` is `(pre, side, mask)`."""
    last, (outputs, _, _) = _forward(gates, unroll, weight, extra, inputs, state)
    return outputs, last


tuned = jax.custom_jvp(plain, nondiff_argnums=(0, 1))


@tuned.defjvp
def _jvp(gates: Gates, unroll: int, primals: tuple, tangents: tuple) -> tuple:
    """The weight's tangent enters before the loop, so its gradient is one product after it."""
    weight, extra, (_, side, mask), state = primals
    d_weight, d_extra, (d_x, d_side, _), d_state = tangents
    last, (outputs, pres, rest) = _forward(gates, unroll, *primals)
    d_extra = jax.tree.map(at_least_f32, d_extra)  # its gradient is a sum over all steps
    before = jnp.concatenate([state[0][None], outputs[:-1]])

    @functools.partial(jax.checkpoint, prevent_cse=False)  # the gates are cheaper than storing them
    def step(d_state: State, now: tuple) -> tuple:
        kept, pre, side, state, d_pre, d_side = now
        d_pre += fast_matmul(d_state[0], weight)
        d_new = jax.jvp(
            functools.partial(advance, gates, kept),
            (pre, side, state, extra),
            (d_pre, d_side, d_state, jax.tree.map(_like, d_extra, extra)),
        )[1]
        return d_new, d_new[0]

    steps = (mask, pres, side, (before, *rest), d_x + fast_matmul(before, d_weight), d_side)
    d_last, d_outputs = lax.scan(step, d_state, steps, unroll=unroll)
    return (outputs, last), (d_outputs, d_last)
