"""Remembering which arrays are probabilities, so that a loss on logits can warn about them."""

import weakref
from typing import Any

import jax

from fluxlike.core.errors import warn
from fluxlike.core.names import name_of

_OUTPUTS: dict[str, weakref.WeakValueDictionary[int, Any]] = {
    "softmax": weakref.WeakValueDictionary(),
    "sigmoid": weakref.WeakValueDictionary(),
}


def note_output(function: Any, output: Any) -> Any:
    """Remember `output` if `function` is our or JAX's softmax or sigmoid."""
    note_origin((name_of(function) or "").removeprefix("jax.nn."), output)
    return output


def note_origin(name: str | None, output: Any) -> None:
    if name in _OUTPUTS and isinstance(output, jax.Array):
        _OUTPUTS[name][id(output)] = output


def origin_of(array: Any) -> str | None:
    """The name of the function that gave an array, if it is remembered."""
    for name, outputs in _OUTPUTS.items():
        if id(array) in outputs:
            return name
    return None


def warn_if_output_of(function: str, logits: Any, loss: str) -> None:
    if id(logits) in _OUTPUTS[function]:
        warn(
            f"logit{loss} got the output of {function}, but applies {function} itself, so "
            f"training will be poor. Remove the final {function}, or use {loss} instead"
        )
