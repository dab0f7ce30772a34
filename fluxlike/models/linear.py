"""Finding the linear layers of a model that `lora` and `quantize` may change."""

import glob
from collections.abc import Callable, Sequence
from typing import Any

from fluxlike.core.errors import InputError, listed, warn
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
    return [path for path in paths if any(matches(pattern, path) for pattern in globs)]


def check_globs(globs: Sequence[str], paths: Sequence[str], what: str) -> None:
    """Each glob must cover one of the paths, which are those of `what`."""
    for pattern in globs:
        if not isinstance(pattern, str) or not under([pattern], paths):
            names = {f"'**.{x.rpartition('.')[2]}'": None for x in paths if not x[-1:].isdigit()}
            raise InputError(
                f"{pattern!r} matches nothing that is or holds {what}. Pass globs one by one, such "
                f"as {listed(names or paths)}"
            )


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
    """The paths with no reason against them. If the user named them, any other is a `refusal`."""
    reasons = {path: reason for path in paths if (reason := why(path))}
    for path, reason in reasons.items():
        if refusal:
            raise InputError(f"{path} {refusal}, as it {reason}")
        warn(f"{path} {warning.format(reason)}")
    return [path for path in paths if path not in reasons]


def exactly(model: Any, paths: Sequence[str]) -> list[Any]:
    """What makes `map_layers` take just these layers. The model itself has no path."""
    return [glob.escape(path) or type(model) for path in paths]
