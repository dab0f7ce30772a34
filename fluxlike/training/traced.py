"""A user's loss, watched for the mistakes that compiling it invites."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import jax
import numpy as np

from fluxlike.core.closures import variables
from fluxlike.core.errors import claim
from fluxlike.core.layer import Layer

_BAKED_IN = (Layer, jax.Array, np.ndarray, np.number, int, float)
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
)


class TracedLoss:
    """Calls `f(model, *batch)`, and remembers the outside values that went into its compilation."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self._f = f
        self._seen: list[tuple[str, Callable[[], Any], Any]] = []

    def __call__(self, model: Any, *batch: Any) -> Any:
        self._check_arguments(len(batch))
        try:
            return self._f(model, *batch)
        except _NEEDS_VALUES as error:
            error.add_note(
                "The loss is compiled, so it cannot read array values. Return a metric to see a "
                "number, pass mask= to leave items out, and use jax.numpy rather than NumPy."
            )
            raise
        finally:
            found = variables(self._f).items() if isinstance(self._f, FunctionType) else ()
            self._seen = [(name, get, get()) for name, get in found if isinstance(get(), _BAKED_IN)]

    def _check_arguments(self, count: int) -> None:
        try:
            inspect.signature(self._f).bind(*range(count + 1))
        except TypeError as error:
            message = (
                f"the loss is called as loss(model, *batch), here with a batch of {count} "
                f"part{'s' * (count != 1)}, which it does not take ({error}). Write it as "
                "`lambda m, x, y: ...`, call step(x, y), and give validation a tuple (x, y)"
            )
            raise claim(TypeError(message)) from None
        except ValueError:  # it has no signature to check
            return

    def rebound(self) -> str | None:
        """The name of an outside variable that has changed since the loss was compiled, once."""
        for name, get, old in self._seen:
            new = get()
            if new is not old and not (type(new) is type(old) is float and new == old):
                self._seen = []
                return name
        return None
