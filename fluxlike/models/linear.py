"""Finding the linear layers of a model that `lora` and `quantize` may change."""

import glob
from collections.abc import Callable, Sequence
from typing import Any

from fluxlike.core.errors import InputError, InputTypeError, listed, warn
from fluxlike.core.layer import Layer
from fluxlike.core.paths import flatten, matches
from fluxlike.core.tree import join
from fluxlike.editing.rewrite import uses_of_parts
from fluxlike.layers import Dense, SpectralNorm, WeightNorm
from fluxlike.models.configured import Configured


def heads(layers: dict[str, Layer]) -> list[str]:
    """Globs for the classifiers of our families, which are meant to be trained in full."""
    return [
        glob.escape(join(path, "head"))
        for path, layer in layers.items()
        if isinstance(layer, Configured) and getattr(layer, "head", None) is not None
    ]


def under(globs: Sequence[str], paths: Sequence[str]) -> list[str]:
    """The paths that any of the globs covers."""
    return [path for path in paths if any(matches(pattern, path) for pattern in globs)]


def covered(model: Any, globs: Sequence[str], paths: Sequence[str], what: str) -> list[str]:
    """The paths that a user's globs cover. Each glob must cover one; `what` says what they are."""
    globs = flatten(model)[1].counted(globs)
    for pattern in globs:
        if not isinstance(pattern, str):
            raise InputTypeError(
                f"expected a glob such as '**.q_proj', got {pattern!r:.60}. Pass globs one by one, "
                "and options by keyword"
            )
        if not under([pattern], paths):
            raise InputError(f"{pattern!r} matches nothing that is or holds {what}{_hint(paths)}")
    return under(globs, paths)


def _hint(paths: Sequence[str]) -> str:
    """Examples of globs that would match."""
    if not any(paths):
        return ""
    last_names = (path.rpartition(".")[2] for path in paths if not path[-1].isdigit())
    examples = dict.fromkeys([paths[0], *(f"**.{name}" for name in last_names)])
    return f". Pass paths or globs such as {listed([*map(repr, examples)])}"


def tied(model: Any, paths: Sequence[str]) -> list[str]:
    """Those of the layers whose weight also serves somewhere else."""
    uses = uses_of_parts(flatten(model)[1])
    return [path for path in paths if len(uses.get(join(path, "weight"), ())) > len(uses[path])]


def obstacle(path: str, layers: dict[str, Layer]) -> str | None:
    """Why a `Dense` does not compute with its weight as it is, if it does not."""
    if isinstance(layer := layers[path], Dense) and type(layer).__call__ is not Dense.__call__:
        return "has a __call__ of its own"
    owner, _, name = path.rpartition(".")
    if name == "layer" and isinstance(layers.get(owner), WeightNorm | SpectralNorm):
        return "has its weight computed by a norm; unwrap() that first"
    return None


def without_obstacles(
    paths: Sequence[str], why: Callable[[str], str | None], *, refusal: str | None, warning: str
) -> list[str]:
    """The paths for which `why` gives no reason to leave them out.

    Any other is an error with the words `refusal`, or without those a `warning`.
    """
    reasons = {path: reason for path in paths if (reason := why(path))}
    for path, reason in reasons.items():
        if refusal:
            raise InputError(f"{path} {refusal}, as it {reason}")
        warn(f"{path} {warning.format(reason)}")
    return [path for path in paths if path not in reasons]


def exactly(model: Any, paths: Sequence[str]) -> list[Any]:
    """Arguments for `map_layers` that choose just these paths. The root is chosen by its class."""
    return [glob.escape(path) or type(model) for path in paths]
