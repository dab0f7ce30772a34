"""`predict`: a model's output in test mode, compiled once for each shape."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling import conditions
from fluxlike.compiling.functions import for_model
from fluxlike.compiling.shape_warning import ShapeCounter
from fluxlike.compiling.signature import Signature
from fluxlike.core.arrays import device_clash, is_inexact, is_traced
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, public, warn
from fluxlike.core.hidden import captured_layer
from fluxlike.core.layer import Layer, scope_of
from fluxlike.core.pass_state import under_transform
from fluxlike.core.paths import Form, flatten
from fluxlike.core.tree import is_array, split
from fluxlike.data.batches import arguments
from fluxlike.data.loader import DataLoader
from fluxlike.distributed.placement import Placement, without_mesh
from fluxlike.inference.evaluate import batch_key
from fluxlike.inputs import checks, value_checks
from fluxlike.inputs.convert import with_data_as_arrays
from fluxlike.layers import Chain
from fluxlike.metrics.measure import batch_size, data_of
from fluxlike.metrics.report import give_warnings
from fluxlike.passes.run import checked_pass
from fluxlike.runtime.seeding import raw_key


@dataclasses.dataclass(frozen=True)
class _Forward:
    """The function that `predict` compiles: a model's output, and the answers of its checks."""

    keywords: Form
    is_built_in: bool  # whether the inputs too hold none of the user's code or objects

    def __call__(
        self, model: Layer, key_data: Any, index: Any, batch: tuple, options: list
    ) -> tuple:
        result, _, answers = checked_pass(
            lambda m: m(*batch, **self.keywords.build(options)),
            model,
            batch_key(key_data, index),
            training=False,
        )
        return result, answers.all_good(), answers.warnings


def _is_plain(inputs: tuple) -> bool:
    """Whether inputs hold only arrays and built-in settings."""
    return Signature().add_setting(jax.tree.map(lambda x: None if is_array(x) else x, inputs))


def _predict(
    known: dict, model: Layer, key_data: Any, index: int, batch: tuple, keywords: dict
) -> Any:
    """One batch's output. `known` keeps the programs from batch to batch."""
    options, form = flatten(keywords, tie=False)
    forward = _Forward(form, _is_plain((batch, keywords)))
    args = model, key_data, np.int32(index), batch, options
    if under_transform() or scope_of(model):
        output, good, _ = forward(*args)
        return output if good is None else jax.tree.map(lambda y: _poisoned(y, good), output)
    try:
        if (kind := conditions.kind_of((batch, options))) not in known:
            ShapeCounter.of(model).note((batch, options))
            known[kind] = for_model(forward, *args)
        output, good, warnings = known[kind](*args)
    except ValueError as error:
        raise device_clash(error, model=model, input=batch) or error from error.__cause__
    give_warnings(jax.device_get(warnings) if warnings else {}, set())
    if good is not None and not jax.device_get(good):
        forward(*args)  # names the index that is out of range
    return output


def _poisoned(y: jax.Array, good: jax.Array) -> jax.Array:
    """An output that shows a failed check, for use under a transform, where nothing can raise."""
    if jnp.issubdtype(y.dtype, jnp.signedinteger):
        return jnp.where(good, y, jnp.iinfo(y.dtype).min)
    return value_checks.nan_unless(y, good) if is_inexact(y) else y


def as_layer(model: Callable[..., Any]) -> Layer:
    """A layer that runs `model`, which may be a function."""
    if isinstance(model, Layer):
        return model
    if captured_layer(split(model)[0]):
        raise InputTypeError(
            "this function hides a layer, whose weights and device then cannot be found. Write it "
            "as Chain(model, f), as functools.partial(f, model), or as a method of the model"
        )
    return Chain(checks.function("the model", model))


def placement_of(model: Layer) -> Placement | None:
    """Where a model runs, if that is on a mesh."""
    first = next(iter(jax.tree.leaves(model)), None)
    on_mesh = not is_traced(first) and hasattr(getattr(first, "sharding", None), "mesh")
    if under_transform() or (not on_mesh and jax.sharding.get_abstract_mesh().empty):
        return None
    return Placement.around(jax.tree.leaves(model))


@public
def predict(
    model: Callable[..., Any],
    x: Any,
    *,
    batchsize: int | None = None,
    key: jax.Array | None = None,
    **keywords: Any,
) -> Any:
    """`model(x)` in test mode, compiled once for each shape.

    Args:
        model: A layer, a method of one, or a function. A function gets its layers through
            `functools.partial`.
        x: One input, a tuple of several, or a `DataLoader` of either. A loader must give every row
            in order.
        batchsize: How many rows of the first axis to run at a time, to save memory. None runs all
            at once, or a loader's own batches.
        key: A JAX random key for layers that draw in test mode. None draws from the stream that
            `seed` sets.
        **keywords: For the model, such as `mask=`. An array with a row for each of the input's is
            split into batches with it.

    Returns:
        The model's output, with the batches joined along the first axis. It stays on the model's
            device.

    Examples:
        >>> fl.predict(fl.Dense(3, 2), np.ones((10, 3)), batchsize=4).shape
        (10, 2)
    """
    layer = as_layer(model)
    place = placement_of(layer)
    with without_mesh():
        key_data, keywords = raw_key(key), with_data_as_arrays(keywords)
        layer, known = place.inward(layer) if place else layer, dict[tuple, Any]()

        def run(index: int, batch: tuple, keywords: dict) -> Any:
            batch = place.put_batch(batch) if place and place.mesh else batch
            return _predict(known, layer, key_data, index, batch, keywords)

        inputs = x if isinstance(x, tuple) else (x,)
        if any(map(np.ma.isMaskedArray, inputs)):
            inputs = arguments(inputs, mask=keywords.get("mask"))
        if batchsize is None and not isinstance(x, DataLoader):
            output = run(0, arguments(inputs), keywords)
        elif isinstance(x, DataLoader) and (batchsize or x._shuffle or not x._partial):
            raise InputError(
                "predict gives every row in order: use a loader with no shuffle=True "
                "or partial=False, and no batchsize= beside it"
            )
        else:
            loader = x if isinstance(x, DataLoader) else DataLoader(inputs, batchsize or 1)
            output = jax.tree.map(lambda *ys: _joined(list(ys)), *_each(run, loader, keywords))
        return place.outward(output) if place else output


def _each(run: Callable[..., Any], loader: DataLoader, keywords: dict) -> Iterator[Any]:
    outputs: list[Any] = []
    arrays, form = flatten(keywords, tie=False)
    for index, batch in enumerate(map(functools.partial(arguments, copy=False), loader)):
        rows = slice(index * loader.batchsize, (index + 1) * loader.batchsize)
        if not index and any(loader._count in x.shape[1:] for x in data_of(batch)):
            for path, x in zip(form.paths, arrays, strict=True):
                if path != "mask" and x.shape[:1] == (loader._count,):
                    warn(
                        f"{path}= is split into batches, as it has {len(x)} rows like the input, "
                        "but so has another axis. If it is not by row, leave out batchsize="
                    )
        own = [x[rows] if x.shape[:1] == (loader._count,) else x for x in arrays]
        outputs.append(run(index, batch, form.build(own)))
        if any(y.shape[:1] != (batch_size(batch),) for y in jax.tree.leaves(outputs[-1])):
            raise ShapeError(
                "with batchsize=, every output must have one row for each row of the input"
            )
        if index > 1:
            jax.block_until_ready(outputs[-3])  # bounds the inputs that wait on the device
    return iter(outputs)


def _joined(parts: list[jax.Array]) -> jax.Array:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise ShapeError(
            f"the batches' outputs cannot be joined: {sorted(shapes)}. Pad to one length"
        )
    # XLA is slow to compile a concatenation of very many arrays.
    while len(parts) > 1:
        parts = [jnp.concatenate(parts[i : i + 16]) for i in range(0, len(parts), 16)]
    return parts[0]
