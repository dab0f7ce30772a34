"""Attention that draws its own dropout, in Mosaic GPU, for the H100 and its generation.

This is FlashAttention's method: each program holds one tile of a head's queries, streams the keys
and values past it, and keeps a running softmax, so the scores are never stored. The gradient
recomputes them twice, holding the queries and then the keys, which needs no atomic sums.

`qkv` is `(N, L, 3 * heads, D)`: the heads of the queries, then of the keys, then of the values.
`L` is a multiple of `TILE`, and `D` is 64 or 128.

The products take 16 bits, so inside the kernels a matrix is a list of pieces that add up to it. A
bfloat16 piece has float32's range and 8 of its digits: two exceed TF32, and three are all of it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from fluxlike.kernels.dropping import is_kept

TILE = 64
_HIDDEN = -1e30  # a masked key's product; minus infinity would give NaN in the running softmax
_load: Any = plgpu.load  # the oldest JAX, where this never runs, gives it other arguments
_MATRIX = plgpu.Layout.WGMMA
_IN_SHARED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))

Pieces = list[Any]  # arrays, or places that hold them
Vectors = dict[str, Any]  # by name, a value for each query or each key: `(N, heads, length)`


class Settings(NamedTuple):
    """What the kernel is built for, besides its shapes."""

    queries: int  # how many of the `L` positions have one, as a multiple of `TILE`
    scale: float  # of `q @ k.T`
    rate: float  # of dropout
    ahead: int | None  # a query sees the keys up to its own index plus this, or all
    pieces: int  # of each matrix

    def exp(self, dots: jax.Array) -> jax.Array:
        """Of scaled products. The hardware's exponential is of base 2."""
        return jnp.exp2(dots * (self.scale * math.log2(math.e)))


class Sides(NamedTuple):
    """What the kernels read besides `qkv`. With dropout, both sides have `words`."""

    lengths: jax.Array  # (N,): where each row's last key ends
    of_queries: Vectors
    of_keys: Vectors


def sides(mask: jax.Array | None, words: Sequence[jax.Array], shape: tuple[int, ...]) -> Sides:
    """From a mask `(N, L)` on the keys, and dropout's words, for `shape = (N, heads, L)`."""
    of_queries, of_keys = ({"words": x} for x in words) if words else ({}, {})
    if mask is None:
        return Sides(jnp.full(shape[:1], shape[2], jnp.int32), of_queries, of_keys)
    lengths = (mask * jnp.arange(1, shape[2] + 1, dtype=jnp.int32)[None]).max(1)
    hiding = jnp.where(mask, jnp.float32(0), jnp.float32(_HIDDEN))
    of_keys["hiding"] = jnp.broadcast_to(hiding[:, None], shape)
    return Sides(lengths, of_queries, of_keys)


def _zeros(*shape: int) -> jax.Array:
    layout = _MATRIX if len(shape) == 2 else _MATRIX.reduce(1)
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def _spread(vector: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(vector, like.shape, [axis])


def _split(x: jax.Array, count: int, dtype: Any) -> Pieces:
    """Pieces of a float32 tile, the largest first."""
    pieces = [x.astype(dtype)]
    for _ in range(count - 1):
        x -= pieces[-1].astype(jnp.float32)
        pieces.append(x.astype(dtype))
    return pieces


def _split_any(x: jax.Array, count: int, rounded: Callable[..., Any]) -> Pieces:
    """bfloat16 pieces of values that need not be finite.

    An infinity is left to the last piece. That meets only the other factor's first, so the product
    has the right sign. `rounded` gives the nearest value of the narrow type, in float32.
    """
    pieces, dtype = [], jnp.bfloat16
    for _ in range(count - 1):
        piece = jnp.where(jnp.abs(x) <= float(jnp.finfo(dtype).max), rounded(x), 0.0)
        pieces.append(piece.astype(dtype))
        x -= piece
    return [*pieces, x.astype(dtype)]


def _terms(a: Pieces, b: Pieces) -> list[tuple]:
    """The pairs of pieces whose product is not lost in rounding, the smallest first."""
    return [(a[i], b[order - i]) for order in reversed(range(len(a))) for i in range(order + 1)]


def _dots(*pairs: tuple) -> list[jax.Array]:
    """`a @ b.T` for each pair of tiles in shared memory."""

    def run(*sums: Any) -> list[jax.Array]:
        for total, pair in zip(sums, pairs, strict=True):
            for a, b in _terms(*pair):
                plgpu.wgmma(total, a, b.transpose((1, 0)))
        return [total[...] for total in sums]

    return pl.run_scoped(run, *(plgpu.ACC((TILE, TILE), jnp.float32) for _ in pairs))


def _add_product(total: jax.Array, a: jax.Array, b: Pieces) -> jax.Array:
    terms = _terms(_split(a, len(b), b[0].dtype), b)

    def run(sums: Any) -> None:
        for term in terms:
            plgpu.wgmma(sums, *term)

    if len(b) < 3:
        return pl.run_state(run)(plgpu.ACC.init(total))
    # The products' own sums round toward zero, which over many tiles would show in float32.
    return total + pl.run_state(run)(plgpu.ACC.init(_zeros(*total.shape)))


class _GridCell:
    """One place in the grid. It holds a tile of queries, or with `holds_keys` one of keys."""

    def __init__(self, settings: Settings, sides: Sides, scratch: tuple, holds_keys: bool) -> None:
        self.settings, self.holds_keys = settings, holds_keys
        self.row, self.head = lax.axis_index("row"), lax.axis_index("head")
        self.start, self.length = lax.axis_index("tile") * TILE, sides.lengths[self.row]
        self.rows = pl.ds(self.start, TILE)
        self.own = sides.of_keys if holds_keys else sides.of_queries
        self.other = sides.of_queries if holds_keys else sides.of_keys
        self.shared, self.shared_vector, self.arrived = scratch
        self.shape = self.shared[0][0].shape

    def matrix(self, pieces: Pieces, third: int = 0) -> Pieces:
        """This program's head, in an array of one kind or in a third of `qkv`."""
        return [x.at[self.row, :, self.head + third * (x.shape[2] // 3)] for x in pieces]

    def hold(self, *matrices: Pieces) -> Vectors:
        """Bring this program's tile of each to shared memory, and give its side's vectors."""
        copies = list(zip(chain(*matrices), chain(*self.shared), strict=False))
        for i, (piece, shared) in enumerate(copies):
            plgpu.copy_gmem_to_smem(piece.at[self.rows], shared, self.arrived.at[i])
        load = functools.partial(_load, layout=_MATRIX.reduce(1), optimized=False)
        own = {name: load(x.at[self.row, self.head, self.rows]) for name, x in self.own.items()}
        for i in range(len(copies)):
            plgpu.barrier_wait(self.arrived.at[i])
        return own

    def _steps(self) -> tuple[Any, Any]:
        """The first streamed tile that masks and causality leave, and how many there are."""
        queries, ahead, size = self.settings.queries, self.settings.ahead, jnp.int32(TILE)
        if self.holds_keys:
            first = 0 if ahead is None else lax.div(jnp.clip(self.start - ahead, 0, queries), size)
            return first, jnp.where(self.start < self.length, queries // TILE - first, jnp.int32(0))
        end = self.length if ahead is None else jnp.clip(self.start + TILE + ahead, 0, self.length)
        return 0, lax.div(end + size - 1, size)

    def stream(self, step: Callable, matrices: Sequence, carry: tuple) -> tuple:
        """`step(start, tiles, vectors, carry)` for each tile of the other side, loaded ahead."""
        (first, count), each = self._steps(), self.settings.pieces

        def body(index: tuple, *parts: Any) -> tuple:
            loaded = (_load(x, layout=_MATRIX.reduce(0)) for x in parts[2 * each : -1])
            vectors = dict(zip(self.other, loaded, strict=True))
            tiles = parts[:each], parts[each : 2 * each]
            carry = step((first + index[0]) * TILE, tiles, vectors, parts[-1])
            if vectors:
                plgpu.commit_smem()  # their reading must end before the next copy lands there
            return carry

        tile = plgpu.BlockSpec(self.shape, lambda i: (first + i, 0), transforms=_IN_SHARED)
        vector = plgpu.BlockSpec((TILE,), lambda i: (first + i,))
        specs = [*[tile] * (2 * each), *[vector] * len(self.other)]
        pipeline = plgpu.emit_pipeline(
            body, grid=(count,), in_specs=specs, max_concurrent_steps=2, init_carry=carry
        )
        vectors = (x.at[self.row, self.head] for x in self.other.values())
        return pipeline(*chain(*matrices), *vectors)

    def masked(self, dots: jax.Array, of_keys: Vectors, start: jax.Array) -> jax.Array:
        keys, ahead = 0 if self.holds_keys else 1, self.settings.ahead
        if "hiding" in of_keys:
            dots += _spread(of_keys["hiding"], keys, dots)
        if ahead is None:
            return dots
        lead = self.start - start if self.holds_keys else start - self.start  # of the keys' tile

        def without_the_future() -> jax.Array:
            key, query = (
                plgpu.broadcasted_iota(jnp.int32, dots.shape, axis, layout=_MATRIX)
                for axis in (keys, 1 - keys)
            )
            return jnp.where(key - query <= ahead - lead, dots, _HIDDEN)

        return lax.cond(lead + TILE - 1 > ahead, without_the_future, lambda: dots)

    def dropped(self, own: Vectors, other: Vectors, *tiles: jax.Array) -> Sequence[jax.Array]:
        if "words" not in own:
            return tiles
        words = _spread(own["words"], 0, tiles[0]), _spread(other["words"], 1, tiles[0])
        kept = is_kept(*words, self.settings.rate)
        return [jnp.where(kept, x, 0.0) for x in tiles]

    def store(self, tiles: Sequence[jax.Array], places: Sequence[Pieces], *vector: Any) -> None:
        """Write this program's tiles, and any `vector` with its place, by way of shared memory."""
        dtype, values = places[0][0].dtype, []
        for tile, own in zip(tiles, places, strict=True):
            if self.settings.pieces == 1:  # the first is the result, so it must keep an infinity
                values += _split(tile, len(own), dtype)
            else:
                values += _split_any(tile, len(own), lambda x: x.astype(dtype).astype(x.dtype))
        copies = list(zip(values, chain(*self.shared), chain(*places), strict=False))
        copies += [(vector[0], self.shared_vector, vector[1])] if vector else []
        for value, shared, _ in copies:
            shared[...] = value
        plgpu.commit_smem()
        for _, shared, place in copies:
            plgpu.copy_smem_to_gmem(shared, place.at[self.rows])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _forward(settings: Settings, inputs: tuple, outputs: tuple, scratch: tuple) -> None:
    qkv, sides = inputs
    program = _GridCell(settings, sides, scratch, False)
    q, k, v = (program.matrix(qkv, third) for third in range(3))
    own, queries = program.hold(q), program.shared[0]

    def step(start: jax.Array, tiles: tuple, other: Vectors, carry: tuple) -> tuple:
        (keys, values), (y, top, total) = tiles, carry
        dots = program.masked(_dots((queries, keys))[0], other, start)
        new_top = jnp.maximum(top, dots.max(1))
        weights, decay = settings.exp(dots - _spread(new_top, 0, dots)), settings.exp(top - new_top)
        total = total * decay + weights.sum(1)
        (weights,) = program.dropped(own, other, weights)
        return _add_product(y * _spread(decay, 0, y), weights, values), new_top, total

    start = _zeros(*program.shape), _zeros(TILE) + _HIDDEN, _zeros(TILE)
    y, top, total = program.stream(step, (k, v), start)
    sees_no_key = top <= _HIDDEN / 2  # false for NaN, which must reach the gradient
    gain = jnp.where(sees_no_key, 0.0, 1 / ((1 - settings.rate) * total))
    log_sum = jnp.where(sees_no_key, -_HIDDEN, top + jnp.log(total) * (1 / settings.scale))
    ys, log_sums = outputs
    y *= _spread(gain, 0, y)
    program.store([y], [program.matrix(ys)], log_sum, log_sums.at[program.row, program.head])


def _half_of_gradient(program: _GridCell, qkv: Any, dy: Any, d_qkv: Any) -> None:
    """The gradient of a tile of queries, or with `holds_keys` that of the keys and values."""
    settings, holds_keys = program.settings, program.holds_keys
    queries = program.matrix(qkv), program.matrix(dy)
    keys = program.matrix(qkv, 1), program.matrix(qkv, 2)
    own = program.hold(*(keys if holds_keys else queries))

    def step(start: jax.Array, tiles: tuple, other: Vectors, totals: tuple) -> tuple:
        of_queries, of_keys = (other, own) if holds_keys else (own, other)
        dots, slopes = _dots(*zip(program.shared, tiles, strict=True))
        log_sum, mean = (_spread(of_queries[x], int(holds_keys), dots) for x in ("log_sum", "mean"))
        weights = settings.exp(program.masked(dots, of_keys, start) - log_sum)
        used, slopes = program.dropped(own, other, weights, slopes)
        return tuple(map(_add_product, totals, (weights * (slopes - mean), used), tiles))

    places = [program.matrix(d_qkv, third) for third in ((1, 2) if holds_keys else (0,))]
    start = tuple(_zeros(*program.shape) for _ in places)
    totals = program.stream(step, queries if holds_keys else keys, start)
    gains = settings.scale / (1 - settings.rate), 1 / (1 - settings.rate)
    values = [total * gain for total, gain in zip(totals, gains, strict=False)]
    program.store(values, places)


def _backward(settings: Settings, inputs: tuple, outputs: tuple, scratch: tuple) -> None:
    qkv, sides, dy = inputs
    first, second = (
        _GridCell(settings, sides, scratch, holds_keys) for holds_keys in (False, True)
    )
    pl.when(first.start < settings.queries)(lambda: _half_of_gradient(first, qkv, dy, *outputs))
    _half_of_gradient(second, qkv, dy, *outputs)


def _launch(kernel: Callable, settings: Settings, inputs: tuple, outputs: tuple) -> Sequence:
    """Run `kernel(settings, inputs, outputs, scratch)` for each tile of the first output."""
    (given, given_tree), (wanted, wanted_tree) = map(jax.tree.flatten, (inputs, outputs))
    (rows, _, thrice, features), dtype = given[0].shape, given[0].dtype
    tiles = [plgpu.SMEM((TILE, features), dtype, transforms=_IN_SHARED)] * settings.pieces
    arrived = plgpu.Barrier(num_barriers=2 * settings.pieces)
    scratch = (tiles, tiles), plgpu.SMEM((TILE,), jnp.float32), arrived

    def body(*refs: Any) -> None:
        ins, outs = refs[: len(given)], refs[len(given) : -len(scratch)]
        kernel(
            settings,
            jax.tree.unflatten(given_tree, ins),
            jax.tree.unflatten(wanted_tree, outs),
            refs[-3:],
        )

    with jax.enable_x64(False):  # or Python's numbers would be 64 bits wide in the kernel
        results = plgpu.kernel(
            body,
            out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in wanted],
            scratch_types=scratch,
            grid=(rows, thrice // 3, wanted[0].shape[1] // TILE),
            grid_names=("row", "head", "tile"),
            kernel_name=f"flash{kernel.__name__}",
            compiler_params=plgpu.CompilerParams(approx_math=True),
        )(*given)
    return jax.tree.unflatten(wanted_tree, results)


def _pieces(x: jax.Array, count: int) -> Pieces:
    if count == 1:
        return [x]
    # XLA would drop a cast to bfloat16 and back.
    return _split_any(x, count, lambda x: lax.reduce_precision(x, 8, 7))


def _whole(pieces: Pieces) -> jax.Array:
    return functools.reduce(jnp.add, (x.astype(jnp.float32) for x in reversed(pieces)))


def _run(settings: Settings, qkv: Pieces, sides: Sides, count: int) -> Sequence:
    """So many pieces of `y`, and the softmax's `log_sum`."""
    rows, _, thrice, features = qkv[0].shape
    y = jax.ShapeDtypeStruct((rows, settings.queries, thrice // 3, features), qkv[0].dtype)
    log_sum = jax.ShapeDtypeStruct((rows, thrice // 3, settings.queries), jnp.float32)
    return _launch(_forward, settings, (qkv, sides), ([y] * count, log_sum))


def _result(settings: Settings, pieces: Pieces) -> jax.Array:
    return pieces[0] if settings.pieces == 1 else _whole(pieces)


def _with_residuals(settings: Settings, qkv: jax.Array, sides: Sides) -> tuple:
    pieces = _pieces(qkv, settings.pieces)
    y, log_sum = _run(settings, pieces, sides, max(settings.pieces, 2))
    return _result(settings, y), (pieces, sides, y, log_sum)


def _gradient(settings: Settings, residuals: tuple, dy: jax.Array) -> tuple:
    qkv, sides, y, log_sum = residuals
    # Each query's weighted mean of the slopes of its weights, before dropout's gain. Where the
    # values are alike, the slopes differ from it by less than rounding `y` to one piece would make.
    mean = (dy.astype(jnp.float32) * _whole(y)).sum(-1) * (1 - settings.rate)
    of_queries = sides.of_queries | {"log_sum": log_sum, "mean": mean.swapaxes(1, 2)}
    inputs = qkv, sides._replace(of_queries=of_queries), _pieces(dy, settings.pieces)
    return _result(settings, _launch(_backward, settings, inputs, (qkv,))[0]), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(settings: Settings, qkv: jax.Array, sides: Sides) -> jax.Array:
    """`(N, settings.queries, heads, D)`. The gradient of any queries after those is not written."""
    y = _run(settings, _pieces(qkv, settings.pieces), sides, settings.pieces)[0]
    return _result(settings, y)


attend.defvjp(_with_residuals, _gradient)
