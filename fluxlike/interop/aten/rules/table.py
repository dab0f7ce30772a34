"""The table of rules, and how a rule is applied."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

F = TypeVar("F", bound=Callable[..., Any])
Uniform = Callable[[tuple], jax.Array]  # draws float32 values in [0, 1), given a shape

# An "image" rule gets its first argument, and gives its results, with the channels last. A
# "pointwise" rule works in either layout.
Layout = Literal["plain", "image", "pointwise"]


class Rule(NamedTuple):
    """The function that computes an operator, and the layouts that it takes."""

    function: Callable[..., Any]
    layout: Layout
    draws: bool  # whether the function takes a `Uniform` before the operator's arguments
    rank: int | None  # the number of spatial axes, if the operator's name gives it


RULES: dict[str, Rule] = {}


def rule(names: str, layout: Layout = "plain", *, draws: bool = False) -> Callable[[F], F]:
    """Enter a function for some operators, each written `name` or `name.overload`."""

    def enter(function: F) -> F:
        for name in names.split():
            rank = re.search(r"([123])d(?![a-z])", name)
            RULES[name] = Rule(function, layout, draws, int(rank[1]) if rank else None)
        return function

    return enter


@dataclasses.dataclass
class ChannelsLast:
    """A tensor that is held in our kernels' layout, until an operator needs PyTorch's."""

    array: jax.Array

    @functools.cached_property
    def tensor(self) -> jax.Array:
        return jnp.moveaxis(self.array, -1, 1)

    @property
    def ndim(self) -> int:
        return self.array.ndim


def as_tensor(value: Any) -> Any:
    """A value, or a list of values, in PyTorch's layout."""
    if isinstance(value, list | tuple):
        return [as_tensor(item) for item in value]
    return value.tensor if isinstance(value, ChannelsLast) else value


def _channels_last(value: Any, ndim: int) -> Any:
    if isinstance(value, ChannelsLast) and value.ndim == ndim:
        return value.array
    if not getattr(value, "ndim", 0):
        return value
    return jnp.moveaxis(jnp.expand_dims(as_tensor(value), range(ndim - value.ndim)), 1, -1)


def apply(name: str, arguments: list, uniform: Uniform) -> Any:
    """An operator's result, or a list of them."""
    function, layout, draws, rank = RULES[name]
    if draws:
        return function(uniform, *as_tensor(arguments))
    if layout == "image":
        x, ndim = arguments[0], arguments[0].ndim
        if ndim - 1 == rank:  # one image, with no batch axis
            batch = as_tensor(apply(name, [as_tensor(x)[None], *arguments[1:]], uniform))
            return jax.tree.map(lambda y: y[0], batch)
        result = function(_channels_last(x, ndim), *as_tensor(arguments[1:]))
    elif layout == "pointwise" and any(isinstance(x, ChannelsLast) for x in arguments):
        ndim = max(getattr(x, "ndim", 0) for x in arguments)
        result = function(*(_channels_last(x, ndim) for x in arguments))
    else:
        return function(*as_tensor(arguments))
    return jax.tree.map(lambda y: ChannelsLast(y) if y.ndim == ndim > 2 else y, result)
