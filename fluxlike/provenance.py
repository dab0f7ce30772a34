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
    outputs = _OUTPUTS.get((name_of(function) or "").removeprefix("jax.nn."))
    if outputs is not None and isinstance(output, jax.Array):
        outputs[id(output)] = output
    return output


def warn_if_output_of(function: str, logits: Any, loss: str) -> None:
    if id(logits) in _OUTPUTS[function]:
        warn(
            f"logit{loss} got the output of {function}, but applies {function} itself, so "
            f"training will be poor. Remove the final {function}, or use {loss} instead"
        )
