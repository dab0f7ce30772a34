"""Layers that run a cell along the time axis of `(N, T, features)`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling.loops import Loop
from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.display import header
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public
from fluxlike.core.layer import Layer, Size
from fluxlike.core.names import name_of
from fluxlike.core.walk import walk
from fluxlike.inputs import checks, masks
from fluxlike.inputs.convert import as_array
from fluxlike.kernels.recurrence import recur, stepwise
from fluxlike.layers.activation_functions import Activation, tanh
from fluxlike.layers.basic import input_of
from fluxlike.layers.cells import Cell, GRUCell, GRUv3Cell, LSTMCell, RNNCell
from fluxlike.layers.containers import Remat
from fluxlike.layers.initialisers import Init, glorot_uniform
from fluxlike.layers.norm import BatchNorm
from fluxlike.layers.routing import Caller, takes
from fluxlike.layers.weight_norms import SpectralNorm, WeightNorm
from fluxlike.onehot import OneHotArray
from fluxlike.passes.crossing import Crossing


def _sequence(x: Any, mask: Any) -> tuple[Any, Any, int]:
    """The checked input and mask, and their time axis."""
    x = x if isinstance(x, OneHotArray) else as_array(x, mask=mask)
    time = 1 if x.ndim > 2 else 0
    if x.ndim < 2 or not x.shape[time]:
        raise ShapeError(
            f"expected (N, T, features) or (T, features) with T > 0, got shape {x.shape}"
        )
    if mask is not None:
        mask = jnp.asarray(masks.boolean(mask))
        if mask.shape != x.shape[: time + 1]:
            raise ShapeError(f"expected a mask of shape {x.shape[: time + 1]}, got {mask.shape}")
    return x, mask, time


def _cleared(mask: jax.Array | None, tree: Any) -> Any:
    """Arrays with zeros wherever a mask over their leading axes is False."""
    if mask is None:
        return tree
    return jax.tree.map(lambda a: jnp.where(masks.spread(mask, a.ndim), a, jnp.zeros_like(a)), tree)


def _carried(kept: jax.Array, axis: int, new: jax.Array, old: jax.Array) -> jax.Array:
    """`new` in the rows that a mask keeps, which lie along `axis`, and `old` in the others."""
    kept = jnp.expand_dims(kept, range(axis))
    return jnp.where(masks.spread(kept, jnp.ndim(new)), new, old)


def _reorder(tree: Any, order: jax.Array) -> Any:
    return jax.tree.map(
        lambda a: jnp.take_along_axis(a, masks.spread(order, a.ndim), 0, mode="clip"), tree
    )


def _batch_axes(cell: Callable[..., Any], x: Any, state: Any) -> list[int]:
    """For each array of the state that a cell gave for `x`, the axis that is the batch."""
    rows, shapes = x.shape[0], [jnp.shape(leaf) for leaf in jax.tree.leaves(state)]
    found = [[axis for axis, size in enumerate(shape) if size == rows] for shape in shapes]
    if rows != 1 and any(len(axes) > 1 for axes in found):
        # Sizes coincide, so see which of them follow the batch's.
        def grow() -> Any:
            more = jax.tree.map(lambda a: jnp.concatenate([a, a[:1]]), x)
            with crossing.entered():  # its effects are not committed
                return cell(more, None)[1]

        crossing = Crossing()
        try:
            traced = jax.eval_shape(grow)
            grown = [leaf.shape for leaf in jax.tree.leaves(traced)]
            found = [
                [axis for axis in axes if shape[axis] != rows]
                for axes, shape in zip(found, grown, strict=True)
            ]
        except Exception:  # it needs a state, or this batch; then features are last, as a rule
            found = [
                [axis for axis in axes if axis < max(len(shape) - 1, 1)]
                for axes, shape in zip(found, shapes, strict=True)
            ]
    for axes, shape in zip(found, shapes, strict=True):
        if shape and rows != 1 and len(axes) != 1:
            raise ShapeError(
                f"a mask must pick rows of the cell's state, but the batch of {rows} is not one "
                f"clear axis of its shape {shape}. Give each array one batch axis, and let the "
                "cell start from state=None"
            )
    return [axes[0] if axes else 0 for axes in found]


class Recurrence(Layer):
    """Runs a cell along the time axis of `(N, T, features)`, handing its state from step to step.

    Args:
        cell: A layer or function, `cell(x, state=None) -> (y, state)`, for one step. It may use
            dropout and update buffers, and gets each step's `(N,)` mask if it takes `mask`.
        return_state: Whether a call returns `(outputs, last_state)`, and not the outputs alone.

    Examples:
        >>> fl.Recurrence(fl.GRUCell(3, 4))(jnp.ones((5, 7, 3))).shape
        (5, 7, 4)
    """

    def __init__(self, cell: Callable[..., Any], *, return_state: bool = False) -> None:
        self.cell = checks.function("cell", cell)
        self.return_state = checks.flag("return_state", return_state)

    @compiled
    def __call__(self, x: Any, state: Any = None, *, mask: Any = None, **keywords: Any) -> Any:
        """Run over whole sequences. The layer keeps no state from one call to the next.

        Args:
            x: `(N, T, features)`, or `(T, features)` for one sequence. It may be one-hot.
            state: The cell's state before the first step. With None, a built-in cell starts from
                zeros.
            mask: Booleans, `(N, T)`, that are True at real steps. Any other step carries the state
                over and outputs zero.
            **keywords: Handed to the cell at every step.

        Returns:
            Every step's output, `(N, T, out_features)`. With `return_state`, a pair of that and the
                last state.
        """
        call = Caller(self, None, keywords)
        x, mask, time = _sequence(x, mask)
        x, mask = jax.tree.map(lambda a: jnp.moveaxis(a, time, 0), (_cleared(mask, x), mask))
        cell: Any = self.cell
        if _is_built_in(cell):
            y, state = _run_built_in(cell, x, state, mask)
        elif state is None and mask is not None:
            # Only the cell knows its first state, so each row's first real step must come first.
            order = jnp.argsort(~mask, axis=0, stable=True)
            y, state = self._run_any(call, _reorder(x, order), None, _reorder(mask, order))
            y = _reorder(y, jnp.argsort(order, axis=0))
        else:
            y, state = self._run_any(call, x, state, mask)
        y = jax.tree.map(lambda a: jnp.moveaxis(a, 0, time), _cleared(mask, y))
        return (y, state) if self.return_state else y

    def _run_any(self, call: Caller, x: Any, state: Any, mask: Any) -> tuple[Any, Any]:
        axes: list[int] = []
        cell = partial(call, "cell", self.cell)
        told = takes(self.cell, "mask")
        if mask is not None and not told:
            _refuse_batch_statistics(self.cell)

        def advance(state: Any, now: tuple) -> tuple[Any, Any]:
            x, kept = now
            result = cell(x, state, mask=kept if told else None)
            if not isinstance(result, tuple) or len(result) != 2:
                raise InputTypeError(
                    f"the cell must return (y, state), got {type(result).__name__}"
                )
            y, new = result
            if kept is None:
                return new, y
            treedef: Any
            leaves, treedef = jax.tree.flatten(new)
            if not axes:
                axes.extend(_batch_axes(cell, x, new) if kept.ndim else [0] * len(leaves))
            old = jax.tree.map(jnp.zeros_like, new) if state is None else state
            return jax.tree.map(partial(_carried, kept), treedef.unflatten(axes), new, old), y

        loop = Loop((x, mask))
        state = loop.step(advance, state)  # outside the compiled loop, to give the state its shape
        state = loop.scan(advance, state)
        return loop.finish(), state


def _refuse_batch_statistics(cell: Any) -> None:
    for use in walk(cell):
        norm = use.value
        if isinstance(norm, BatchNorm) and (norm.training or norm.running_mean is None):
            raise InputError(
                f"the cell's {use.path} would count padded steps in its statistics, as the cell "
                "takes no mask. Write its __call__(x, state=None, *, mask=None), and pass that on"
            )


def _is_built_in(cell: Any) -> bool:
    """Whether the tuned loop can run a cell: any other activation may hold layers or draw keys."""
    plain = name_of(getattr(cell, "activation", tanh)) is not None
    return isinstance(cell, Cell) and type(cell).__call__ is Cell.__call__ and plain


def _run_built_in(cell: Cell, x: Any, state: Any, mask: Any) -> tuple[jax.Array, Any]:
    x, weight, (gates, extra) = input_of(cell.weight_input, x), cell.weight_hidden, cell._gates()
    mask = None if mask is None else masks.spread(mask, x.ndim)
    first = cell._state_in(state, x.shape[1:-1])
    if stepwise.is_quicker(weight, x):
        project = jax.tree_util.Partial(type(cell)._project, cell)
        y, last = stepwise.recur(gates, weight, extra, (project, x, mask), first)
    else:
        y, last = recur(gates, weight, extra, (*cell._project(x), mask), first)
    return y, cell._state_out(last)


class RNN(Recurrence):
    """A plain recurrent layer, from `(N, T, in_features)` to `(N, T, out_features)`.

    It is a `Recurrence` of an `RNNCell`, whose step is
    `h = activation(x @ weight_input + h @ weight_hidden + bias)`.

    Args:
        in_features: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_features: The size of the output, and of the state `h`.
        activation: The function that gives the new state from that sum.
        return_state: Whether a call returns `(outputs, last_state)`, and not the outputs alone.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, for
            `weight_input`, of shape `(in_features, out_features)`.
        init_hidden: The same for `weight_hidden`, of shape `(out_features, out_features)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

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
        bias: Any = True,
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
    """A recurrent layer whose cell has no options of its own."""

    _cell: type[Cell]

    def __init__(
        self,
        in_features: Size,
        out_features: Size,
        *,
        return_state: bool = False,
        bias: Any = True,
        init: Init = glorot_uniform,
        init_hidden: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        cell = self._cell(
            in_features, out_features, bias=bias, init=init, init_hidden=init_hidden, key=key
        )
        super().__init__(cell, return_state=return_state)


class LSTM(_Gated):
    """A long short-term memory layer, from `(N, T, in_features)` to `(N, T, out_features)`.

    It is a `Recurrence` of an `LSTMCell`, which has the formula. Its state is `(h, c)`, each
    `(N, out_features)`. For several layers use a `Chain`, and for both directions `Bidirectional`.

    Args:
        in_features: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_features: The size of the output, and of `h` and `c`.
        return_state: Whether a call returns `(outputs, last_state)`, and not the outputs alone.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, for
            `weight_input`, of shape `(in_features, 4 * out_features)`.
        init_hidden: The same for `weight_hidden`, of shape `(out_features, 4 * out_features)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> y, (h, c) = fl.LSTM(3, 4, return_state=True)(jnp.ones((5, 7, 3)))
        >>> y.shape, c.shape
        ((5, 7, 4), (5, 4))
    """

    _cell = LSTMCell


class GRU(Recurrence):
    """A gated recurrent layer, from `(N, T, in_features)` to `(N, T, out_features)`.

    It is a `Recurrence` of a `GRUCell`, which has the formula. Its state `h` is
    `(N, out_features)`. For several layers use a `Chain`, and for both directions `Bidirectional`.

    Args:
        in_features: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_features: The size of the output, and of the state `h`.
        return_state: Whether a call returns `(outputs, last_state)`, and not the outputs alone.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        hidden_bias: Whether to learn a second bias, inside the product with the reset gate, as in
            PyTorch.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, for
            `weight_input`, of shape `(in_features, 3 * out_features)`.
        init_hidden: The same for `weight_hidden`, of shape `(out_features, 3 * out_features)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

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
        bias: Any = True,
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
    """A `GRU` that applies its reset gate to the state before multiplying that by a weight.

    It is a `Recurrence` of a `GRUv3Cell`, which has the formula.

    Args:
        in_features: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_features: The size of the output, and of the state `h`.
        return_state: Whether a call returns `(outputs, last_state)`, and not the outputs alone.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, for
            `weight_input`, of shape `(in_features, 3 * out_features)`.
        init_hidden: An initialiser for `weight_hidden` and `weight_candidate`. Their shapes differ,
            so it cannot be an array.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.GRUv3(3, 4)(jnp.ones((7, 3))).shape
        (7, 4)
    """

    _cell = GRUv3Cell


class Bidirectional(Layer):
    """Runs one recurrent layer forward in time and another backward, and concatenates them.

    Args:
        forward: A recurrent layer, such as an `LSTM`, that reads from the first step to the last.
        backward: One that reads from the last step to the first. Either both have `return_state`,
            or neither has.

    Examples:
        >>> fl.Bidirectional(fl.GRU(3, 4), fl.GRU(3, 2))(jnp.ones((5, 7, 3))).shape
        (5, 7, 6)
    """

    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        self.forward = checks.function("forward", forward)
        self.backward = checks.function("backward", backward)
        if isinstance(forward, Cell) or isinstance(backward, Cell):
            raise InputTypeError("expected recurrent layers, got a cell; wrap it: Recurrence(cell)")
        if getattr(forward, "return_state", False) != getattr(backward, "return_state", False):
            raise InputError("set return_state on both layers, or on neither")

    @compiled
    def __call__(self, x: Any, state: Any = None, *, mask: Any = None, **keywords: Any) -> Any:
        """Run over whole sequences in both directions.

        Args:
            x: `(N, T, features)`, or `(T, features)` for one sequence. It may be one-hot.
            state: A pair of first states, `(forward, backward)`. None lets each layer start its
                own.
            mask: Booleans, `(N, T)`, that are True at real steps.
            **keywords: Each is handed to the layers that take it.

        Returns:
            Both outputs in the input's order of time, joined on the last axis with the forward one
                first. If the layers return their states,
                `(outputs, (forward_state, backward_state))`.
        """
        x, mask, time = _sequence(x, mask)
        call = Caller(self, mask, keywords)
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise InputTypeError("the state must be a pair: (forward state, backward state)")

        def flipped(tree: Any) -> Any:
            return jax.tree.map(lambda a: jnp.flip(a, time), tree)

        starts = [(), ()] if state is None else [(part,) for part in state]
        ahead = call("forward", self.forward, x, *starts[0])
        behind = call("backward", self.backward, flipped(x), *starts[1], mask=flipped(mask))
        if not isinstance(ahead, tuple):
            return jnp.concatenate([ahead, flipped(behind)], -1)
        return jnp.concatenate([ahead[0], flipped(behind[0])], -1), (ahead[1], behind[1])


@public
def initialstates(layer: Any, batch: int | None = None) -> Any:
    """The zero state of a built-in cell or recurrent layer, in the type of its weights.

    A layer starts from it when given no state. A `scan` needs it written out.

    Args:
        layer: A cell, a `Recurrence` of one, a `Bidirectional`, or a wrapper around those.
        batch: The number of rows. Without it each array is `(out_features,)`, which a batch shares.

    Returns:
        An array `(batch, out_features)`, an LSTM's `(h, c)`, or a `Bidirectional`'s pair of those.

    Examples:
        >>> cell = fl.LSTMCell(3, 4)
        >>> step = lambda state, x: cell(x, state)[::-1]
        >>> (h, c), ys = jax.lax.scan(step, fl.initialstates(cell, 5), jnp.ones((7, 5, 3)))
        >>> h.shape, ys.shape
        ((5, 4), (7, 5, 4))
    """
    match layer:
        case Cell():
            rows = () if batch is None else (checks.integer("batch", batch),)
            return layer._state_out(layer._state_in(None, rows))
        case Recurrence():
            return initialstates(layer.cell, batch)
        case Bidirectional():
            return initialstates(layer.forward, batch), initialstates(layer.backward, batch)
        case Remat() | SpectralNorm() | WeightNorm():
            return initialstates(layer.layer, batch)
    raise InputTypeError(
        f"initialstates knows the state of built-in cells and recurrent layers, not of "
        f"{header(layer)}. For a Chain, ask for each member's; for your own cell, call it once "
        "with state=None"
    )
