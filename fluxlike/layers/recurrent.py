"""Layers that run a cell along the time axis of `(N, T, features)`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core import checks
from fluxlike.core.arrays import as_array
from fluxlike.core.errors import ShapeError
from fluxlike.core.init import Init, glorot_uniform
from fluxlike.core.layer import Layer, Size
from fluxlike.core.names import name_of
from fluxlike.core.passes import Bridge
from fluxlike.core.walk import walk
from fluxlike.kernels.recurrence import recur
from fluxlike.layers.cells import Cell, GRUCell, GRUv3Cell, LSTMCell, RNNCell
from fluxlike.layers.containers import run
from fluxlike.layers.functions import Activation, tanh
from fluxlike.onehot import OneHotArray


def _sequence(x: Any, mask: Any) -> tuple[Any, Any, int]:
    """The checked input and mask, and their time axis."""
    x = x if isinstance(x, OneHotArray) else as_array(x)
    time = 1 if x.ndim > 2 else 0
    if x.ndim < 2 or not x.shape[time]:
        raise ShapeError(
            f"expected (N, T, features) or (T, features) with T > 0, got shape {x.shape}"
        )
    if mask is not None:
        mask = jnp.asarray(checks.boolean_mask(mask))
        if mask.shape != x.shape[: time + 1]:
            raise ShapeError(f"expected a mask of shape {x.shape[: time + 1]}, got {mask.shape}")
    return x, mask, time


def _spread(mask: jax.Array, array: jax.Array) -> jax.Array:
    return mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim))


def _choose(mask: jax.Array | None, new: Any, old: Any = None) -> Any:
    """`new` where the mask is true, and elsewhere `old` or zero."""
    if mask is None:
        return new
    old = jax.tree.map(jnp.zeros_like, new) if old is None else old
    return jax.tree.map(lambda a, b: jnp.where(_spread(mask, a), a, b), new, old)


def _reorder(tree: Any, order: jax.Array) -> Any:
    return jax.tree.map(lambda a: jnp.take_along_axis(a, _spread(order, a), 0, mode="clip"), tree)


class Recurrence(Layer):
    """Runs a cell, `cell(x, state=None) -> (y, state)`, over `(N, T, features)` or `(T, features)`.

    `layer(x, state=None, mask=None)` gives every step's `y`, and with `return_state` the last
    state too. A step that the `(N, T)` mask drops carries the state over and outputs zero. The
    cell may use dropout and update buffers.

    Examples:
        >>> fl.Recurrence(fl.GRUCell(3, 4))(jnp.ones((5, 7, 3))).shape
        (5, 7, 4)
    """

    def __init__(self, cell: Callable[..., Any], *, return_state: bool = False) -> None:
        self.cell = checks.function("cell", cell)
        self.return_state = checks.flag("return_state", return_state)

    def __call__(self, x: Any, state: Any = None, *, mask: Any = None) -> Any:
        x, mask, time = _sequence(x, mask)
        x, mask = jax.tree.map(lambda a: jnp.moveaxis(a, time, 0), (_choose(mask, x), mask))
        cell: Any = self.cell
        if _is_built_in(cell):
            y, state = _run_built_in(cell, x, state, mask)
        elif state is None and mask is not None:
            # Only the cell knows its first state, so each row's first real step must come first.
            order = jnp.argsort(~mask, axis=0, stable=True)
            y, state = self._run_any(_reorder(x, order), None, _reorder(mask, order))
            y = _reorder(y, jnp.argsort(order, axis=0))
        else:
            y, state = self._run_any(x, state, mask)
        y = jax.tree.map(lambda a: jnp.moveaxis(a, 0, time), _choose(mask, y))
        return (y, state) if self.return_state else y

    def _run_any(self, x: Any, state: Any, mask: Any) -> tuple[Any, Any]:
        def advance(state: Any, x: Any, kept: Any) -> tuple[Any, Any]:
            result = run(self, "cell", self.cell, x, state)
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError(f"the cell must return (y, state), got {type(result).__name__}")
            return result[0], _choose(kept, result[1], state)

        def step(carry: tuple, now: tuple) -> tuple:
            (y, state), buffers = bridge.call(lambda: advance(carry[0], *now[1:]), carry[1], now[0])
            return (state, buffers), y

        # The first step runs outside the loop, to give the state its shape.
        first, state = advance(state, *jax.tree.map(lambda a: a[0], (x, mask)))
        bridge = Bridge()
        rest = jax.tree.map(lambda a: a[1:], (jnp.arange(len(x)), x, mask))
        carry = (
            state,
            bridge.buffers(
                [u.value._blueprint.scope for u in walk(self) if isinstance(u.value, Layer)]
            ),
        )
        later: Any
        (state, buffers), later = jax.lax.scan(step, carry, rest)
        bridge.commit(buffers)
        return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, later), state


def _is_built_in(cell: Any) -> bool:
    """Whether the tuned loop can run a cell: any other activation may hold layers or draw keys."""
    plain = name_of(getattr(cell, "activation", tanh)) is not None
    return isinstance(cell, Cell) and type(cell).__call__ is Cell.__call__ and plain


def _run_built_in(cell: Cell, x: Any, state: Any, mask: Any) -> tuple[jax.Array, Any]:
    pre, side = cell._project(x)
    gates, extra = cell._gates()
    inputs = (pre, side, None if mask is None else _spread(mask, pre))
    y, last = recur(
        gates, cell.weight_hidden, extra, inputs, cell._state_in(state, pre.shape[1:-1])
    )
    return y, cell._state_out(last)


class RNN(Recurrence):
    """A `Recurrence` of an `RNNCell`.

    Examples:
        >>> fl.RNN(3, 4)(jnp.ones((5, 7, 3))).shape
        (5, 7, 4)
    """

    def __init__(
        self,
        in_features: Size,
        out_features: Size,
        activation: Activation = tanh,
        *,
        return_state: bool = False,
        bias: bool = True,
        init: Init = glorot_uniform,
        init_hidden: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        cell = RNNCell(
            in_features,
            out_features,
            activation,
            bias=bias,
            init=init,
            init_hidden=init_hidden,
            key=key,
        )
        super().__init__(cell, return_state=return_state)


class _Gated(Recurrence):
    _cell: type[Cell]

    def __init__(
        self,
        in_features: Size,
        out_features: Size,
        *,
        return_state: bool = False,
        bias: bool = True,
        init: Init = glorot_uniform,
        init_hidden: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        cell = self._cell(
            in_features, out_features, bias=bias, init=init, init_hidden=init_hidden, key=key
        )
        super().__init__(cell, return_state=return_state)


class LSTM(_Gated):
    """A `Recurrence` of an `LSTMCell`.

    Examples:
        >>> y, (h, c) = fl.LSTM(3, 4, return_state=True)(jnp.ones((5, 7, 3)))
        >>> y.shape, c.shape
        ((5, 7, 4), (5, 4))
    """

    _cell = LSTMCell


class GRU(Recurrence):
    """A `Recurrence` of a `GRUCell`.

    Examples:
        >>> fl.GRU(3, 4)(fl.onehotbatch([[0, 2, 1]], 3)).shape
        (1, 3, 4)
    """

    def __init__(
        self,
        in_features: Size,
        out_features: Size,
        *,
        return_state: bool = False,
        bias: bool = True,
        hidden_bias: bool = False,
        init: Init = glorot_uniform,
        init_hidden: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        cell = GRUCell(
            in_features,
            out_features,
            bias=bias,
            hidden_bias=hidden_bias,
            init=init,
            init_hidden=init_hidden,
            key=key,
        )
        super().__init__(cell, return_state=return_state)


class GRUv3(_Gated):
    """A `Recurrence` of a `GRUv3Cell`.

    Examples:
        >>> fl.GRUv3(3, 4)(jnp.ones((7, 3))).shape
        (7, 4)
    """

    _cell = GRUv3Cell


class Bidirectional(Layer):
    """Runs one recurrent layer forward in time and another backward, and concatenates them.

    `state` is a pair, one for each layer. If both return their state, so does this layer.

    Examples:
        >>> fl.Bidirectional(fl.GRU(3, 4), fl.GRU(3, 2))(jnp.ones((5, 7, 3))).shape
        (5, 7, 6)
    """

    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        self.forward = checks.function("forward", forward)
        self.backward = checks.function("backward", backward)
        if isinstance(forward, Cell) or isinstance(backward, Cell):
            raise TypeError("expected recurrent layers, got a cell; wrap it: Recurrence(cell)")
        if getattr(forward, "return_state", False) != getattr(backward, "return_state", False):
            raise ValueError("set return_state on both layers, or on neither")

    def __call__(self, x: Any, state: Any = None, *, mask: Any = None) -> Any:
        x, mask, time = _sequence(x, mask)
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise TypeError("the state must be a pair: (forward state, backward state)")

        def flipped(tree: Any) -> Any:
            return jax.tree.map(lambda a: jnp.flip(a, time), tree)

        starts = [(), ()] if state is None else [(part,) for part in state]
        ahead = run(self, "forward", self.forward, x, *starts[0], mask=mask)
        behind = run(self, "backward", self.backward, flipped(x), *starts[1], mask=flipped(mask))
        if not isinstance(ahead, tuple):
            return jnp.concatenate([ahead, flipped(behind)], -1)
        return jnp.concatenate([ahead[0], flipped(behind[0])], -1), (ahead[1], behind[1])
