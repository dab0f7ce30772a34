"""The warning for code that is compiled again and again, because its input's shape changes."""

import weakref
from typing import Any

import jax

from fluxlike.core.blueprint import flatten_layer
from fluxlike.core.errors import warn
from fluxlike.core.layer import Layer

_NOISY = 4  # the compilation at which shapes are taken to be changing by mistake


class ShapeCounter:
    """A count of the input shapes that something was compiled for, which warns at the fourth."""

    def __init__(self) -> None:
        self._seen: dict[tuple, Any] = {}

    @classmethod
    def of(cls, model: Layer) -> "ShapeCounter":
        """The counter that one built model shares with its trained versions."""
        blueprint = flatten_layer(model)[1]
        if id(blueprint) not in _SHAPES:
            _SHAPES[id(blueprint)] = cls()
            weakref.finalize(blueprint, _SHAPES.pop, id(blueprint), None)
        return _SHAPES[id(blueprint)]

    def note(self, inputs: Any) -> None:
        types = tuple(map(jax.typeof, jax.tree.leaves(inputs)))
        if len(self._seen) == _NOISY or types in self._seen:
            return
        self._seen[types] = f"{', '.join(x.str_short() for x in types):.200}"
        if len(self._seen) == _NOISY:
            *_, before, now = self._seen.values()
            warn(
                f"this is compiled a fourth time, because the input changed from {before} to "
                f"{now}. Pad to a few shapes, as batchseq(..., lengths=) does"
            )


_SHAPES: dict[int, ShapeCounter] = {}  # by the id of a model's blueprint
