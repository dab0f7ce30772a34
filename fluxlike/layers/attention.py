"""Multi-head attention."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.arrays import is_fixed, is_inexact
from fluxlike.core.errors import InputError, InputTypeError, ShapeError
from fluxlike.core.layer import Layer, Size
from fluxlike.core.names import named
from fluxlike.inputs import checks, masks, value_checks
from fluxlike.inputs.convert import as_array, as_float
from fluxlike.kernels import attention
from fluxlike.kernels.attention import Band, narrowed
from fluxlike.kernels.precision import matmul
from fluxlike.layers.activation_functions import identity
from fluxlike.layers.basic import Dense, plus_bias
from fluxlike.layers.initialisers import Init, glorot_uniform
from fluxlike.layers.norm import RMSNorm
from fluxlike.layers.positions import checked_documents, checked_positions, checked_slowing, rotated
from fluxlike.passes.mode_warning import training_or_warn
from fluxlike.runtime.seeding import split_key


@named
class KVCache(NamedTuple):
    """The keys and values of the first `length` positions, in arrays with room for more."""

    keys: jax.Array
    values: jax.Array
    length: jax.Array


def _warn_if_causal(mask: Any) -> None:
    """PyTorch's `(T, T)` mask fits as padding if `N` is `T`. Few rows may look so by chance."""
    if is_fixed(*mask.shape) and len(mask) >= 8:
        past = jnp.tri(len(mask), dtype=bool)
        value_checks.warn_if(
            (mask == past).all() | (mask != past).all(),
            "this mask looks causal, but one of rank 2 is read as (N, keys). Pass causal=True; or "
            "if it is padding, pass mask[:, None, None]",
        )


def _same_document(documents: Any, q: jax.Array, k: jax.Array) -> tuple[Band, ...]:
    if documents is None:
        return ()
    if q.shape[-2] != k.shape[-2]:
        raise ShapeError(
            f"documents= needs a query for each key, got {q.shape[-2]} and {k.shape[-2]}"
        )
    ids = jnp.atleast_2d(checked_documents(documents, k.shape[:-1]))
    return (Band.of(ids, ids, 1),)


def _bias(bias: Any, q: jax.Array, k: jax.Array) -> jax.Array | None:
    """A bias on the scores, with rank 4."""
    if bias is None:
        return None
    bias, full = as_array(bias, "bias"), (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if bias.dtype == bool:
        raise InputTypeError("bias must be numbers to add to the scores; pass booleans as mask=")
    if bias.ndim > 4 or any(
        n not in (1, m) for n, m in zip(bias.shape[::-1], full[::-1], strict=False)
    ):
        raise ShapeError(f"expected a bias that broadcasts to {full}, got shape {bias.shape}")
    return jnp.expand_dims(bias, range(4 - bias.ndim))


class MultiHeadAttention(Layer):
    """`softmax(q @ k.T / sqrt(dim / heads)) @ v` for each head, between four projections.

    The projections are the `Dense` layers `q_proj`, `k_proj`, `v_proj` and `out_proj`.

    Args:
        dim: The width of the queries and of the output.
        heads: The number of query heads. It must divide `dim`, unless `head_dim` is given.
        kv_heads: Fewer heads for keys and values, each shared by a group of query heads. It must
            divide `heads`. None gives each query head its own.
        head_dim: The features of one head, if they are not `dim / heads`.
        kdim: The width of the keys, if it is not `dim`.
        vdim: The width of the values, if it is not `dim`.
        bias: Whether the four projections learn biases, which start at zero.
        out_bias: Whether `out_proj` does, if that differs. None follows `bias`.
        dropout: The probability of dropping an attention weight in training.
        rotary: Whether to rotate queries and keys by their position (RoPE). In a head of `D`
            features, feature `i` is paired with feature `i + D / 2`.
        rotary_base: Sets the speeds of that rotation: pair `i` turns by
            `rotary_base ** (-2 * i / D)` radians a position.
        rotary_scale: Divides those speeds, for longer texts: one factor, or one for each pair.
        window: A query attends only to keys that are fewer than this many positions away. None sets
            no limit.
        qk_norm: The `eps` of an `RMSNorm` on each head's queries and one on its keys, which come
            before the rotation. With None there are no such norms.
        scale: Multiplies `q @ k.T`, in place of one over the root of a head's features.
        init: An initialiser, such as `kaiming_normal`, for the weight of each projection.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> mha = fl.MultiHeadAttention(16, heads=4)
        >>> mha(jnp.ones((2, 5, 16)), causal=True).shape
        (2, 5, 16)
        >>> cross = fl.MultiHeadAttention(16, heads=4, kdim=3, vdim=3)
        >>> cross(jnp.ones((2, 5, 16)), jnp.ones((2, 7, 3)), bias=jnp.ones((4, 5, 7))).shape
        (2, 5, 16)
    """

    def __init__(
        self,
        dim: Size,
        *,
        heads: int = 8,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        kdim: int | None = None,
        vdim: int | None = None,
        bias: bool = False,
        out_bias: bool | None = None,
        dropout: float = 0.0,
        rotary: bool = False,
        rotary_base: float = 10_000.0,
        rotary_scale: Any = None,
        window: int | None = None,
        qk_norm: float | None = None,
        scale: float | None = None,
        init: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        size, self.heads = checks.integers(dim=dim, heads=heads)
        self.kv_heads = heads if kv_heads is None else checks.integer("kv_heads", kv_heads)
        if (head_dim is None and size % heads) or heads % self.kv_heads:
            raise InputError(
                f"heads must divide dim, and kv_heads must divide heads; got {dim=}, {heads=}, "
                f"kv_heads={self.kv_heads}"
            )
        each = size // heads if head_dim is None else checks.integer("head_dim", head_dim)
        if checks.flag("rotary", rotary) and each % 2:
            raise InputError(f"rotary needs an even number of features a head, got {each}")
        if rotary_scale is not None and not rotary:
            raise InputError("rotary_scale needs rotary=True")
        self.rotary, self.rotary_base = rotary, checks.real("rotary_base", rotary_base, 1)
        inner, shared = each * heads, each * self.kv_heads
        keys, values = checks.integers(
            kdim=size if kdim is None else kdim, vdim=size if vdim is None else vdim
        )
        shapes = (size, inner), (keys, shared), (values, shared), (inner, size)
        bias = checks.flag("bias", bias)
        biases = bias, bias, bias, bias if out_bias is None else checks.flag("out_bias", out_bias)
        if not callable(init):
            raise InputTypeError(
                "init must be an initialiser, such as kaiming_normal, since one array would serve "
                "all four projections. To set one, use replace(layer, {'q_proj.weight': array})"
            )
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Dense(*shape, bias=has_bias, init=init, key=part)
            for shape, has_bias, part in zip(shapes, biases, split_key(key, 4), strict=True)
        )
        self.dropout = checks.real("dropout", dropout, 0, 1)
        self._head_dim = each
        self._slowing = 1 if rotary_scale is None else checked_slowing(rotary_scale, each // 2)
        self._window = None if window is None else checks.integer("window", window)
        eps = None if qk_norm is None else checks.real("qk_norm, an eps such as 1e-6,", qk_norm)
        self.q_norm = None if eps is None else RMSNorm(each, eps=eps)
        self.k_norm = None if eps is None else RMSNorm(each, eps=eps)
        self._scale = None if scale is None else checks.real("scale", scale)

    @compiled
    def __call__(
        self,
        q: Any,
        k: Any = None,
        v: Any = None,
        *,
        mask: Any = None,
        causal: bool = False,
        bias: Any = None,
        positions: Any = None,
        documents: Any = None,
    ) -> jax.Array:
        """Let each query gather from the values, by how well it matches their keys.

        A query whose keys are all masked attends to nothing. With `causal` or `rotary`, the queries
        are taken to be the last positions of the keys.

        Args:
            q: The queries, `(N, queries, dim)`, or `(queries, dim)` for one sequence.
            k: The keys, `(N, keys, kdim)`. None uses `q`, which is self-attention.
            v: The values, `(N, keys, vdim)`. None uses `k`.
            mask: Booleans that are True where a key may be attended to. They are `(N, keys)`, or
                have four axes and broadcast to `(N, heads, queries, keys)`.
            causal: Whether to hide from each query the keys that come after it.
            bias: Numbers added to the scores before the softmax, as ALiBi and T5 need. They
                broadcast to `(N, heads, queries, keys)`. Without them, a fused kernel is used
                whenever one applies.
            positions: Each key's position, `(N, keys)` or `(keys,)`, for `rotary` and `window`.
                None counts 0, 1, 2, ...
            documents: An integer id for each key, `(N, keys)`, in a row that packs several texts.
                A query attends only to keys with the id of its own position.

        Returns:
            An array with the shape of `q`.
        """
        q, k, v = self._inputs(q, k, v, mask)
        (queries, keys, values), mask = self._heads(q, k, v, mask)
        queries, keys, bands = self._placed(queries, keys, positions)
        bands += _same_document(documents, q, k)
        y = self._attend(queries, keys, values, mask, causal, bias, bands)
        return y if q.ndim == 3 else y[0]

    def scores(
        self,
        q: Any,
        k: Any = None,
        *,
        mask: Any = None,
        causal: bool = False,
        bias: Any = None,
        positions: Any = None,
        documents: Any = None,
    ) -> jax.Array:
        """The attention weights that a call would use, without dropout.

        Args:
            q: The queries, `(N, queries, dim)`, or `(queries, dim)` for one sequence.
            k: The keys, `(N, keys, kdim)`. None uses `q`, which is self-attention.
            mask: Booleans that are True where a key may be attended to. They are `(N, keys)`, or
                have four axes and broadcast to `(N, heads, queries, keys)`.
            causal: Whether to hide from each query the keys that come after it.
            bias: Numbers added to the scores before the softmax. They broadcast to the result's
                shape.
            positions: Each key's position, `(N, keys)` or `(keys,)`, for `rotary` and `window`.
                None counts 0, 1, 2, ...
            documents: An integer id for each key, `(N, keys)`, in a row that packs several texts.
                A query attends only to keys with the id of its own position.

        Returns:
            The weights after the softmax, `(N, heads, queries, keys)`. For one sequence there is no
                `N`.
        """
        q, k, _ = self._inputs(q, k, None, mask)
        (queries, keys), mask = self._heads(q, k, None, mask)
        queries, keys, bands = self._placed(queries, keys, positions)
        mask = narrowed(mask, bands + _same_document(documents, q, k))
        weights = attention.scores(queries, keys, mask, causal, _bias(bias, queries, keys))
        return weights if q.ndim == 3 else weights[0]

    def cache(self, batch: int, length: int) -> KVCache:
        """An empty cache for `decode`.

        Args:
            batch: The number of sequences.
            length: The number of positions to make room for. A cache does not grow.

        Returns:
            A named tuple of `keys` and `values`, each `(batch, length, kv_heads, head_dim)`, and
                the `length` filled so far, which is 0.
        """
        batch, length = checks.integers(batch=batch, length=length)
        empty = jnp.zeros((batch, length, self.kv_heads, self._head_dim), self._input_type())
        return KVCache(empty, jnp.zeros_like(empty), jnp.zeros((), jnp.int32))

    def decode(
        self, x: Any, cache: KVCache, *, mask: Any = None, bias: Any = None, positions: Any = None
    ) -> tuple[jax.Array, KVCache]:
        """Causal self-attention for the next positions, which also see those in a cache.

        Below, `room` is the number of positions that the cache has room for, filled or not.

        Args:
            x: The next `T` positions, `(N, T, dim)`.
            cache: What `cache` or the last `decode` returned. It is not changed.
            mask: Booleans, `(N, room)`, that are True where a position may be attended to.
            bias: Numbers added to the scores before the softmax. They broadcast to
                `(N, heads, T, room)`.
            positions: The position of each place in the cache, `(N, room)`, for `rotary` and
                `window`. None counts 0, 1, 2, ...

        Returns:
            The output, `(N, T, dim)`, and a new cache that holds these positions too.
        """
        x = self._inputs(x, None, None, None)[0]
        (batch, room), count = cache.keys.shape[:2], x.shape[-2]
        end, slots = cache.length + count, cache.length + jnp.arange(count)
        if mask is not None and (mask := masks.boolean(mask)).ndim == 2 and x.ndim == 3:
            # Or the padding's NaN would stay in the cache.
            x = masks.zero_unsafe_padding(x, jnp.take(mask, slots, 1, mode="clip"))
        (q, k, v), _ = self._heads(x, x, x, None)
        if q.shape[0] != batch:
            raise ShapeError(f"the cache is for a batch of {batch}, got {q.shape[0]}")
        full = f"the cache is full: it has room for {room} positions; make a longer one"
        if count > room:
            raise InputError(full)
        fits = value_checks.require(lambda x: x <= room, end, lambda *_: full)
        everywhere = checked_positions(positions, batch, room)
        here = slots[None] if positions is None else jnp.take(everywhere, slots, 1, mode="clip")
        k = jax.lax.dynamic_update_slice_in_dim(cache.keys, self._rotated(k, here), cache.length, 1)
        v = jax.lax.dynamic_update_slice_in_dim(cache.values, v, cache.length, 1)
        seen = (jnp.arange(room)[None] <= slots[:, None])[None, None]
        if mask is not None:
            seen &= self._mask(mask, batch, count, room)
        bands = () if self._window is None else (Band.of(here, everywhere, self._window),)
        y = self._attend(self._rotated(q, here), k, v, seen, False, bias, bands)
        return value_checks.nan_unless(y, fits), KVCache(k, v, end)

    def _input_type(self) -> Any:
        return next(x for x in jax.tree.leaves(self.q_proj) if x.ndim == 2 and is_inexact(x)).dtype

    def _mask(self, mask: Any, batch: int, queries: int, keys: int) -> jax.Array:
        full = (batch, self.heads, queries, keys)
        if mask.shape == (batch, keys):
            if batch == queries == keys:
                _warn_if_causal(mask)
            return jnp.asarray(mask)[:, None, None]
        if mask.ndim != 4 or any(n not in (1, m) for n, m in zip(mask.shape, full, strict=True)):
            raise ShapeError(
                f"expected a mask of shape {(batch, keys)}, or of rank 4 that broadcasts to "
                f"{full}; got {mask.shape}. For a (queries, keys) mask, pass mask[None, None]"
            )
        return jnp.asarray(mask)

    def _inputs(self, q: Any, k: Any, v: Any, mask: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values as arrays. Those that were one object stay one."""
        dtype = self._input_type()
        k = q if k is None else k
        v = k if v is None else v
        arrays = {
            id(x): as_float(x, dtype, None if x is q and q is not k else mask) for x in (q, k, v)
        }
        q, k, v = arrays[id(q)], arrays[id(k)], arrays[id(v)]
        if (
            q.ndim not in (2, 3)
            or k.ndim != q.ndim
            or k.shape[:-1] != v.shape[:-1]
            or k.shape[:-2] != q.shape[:-2]
        ):
            raise ShapeError(
                f"expected queries (N, T, dim), and keys and values (N, S, features); "
                f"got {q.shape}, {k.shape} and {v.shape}"
                + (". If the second input is a mask, pass it as mask=" if k.ndim < q.ndim else "")
            )
        return q, k, v

    def _heads(
        self, q: jax.Array, k: jax.Array, v: jax.Array | None, mask: Any
    ) -> tuple[list[jax.Array], Any]:
        """Queries, keys and any values as `(N, T, heads, D)`, and the mask with rank 4."""
        attends_itself = q is k or q is v
        inputs = [q, k] if v is None else [q, k, v]
        mask = None if mask is None else masks.boolean(mask)
        if q.ndim == 2:
            inputs = [x[None] for x in inputs]
            mask = mask[None] if mask is not None and mask.ndim == 1 else mask
        if mask is not None:
            (batch, queries, _), keys = inputs[0].shape, inputs[1].shape[1]
            mask = self._mask(mask, batch, queries, keys)
            # Padding may hold anything, even NaN.
            asks = jnp.broadcast_to(mask.any((1, 3)), (batch, queries))
            used = jnp.broadcast_to(mask.any((1, 2)), (batch, keys))
            q = masks.zero_unsafe_padding(inputs[0], asks & used if attends_itself else asks)
            inputs = [q, *(masks.zeroed(x, used[..., None]) for x in inputs[1:])]
        counts = self.heads, self.kv_heads, self.kv_heads
        heads = [
            x.reshape(*x.shape[:2], n, x.shape[-1] // n)
            for x, n in zip(self._project(inputs), counts, strict=False)
        ]
        if self.q_norm is not None and self.k_norm is not None:
            heads[:2] = self.q_norm(heads[0]), self.k_norm(heads[1])
        if self._scale is not None:  # the kernels divide by that root
            heads[0] *= self._scale * heads[0].shape[-1] ** 0.5
        return heads, mask

    def _rotated(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        return rotated(x, positions, self.rotary_base, self._slowing) if self.rotary else x

    def _placed(self, q: jax.Array, k: jax.Array, positions: Any) -> tuple:
        """Queries and keys rotated by their positions, and the window's band if there is one."""
        if not self.rotary and self._window is None:
            if positions is not None:
                raise InputTypeError("positions= is for a layer with rotary=True or a window")
            return q, k, ()
        (batch, queries), keys = q.shape[:2], k.shape[1]
        of_keys = checked_positions(positions, batch, keys)
        if positions is None:
            of_queries = jnp.arange(keys - queries, keys)[None]
        elif queries <= keys:
            of_queries = of_keys[:, keys - queries :]
        else:
            raise ShapeError(f"positions= covers {keys} keys, too few for {queries} queries")
        known = positions is None and is_fixed(keys, queries)
        bands: tuple[Band, ...] = ()
        if self._window is not None and not (known and max(keys, queries) <= self._window):
            bands = (Band.of(of_queries, of_keys, self._window),)
        return self._rotated(q, of_queries), self._rotated(k, of_keys), bands

    def _project(self, inputs: list[jax.Array]) -> list[jax.Array]:
        """Queries, keys and any values, each through its own projection."""
        layers: tuple[Any, ...] = self.q_proj, self.k_proj, self.v_proj
        q = inputs[0]
        plain = all(type(x) is Dense and x.activation is identity for x in layers)
        alike = plain and len({(len(x.weight), x.bias is None) for x in layers}) == 1
        one_input = len(inputs) == 3 and all(x is q for x in inputs)
        if not (self.training and alike and one_input):
            return [layer(x) for layer, x in zip(layers, inputs, strict=False)]
        # A training batch repays joining the weights, for one product each way instead of three.
        checks.features(q, self.q_proj.weight.shape[:1])
        weight = jnp.concatenate([x.weight for x in layers], -1)
        bias = None if self.q_proj.bias is None else jnp.concatenate([x.bias for x in layers])
        ends = np.cumsum([x.weight.shape[1] for x in layers[:2]])
        return jnp.split(plus_bias(matmul(q, weight), bias), ends, -1)

    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: Any,
        causal: bool,
        bias: Any,
        bands: tuple[Band, ...],
    ) -> jax.Array:
        causal, bias = checks.flag("causal", causal), _bias(bias, q, k)
        drops = self.dropout and training_or_warn(self)
        rate, key = (self.dropout, self.rng()) if drops else (0, None)
        y = attention.attend(q, k, v, mask, causal, bias=bias, bands=bands, rate=rate, key=key)
        return self.out_proj(y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]))
