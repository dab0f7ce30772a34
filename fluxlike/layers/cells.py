"""Recurrent cells: `cell(x, state=None) -> (y, state)` for one step."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

from fluxlike.compiling.plain_calls import compiled
from fluxlike.core.errors import InputTypeError, ShapeError
from fluxlike.core.layer import Layer, Size
from fluxlike.inputs import checks
from fluxlike.inputs.convert import as_float
from fluxlike.kernels.precision import broadcast, fast_matmul
from fluxlike.kernels.recurrence import Gates, State, advance
from fluxlike.layers.activation_functions import Activation, tanh
from fluxlike.layers.basic import input_of, new_bias, plus_bias
from fluxlike.layers.initialisers import Init, glorot_uniform, param
from fluxlike.runtime.seeding import split_key


class Cell(Layer):
    """A cell in the form that `kernels.recurrence` runs: a projection, a product and gates."""

    _input_gates: ClassVar[int] = 1
    _hidden_gates: ClassVar[int] = 1
    _states: ClassVar[int] = 1

    def __init__(
        self,
        in_features: Size,
        out_features: Size,
        *,
        bias: Any = True,
        init: Init = glorot_uniform,
        init_hidden: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        inputs, size = checks.integers(in_features=in_features, out_features=out_features)
        keys = split_key(key, 2)
        self.weight_input = param((inputs, self._input_gates * size), init, key=keys[0])
        self.weight_hidden = param((size, self._hidden_gates * size), init_hidden, key=keys[1])
        self.bias = new_bias(bias, self._input_gates * size, self.weight_input.dtype)

    def _project(self, x: Any) -> tuple[jax.Array, Any]:
        """What is added to `h @ weight_hidden`, and what the gates get beside the sum."""
        x = input_of(self.weight_input, x)
        return plus_bias(fast_matmul(x, self.weight_input), self.bias), None

    def _gates(self) -> tuple[Gates, Any]:
        """The function from that sum to the next state, and its own parameters."""
        raise NotImplementedError

    def _state_in(self, state: Any, batch: tuple[int, ...]) -> State:
        shape, dtype = (*batch, len(self.weight_hidden)), self.weight_hidden.dtype
        if state is None:
            return tuple(jnp.zeros(shape, dtype) for _ in range(self._states))
        if getattr(state, "dtype", None) == np.bool_:
            raise InputTypeError(
                "the second input is the state, but it holds booleans. Pass a mask as mask="
            )
        if self._states > 1 and not (
            isinstance(state, tuple | list) and len(state) == self._states
        ):
            raise InputTypeError(f"the state must be a pair (h, c), got {type(state).__name__}")
        arrays = [as_float(part, dtype) for part in (state if self._states > 1 else [state])]
        for array in arrays:
            if array.shape not in (shape, shape[-1:]):
                raise ShapeError(
                    f"expected a state of shape {shape} or {shape[-1:]}, got {array.shape}"
                )
        return tuple(broadcast(array, shape) for array in arrays)

    def _state_out(self, state: State) -> Any:
        return state if self._states > 1 else state[0]

    @compiled
    def __call__(self, x: Any, state: Any = None) -> tuple[jax.Array, Any]:
        """Take one step.

        Args:
            x: `(N, in_features)`, or `(in_features,)` for one sample. It may be one-hot.
            state: What the last step returned: an array `h`, or an LSTM's pair `(h, c)`. Each array
                is `(N, out_features)`, or `(out_features,)` to share it across the batch. None
                means zeros.

        Returns:
            The output, which is the new `h`, and the new state.
        """
        pre, side = self._project(x)
        old = self._state_in(state, pre.shape[:-1])
        gates, extra = self._gates()
        new = advance(gates, None, pre + fast_matmul(old[0], self.weight_hidden), side, old, extra)
        return new[0], self._state_out(new)


def _elman(pre: list[jax.Array], _: None, state: State, activation: Activation) -> State:
    return (activation(pre[0]),)


class RNNCell(Cell):
    """`h = activation(x @ weight_input + h @ weight_hidden + bias)`.

    Args:
        in_features: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_features: The size of the output, and of the state `h`.
        activation: The function that gives the new state from that sum.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, for
            `weight_input`, of shape `(in_features, out_features)`.
        init_hidden: The same for `weight_hidden`, of shape `(out_features, out_features)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> y, h = fl.RNNCell(3, 4)(jnp.ones((5, 3)))
        >>> y.shape
        (5, 4)
    """

    def __init__(
        self,
        in_features: Size,
        out_features: Size,
        activation: Activation = tanh,
        *,
        bias: Any = True,
        init: Init = glorot_uniform,
        init_hidden: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        super().__init__(
            in_features, out_features, bias=bias, init=init, init_hidden=init_hidden, key=key
        )
        self.activation = checks.function("activation", activation)

    def _gates(self) -> tuple[Gates, Any]:
        return _elman, jax.tree_util.Partial(self.activation)


def _lstm(pre: list[jax.Array], _: None, state: State, __: None) -> State:
    i, f, g, o = pre
    c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


class LSTMCell(Cell):
    """A long short-term memory cell, with gates in the order i, f, g, o. Its state is `(h, c)`.

    `c = sigmoid(f) * c + sigmoid(i) * tanh(g)`, and `h = sigmoid(o) * tanh(c)`.

    Args:
        in_features: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_features: The size of the output, and of `h` and `c`.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, for
            `weight_input`, of shape `(in_features, 4 * out_features)`.
        init_hidden: The same for `weight_hidden`, of shape `(out_features, 4 * out_features)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> y, (h, c) = fl.LSTMCell(3, 4)(jnp.ones((5, 3)))
        >>> c.shape
        (5, 4)
    """

    _input_gates = _hidden_gates = 4
    _states = 2

    def _gates(self) -> tuple[Gates, Any]:
        return _lstm, None


def _gru(pre: list[jax.Array], candidate: jax.Array, state: State, _: None) -> State:
    r, z, hidden = pre
    new = jnp.tanh(candidate + sigmoid(r) * hidden)
    return (new + sigmoid(z) * (state[0] - new),)


class GRUCell(Cell):
    """A gated recurrent unit, with gates in the order r, z, n.

    `n = tanh(x @ Wn + bn + r * (h @ Un))`, and `h = (1 - z) * n + z * h`.

    Args:
        in_features: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_features: The size of the output, and of the state `h`.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        hidden_bias: Whether to learn a second bias, `bias_hidden`, that is added to `h @ Un`, as in
            PyTorch.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, for
            `weight_input`, of shape `(in_features, 3 * out_features)`.
        init_hidden: The same for `weight_hidden`, of shape `(out_features, 3 * out_features)`.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.GRUCell(3, 4)(jnp.ones(3))[0].shape
        (4,)
    """

    _input_gates = _hidden_gates = 3

    def __init__(
        self,
        in_features: Size,
        out_features: Size,
        *,
        bias: Any = True,
        hidden_bias: bool = False,
        init: Init = glorot_uniform,
        init_hidden: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        super().__init__(
            in_features, out_features, bias=bias, init=init, init_hidden=init_hidden, key=key
        )
        hidden_bias = checks.flag("hidden_bias", hidden_bias)
        self.bias_hidden = new_bias(hidden_bias, len(self.weight_hidden), self.weight_hidden.dtype)

    def _project(self, x: Any) -> tuple[jax.Array, Any]:
        gates, candidate = jnp.split(super()._project(x)[0], [2 * len(self.weight_hidden)], -1)
        hidden = plus_bias(jnp.zeros_like(candidate), self.bias_hidden)
        return jnp.concatenate([gates, hidden], -1), candidate

    def _gates(self) -> tuple[Gates, Any]:
        return _gru, None


def _gru_v3(pre: list[jax.Array], candidate: jax.Array, state: State, weight: jax.Array) -> State:
    r, z = map(sigmoid, pre)
    new = jnp.tanh(candidate + fast_matmul(r * state[0], weight))
    return (new + z * (state[0] - new),)


class GRUv3Cell(Cell):
    """A `GRUCell` that resets before its product: `n = tanh(x @ Wn + bn + (r * h) @ Un)`.

    `Un` is `weight_candidate`, and `weight_hidden` holds r and z only.

    Args:
        in_features: The size of the input's last axis, or `...` for `autosize` to fill in.
        out_features: The size of the output, and of the state `h`.
        bias: Whether to learn a bias, which starts at zero, or an array of its first values.
        init: An initialiser, such as `kaiming_normal`, or an array to start from, for
            `weight_input`, of shape `(in_features, 3 * out_features)`.
        init_hidden: An initialiser for `weight_hidden` and `weight_candidate`. Their shapes differ,
            so it cannot be an array.
        key: A JAX random key for the initial weights. None draws from the stream that `seed` sets.

    Examples:
        >>> fl.GRUv3Cell(3, 4).weight_hidden.shape
        (4, 8)
    """

    _input_gates, _hidden_gates = 3, 2

    def __init__(
        self,
        in_features: Size,
        out_features: Size,
        *,
        bias: Any = True,
        init: Init = glorot_uniform,
        init_hidden: Init = glorot_uniform,
        key: jax.Array | None = None,
    ) -> None:
        keys = split_key(key, 2)
        super().__init__(
            in_features, out_features, bias=bias, init=init, init_hidden=init_hidden, key=keys[0]
        )
        self.weight_candidate = param((len(self.weight_hidden),) * 2, init_hidden, key=keys[1])

    def _project(self, x: Any) -> tuple[jax.Array, Any]:
        gates, candidate = jnp.split(super()._project(x)[0], [2 * len(self.weight_hidden)], -1)
        return gates, candidate

    def _gates(self) -> tuple[Gates, Any]:
        return _gru_v3, self.weight_candidate
