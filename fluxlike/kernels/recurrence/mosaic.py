"""A whole recurrence as one kernel, in Mosaic GPU, for the H100 and its generation.

A cluster of blocks takes `ROWS` rows of the batch through all the steps. Each block keeps the
weights of `UNITS` units on the chip, so a step reads only what the other blocks made in the step
before. The hardware starts a cluster's blocks together, so none can wait for ever.

Arrays are `(T, N, features)` in memory. In a block they are tiles `(UNITS, ROWS)`, which makes the
weights the left factor of each product: that is the side whose least size is 64.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from fluxlike.core import jaxprs
from fluxlike.kernels.recurrence import exchange
from fluxlike.kernels.recurrence.loop import Gates, advance

UNITS, ROWS = 64, 8
_SHARED_WEIGHTS = 3 * UNITS * 512  # more would not fit, so a gate beyond that stays in registers
_MATRIX, _TRANSPOSED = plgpu.Layout.WGMMA, plgpu.Layout.WGMMA_TRANSPOSED
_IN_SHARED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
_load: Any = plgpu.load  # the oldest JAX, where this never runs, gives it other arguments


class _Block:
    """One block's part in the work.

    Args:
        weights: For each gate a matrix `(H, H)`, whose rows are the units that a product gives.
    """

    def __init__(self, weights: Any, scratch: tuple) -> None:
        self._shared, self._factors, self._arrived, self._met, self._counter = scratch
        exchange.start(self._counter)
        self._size, self._first = weights.shape[1], lax.axis_index("units") * UNITS
        self._rows, own = pl.ds(lax.axis_index("rows") * ROWS, ROWS), pl.ds(self._first, UNITS)
        for gate, shared in enumerate(self._shared):
            plgpu.copy_gmem_to_smem(weights.at[gate, own], shared, self._arrived)
            plgpu.barrier_wait(self._arrived)
        rest = range(len(self._shared), weights.shape[0])
        held = [_load(weights.at[gate, own], layout=_MATRIX, optimized=False) for gate in rest]
        self._weights = [*self._shared, *held]

    def _parts(self, array: Any) -> list:
        """This block's units of each gate in an array `(N, gates * H)`."""
        starts = range(0, array.shape[1], self._size)
        return [array.at[self._rows, pl.ds(start + self._first, UNITS)] for start in starts]

    def fetch(self, arrays: Any, *index: Any) -> Callable[[], Any]:
        """Start to read a tree of arrays at an index. Only the function that it gives waits.

        That has for each array a tile in float32, or a list of them if it has several gates.
        """
        leaves, structure = jax.tree.flatten(arrays)
        load = functools.partial(_load, layout=_TRANSPOSED, optimized=False)
        parts = (self._parts(x.at[index] if index else x) for x in leaves)
        tiles = [[load(x.transpose((1, 0))) for x in own] for own in parts]

        def values(own: list[jax.Array]) -> Any:
            wide = [plgpu.layout_cast(x, _MATRIX).astype(jnp.float32) for x in own]
            return wide if len(wide) > 1 else wide[0]

        return lambda: jax.tree.unflatten(structure, [*map(values, tiles)])

    def write(self, array: Any, value: Any) -> None:
        for part, tile in zip(self._parts(array), _narrowed(value, array.dtype), strict=True):
            _store_as_it_lies(part.transpose((1, 0)), tile)

    def gather(self, array: Any) -> None:
        """Read all the units of this cluster's rows, as the first product's factor."""
        plgpu.copy_gmem_to_smem(array.at[self._rows], self._factors, self._arrived)
        plgpu.barrier_wait(self._arrived)

    def send(self, value: Any) -> None:
        """Give every block this one's tiles, as a part of the next product's factor."""
        tiles = _narrowed(value, self._factors.dtype)
        self.meet()
        for index, tile in enumerate(tiles):
            own = pl.ds(len(tiles) * self._first + index * UNITS, UNITS)
            self._factors.at[:, own].transpose((1, 0))[...] = tile
        plgpu.commit_smem()
        exchange.send(self._counter, self._factors, _IN_SHARED, self._size // UNITS)

    def meet(self) -> None:
        """Wait until every block has made its `products`, and so is done with their factor."""
        plgpu.barrier_wait(self._met)

    def receive(self, turn: jax.Array) -> None:
        exchange.wait(self._counter, turn)

    def products(self, turn: jax.Array) -> list[jax.Array]:
        """For each gate, its weights times the factor: all of it, or that gate's share."""
        start: Any = 0
        if len(self._shared) < len(self._weights):
            # The compiler would keep every instruction's addresses in registers, which are full.
            start = exchange.zero_unknown_to_the_compiler(turn) * UNITS

        def run(*sums: Any) -> list[jax.Array]:
            for gate, (total, weight) in enumerate(zip(sums, self._weights, strict=True)):
                columns = pl.ds(gate * self._size % self._factors.shape[1], self._size)
                factor = self._factors.at[pl.ds(start, ROWS), columns]
                is_shared = gate < len(self._shared)
                left = weight.at[pl.ds(start, UNITS)] if is_shared else weight
                plgpu.wgmma(total, left, factor.transpose((1, 0)))
            return [total[...] for total in sums]

        sums = [plgpu.ACC((UNITS, ROWS), jnp.float32)] * len(self._weights)
        products = pl.run_scoped(run, *sums)
        plgpu.barrier_arrive(self._met)
        return products


def _narrowed(tiles: Any, dtype: Any) -> list[jax.Array]:
    """A tile or a list of them, ready to be stored with the units last."""
    narrow = (plgpu.layout_cast(x.astype(dtype), _MATRIX) for x in jax.tree.leaves(tiles))
    return [plgpu.layout_cast(x, _TRANSPOSED) for x in narrow]


def _store_as_it_lies(place: Any, tile: jax.Array) -> None:
    """`place[...] = tile`, which JAX 0.12 refuses for rows as short as these."""
    store = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), _TRANSPOSED))
    store(lambda _, place, tile: tile.store_untiled(place, optimized=False))(place, tile)


def _advance(gates: Gates, kept: Any, pre: list, side: Any, state: tuple) -> tuple:
    return advance(gates, None if kept is None else kept > 0, pre, side, state, None)


def _pulled_back(f: Callable[..., Any], args: Sequence, cotangent: Any) -> tuple:
    """`f`'s `vjp`, with plain sums: Mosaic lacks the one by which JAX adds cotangents."""

    def bind(equation: Any, operands: list) -> list:
        is_sum = equation.primitive.name == "add_any"
        return [lax.add(*operands)] if is_sum else list(jaxprs.bind(equation, operands))

    trace = jax.make_jaxpr(lambda: jax.vjp(f, *args)[1](cotangent), return_shape=True)
    program, shapes = trace()
    results = jaxprs.evaluate(*jaxprs.opened(program), [], bind=bind)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _forward(gates: Gates, block: _Block, inputs: tuple, outputs: tuple) -> None:
    (steps, first), (ys, residuals) = inputs, outputs
    length = steps[0].shape[0]
    block.gather(first[0])

    def step(time: jax.Array, state: tuple) -> tuple:
        now = block.fetch(steps, time)
        products = block.products(time)
        x, side, kept = now()
        pre = [*map(jnp.add, x, products)]
        new = _advance(gates, kept, pre, side, state)
        block.send(new[0])
        block.write(ys.at[time], new[0])
        for array, value in zip(residuals, (pre, *state), strict=False):
            block.write(array.at[time], value)
        block.receive(time)
        return new

    last = lax.fori_loop(0, length, step, block.fetch(first)())
    block.products(jnp.int32(length))
    for index, value in enumerate(last[1:]):
        block.write(ys.at[length + index], value)


def _backward(gates: Gates, block: _Block, inputs: tuple, outputs: tuple) -> None:
    (steps, d_ys, zeros), (d_pres, d_sides, d_first) = inputs, outputs
    length = d_pres.shape[0]
    block.gather(zeros)

    def through_the_weights(turn: jax.Array, d_state: tuple) -> tuple:
        return functools.reduce(jnp.add, block.products(turn), d_state[0]), *d_state[1:]

    def step(turn: jax.Array, d_state: tuple) -> tuple:
        time = length - 1 - turn
        now = block.fetch((steps, d_ys), time)
        d_h, *d_rest = through_the_weights(turn, d_state)
        (kept, *given), d_y = now()
        advance = functools.partial(_advance, gates, kept)
        d_pre, d_side, d_state = _pulled_back(advance, given, (d_h + d_y, *d_rest))
        block.send(d_pre)
        block.write(d_pres.at[time], d_pre)
        if d_sides is not None:
            block.write(d_sides.at[time], d_side)
        block.receive(turn)
        return d_state

    zero = plgpu.layout_cast(jnp.zeros((UNITS, ROWS), jnp.float32), _MATRIX)
    rest = (block.fetch(d_ys, index)() for index in range(length, d_ys.shape[0]))
    d_state = through_the_weights(jnp.int32(length), lax.fori_loop(0, length, step, (zero, *rest)))
    for array, value in zip(d_first, d_state, strict=True):
        block.write(array, value)


def _launch(
    kernel: Callable, gates: Gates, weights: jax.Array, inputs: tuple, outputs: tuple, factors: int
) -> Any:
    """Run `kernel(gates, block, inputs, outputs)`, whose products take so many `factors` a row."""
    (count, size, _), dtype = weights.shape, weights.dtype
    (given, given_tree), (wanted, wanted_tree) = map(jax.tree.flatten, (inputs, outputs))
    in_shared = min(count, _SHARED_WEIGHTS // (UNITS * size))
    scratch = (
        [plgpu.SMEM((UNITS, size), dtype, transforms=_IN_SHARED)] * in_shared,
        plgpu.SMEM((ROWS, factors), dtype, transforms=_IN_SHARED),
        plgpu.Barrier(),
        plgpu.ClusterBarrier(collective_axes=("units",)),
        exchange.COUNTER,
    )

    def body(weights: Any, *refs: Any) -> None:
        ins, outs = refs[: len(given)], refs[len(given) : -len(scratch)]
        block = _Block(weights, refs[-len(scratch) :])
        kernel(
            gates, block, jax.tree.unflatten(given_tree, ins), jax.tree.unflatten(wanted_tree, outs)
        )
        block.meet()  # or it could end while another block is still copying from it

    with jax.enable_x64(False):  # or Python's numbers would be 64 bits wide in the kernel
        results = plgpu.kernel(
            body,
            out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in wanted],
            scratch_types=scratch,
            grid=(wanted[0].shape[1] // ROWS,),
            grid_names=("rows",),
            cluster=(size // UNITS,),
            cluster_names=("units",),
            kernel_name=f"recurrence{kernel.__name__}",
            compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        )(weights, *given)
    return jax.tree.unflatten(wanted_tree, results)


def _run(gates: Gates, weight: jax.Array, steps: tuple, state: tuple, keeps: bool) -> tuple:
    """The outputs, and if it `keeps` them each step's sum and the state before it."""
    (length, rows, _), size = steps[0].shape, len(weight)
    each = jax.ShapeDtypeStruct((length, rows, size), weight.dtype)
    ys = each.update(shape=(length + len(state) - 1, rows, size))
    residuals = (steps[0], *(each.update(dtype=x.dtype) for x in state)) if keeps else ()
    weights = weight.T.reshape(-1, size, size)
    return _launch(_forward, gates, weights, (steps, state), (ys, residuals), size)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def recur(gates: Gates, weight: jax.Array, steps: tuple, state: tuple) -> jax.Array:
    """Each step's `h`, and after those the rest of the last state. `steps` is `(x, side, kept)`."""
    return _run(gates, weight, steps, state, False)[0]


def _with_residuals(gates: Gates, weight: jax.Array, steps: tuple, state: tuple) -> tuple:
    ys, (pres, *before) = _run(gates, weight, steps, state, True)
    return ys, (weight, (steps[2], pres, steps[1], tuple(before)))


def _gradient(gates: Gates, residuals: tuple, d_ys: jax.Array) -> tuple:
    weight, (_, pres, sides, before) = residuals
    size, inputs = len(weight), (residuals[1], d_ys, jnp.zeros_like(pres[0]))
    # In the factor, each block's gates lie together.
    by_block = weight.reshape(size, -1, size // UNITS, UNITS).swapaxes(1, 2)
    weights = by_block.reshape(size, -1, size).swapaxes(0, 1)
    outputs = pres, sides, tuple(x[0] for x in before)
    d_pres, d_sides, d_state = _launch(_backward, gates, weights, inputs, outputs, weight.shape[1])
    return jnp.einsum("tni,tno->io", before[0], d_pres), (d_pres, d_sides, None), d_state


recur.defvjp(_with_residuals, _gradient)
