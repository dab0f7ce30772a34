"""The programs that run a traced step on a run's arrays: once, or for many batches in a loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from fluxlike.compiling import programs
from fluxlike.compiling.functions import placed
from fluxlike.compiling.identity import Identity
from fluxlike.core.arrays import total_bytes
from fluxlike.data.batches import Span, gather
from fluxlike.runtime import tuning
from fluxlike.training.step import State, TracedStep
from fluxlike.training.store import Store


class CompiledStep:
    """A step that was traced for one kind of batch, with the programs compiled from it.

    Each program takes the buffers of a `Store`, and overwrites them.
    """

    def __init__(self, traced: TracedStep, types: list, treedef: Any, beside: list) -> None:
        self.traced, self.types, self.treedef = traced, types, treedef
        self.constants = [placed(own, beside) for own in traced.constants]
        self.generation = 0  # in which it was last known to be current
        self.programs: dict[tuple, programs.Program] = {}
        self.batch_bytes = total_bytes(types)
        part, count = tuning.work(traced.objective.losses[0].trace.jaxpr), traced.objective.count
        self.work = part._replace(values=part.values * count, runs=part.runs * count)
        self.steps_to_repay = self.work.steps_to_repay

    def for_one_step(self, store: Store, chosen: tuning.Tuning) -> programs.Program:
        """The program for one step: `program(buffers, constants, leaves)`."""
        traced, treedef, packing = self.traced, self.treedef, store.packing

        def step(buffers: list, constants: list, leaves: list) -> tuple:
            state, *results = traced(constants, packing.unpack(buffers), treedef.unflatten(leaves))
            return packing.pack(state), *results

        known = self.programs.get((store.identity.digest, chosen))
        return known or self._compile((), step, self.types, store, chosen, chosen.compiler)

    def for_span(self, store: Store, chosen: tuning.Tuning, span: Span) -> programs.Program:
        """The program for a span: `program(buffers, constants, span.where())`.

        Its results have a row for each step, and may have more that mean nothing.
        """
        traced, treedef, packing = self.traced, self.treedef, store.packing
        room, size = span.count if chosen.unroll else chosen.steps_a_dispatch, span.size

        def steps(buffers: list, constants: list, where: tuple) -> tuple:
            data, order, (start, count) = where

            def advance(state: State, index: jax.Array) -> tuple:
                batch = treedef.unflatten(gather(data, order, start + index * size, size))
                state, *results = traced(constants, state, batch)
                return state, results

            results: Any
            state = packing.unpack(buffers)
            if chosen.unroll:
                indices = jnp.arange(room, dtype=count.dtype)
                state, results = jax.lax.scan(advance, state, indices, unroll=chosen.unroll)
            else:
                state, results = _scan_up_to(advance, state, count, room)
            return packing.pack(state), *results

        label = room, len(span.order)
        if known := self.programs.get((store.identity.digest, chosen, *label)):
            return known
        where = span.data.whole, span.data.order, np.zeros(2, np.int32)
        compiler = chosen.compiler._replace(options=chosen.compiler.options + chosen.loop_options)
        return self._compile(label, steps, where, store, chosen, compiler)

    def _compile(
        self, label: tuple, f: Any, data: Any, store: Store, chosen: tuning.Tuning, compiler: Any
    ) -> programs.Program:
        everywhere = store.layout.status
        program = self.programs[store.identity.digest, chosen, *label] = programs.program(
            Identity.of("step", self.traced.identity, store.identity, chosen, label),
            *(f, store.buffers, self.constants, data),
            options=compiler,
            donate_argnums=0,
            out_shardings=(store.shardings, everywhere, everywhere),
        )
        return program


def _scan_up_to(advance: Callable[..., tuple], state: Any, count: jax.Array, room: int) -> tuple:
    """`scan` over `range(count)`, for a traced count, with `room` for the results."""
    program, shapes = jax.make_jaxpr(advance, return_shape=True)(state, count)

    def turn(index: jax.Array, carry: tuple) -> tuple:
        outputs = jaxpr_as_fun(program)(*jax.tree.leaves(carry[0]), index)
        state, results = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return state, jax.tree.map(put, carry[1], results)

    empty = jax.tree.map(lambda x: jnp.zeros((room, *x.shape), x.dtype), shapes[1])
    return jax.lax.fori_loop(jnp.zeros_like(count), count, turn, (state, empty))
