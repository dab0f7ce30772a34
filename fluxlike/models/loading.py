"""Filling a model from its files, one tensor at a time."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.errors import CheckpointError, listed
from fluxlike.core.paths import Form, flatten
from fluxlike.core.tree import join
from fluxlike.editing.casts import cast_arrays
from fluxlike.interop.tensor_files import Tensor
from fluxlike.layers.initialisers import Initialiser
from fluxlike.models.quantize import quantize
from fluxlike.models.rounding import GROUP, rounded
from fluxlike.models.tables import Place

BLANK = Initialiser(lambda draws, shape: jnp.zeros(shape))  # traced, these zeros take no memory

Outline = tuple[list[Any], Form]  # a model, with shapes in the place of its arrays


def outline_of(make: Callable[..., Any], *arrays: Any) -> Outline:
    """The outline of the model `make(*arrays)`. That is only traced, so no array is made."""
    forms = []

    def leaves(*arrays: Any) -> list[Any]:
        found, form = flatten(make(*arrays))
        forms.append(form)
        return found

    return jax.eval_shape(leaves, *arrays), forms[0]


def misfits(wanted: Mapping[str, tuple], tensors: Mapping[str, Tensor]) -> str:
    """A line for each way in which the tensors are not those that are wanted."""
    problems = {
        "missing": [key for key in wanted if key not in tensors],
        "spare": [tensor.key for key, tensor in tensors.items() if key not in wanted],
        "of another shape": [
            f"{tensor.key} is {tensor.shape}, not {wanted[key]}"
            for key, tensor in tensors.items()
            if wanted.get(key, tensor.shape) != tensor.shape
        ],
    }
    return "".join(f"\n  {kind}: {listed(keys)}" for kind, keys in problems.items() if keys)


def filled(
    outline: Outline,
    places: Mapping[str, Place],
    tensors: Mapping[str, Tensor],
    new: Mapping[str, jax.Array],
    source: str,
    dtype: Any,
    bits: int | None = None,
) -> Any:
    """The model with the tensor of each place, and with the `new` arrays at their paths."""
    (shapes, form), arrays = outline, dict(new)
    if lines := misfits({key: place.tensor_shape for key, place in places.items()}, tensors):
        raise CheckpointError(
            f"the tensors of {source} do not fit its config:{lines}\n"
            "Check that config.json is that of these weights, and that its architectures names "
            "their head"
        )
    shapes = jax.eval_shape(lambda arrays: cast_arrays(arrays, form, dtype), shapes)
    final = outline_of(lambda x: quantize(form.build(x), bits=bits), shapes)[1] if bits else form
    types = {path: x.dtype for path, x in zip(form.paths, shapes, strict=True)}
    stays_wide = set(final.paths)
    # Reading a tensor may copy it for a moment, so the largest come while memory is emptiest.
    for key in sorted(places, key=lambda key: -math.prod(tensors[key].shape)):
        paths = places[key].paths
        parts = places[key].read(tensors[key], types[paths[0]])
        for path, part in zip(paths, parts, strict=True):
            if bits is None or path in stays_wide:
                arrays[path] = part
                continue
            names = (join(path.removesuffix(".weight"), name) for name in ("integers", "scale"))
            arrays |= zip(names, jax.block_until_ready(rounded(part, bits, GROUP)), strict=True)
    return final.build(arrays[path] for path in final.paths)
