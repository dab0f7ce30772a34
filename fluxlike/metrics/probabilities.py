"""Remembering which arrays are probabilities, so that a loss on logits can warn about them."""

from typing import Any

from fluxlike.core.errors import warn
from fluxlike.core.names import name_of
from fluxlike.inputs.origins import comes_from, note_origin


def note_output(function: Any, output: Any) -> Any:
    """Remember `output` if `function` is our or JAX's softmax or sigmoid."""
    note_origin((name_of(function) or "").removeprefix("jax.nn."), output)
    return output


def warn_if_output_of(function: str, logits: Any, loss: str) -> None:
    if comes_from(function, logits):
        warn(
            f"logit{loss} got the output of {function}, but applies {function} itself, so "
            f"training will be poor. Remove the final {function}, or use {loss} instead"
        )
