"""Running a model in test mode, compiled once for each shape."""

import collections
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike import checks
from fluxlike.convert import with_data_as_arrays
from fluxlike.core.arrays import device_clash, is_inexact, is_traced
from fluxlike.core.blueprint import flatten_layer, unflatten_layer
from fluxlike.core.errors import ShapeError, public, warn
from fluxlike.core.hidden import captured_layer
from fluxlike.core.layer import Layer, scope_of
from fluxlike.core.passes import under_transform
from fluxlike.core.paths import Form, flatten
from fluxlike.core.tree import split
from fluxlike.data.batches import Batch, arguments, is_arrays
from fluxlike.data.feed import Feed
from fluxlike.data.loader import DataLoader
from fluxlike.data.placement import Placement, without_mesh
from fluxlike.layers import Chain
from fluxlike.seeding import checked_key, raw_key
from fluxlike.training import programs
from fluxlike.training.history import Tally
from fluxlike.training.outside import Outside
from fluxlike.training.report import UNEVEN, batch_size, data_of, give_warnings, measure
from fluxlike.training.tuning import Options
from fluxlike.training_pass import checked_pass


def _key(key_data: Any, index: Any) -> jax.Array:
    return jax.random.fold_in(checked_key(key_data), index)


class Evaluator:
    """Averages a function of a model over batches. It keeps the programs that it has traced."""

    def __init__(self, f: Callable[..., Any], form: Form, carry: tuple = ()) -> None:
        self._f, self._form, self._carry = f, form, carry
        self._programs: dict[tuple, Callable[..., Any]] = {}

    def _measure(
        self, arrays: list, key_data: Any, index: Any, carry: tuple, batch: tuple
    ) -> tuple:
        model, key = self._form.build(arrays), _key(key_data, index)
        found = measure(self._f, model, carry, batch, key, training=False)
        return (found.loss, found.report, found.good), found.carry

    def __call__(
        self, arrays: list, feed: Feed, placement: Placement, key_data: Any
    ) -> tuple[float | None, dict]:
        """The mean loss, if there is one, and the metrics."""
        tally, waiting, warned = Tally(), collections.deque[tuple](), {UNEVEN}
        carry, has_loss = self._carry, False

        def settle() -> None:
            nonlocal has_loss
            args, rows, results = waiting.popleft()
            loss, report, good = jax.device_get(results)
            give_warnings(report.doubts, warned)
            if good is not None and not good:
                self._measure(*placement.readable(args))  # names the bad value
            has_loss = loss is not None
            tally.add(loss, report, None if rows is None else len(rows), taken=True)

        with contextlib.closing(feed.epoch(0, [0])) as batches:
            for index, data in enumerate(batches):
                assert isinstance(data, Batch)
                if index == 1:
                    warned.remove(UNEVEN)  # only now has the data been split
                batch = placement.put_batch(data.arguments) if placement.chosen else data.arguments
                args = arrays, key_data, np.int32(index), carry, batch
                if (kind := programs.signature(args)) not in self._programs:
                    self._programs[kind] = programs.compiled(self._measure, *args)
                try:
                    results, carry = self._programs[kind](*args)
                except ValueError as error:
                    clash = device_clash(error, model=arrays, batch=batch)
                    raise clash or error from error.__cause__
                waiting.append((args, data.rows, results))
                if len(waiting) > 2:
                    settle()
        if not waiting:
            raise ValueError(
                "there are no batches to evaluate on; an iterator can be used only once"
            )
        while waiting:
            settle()
        metrics = tally.results()
        return metrics.pop("loss") if has_loss else None, metrics


def carried(state: Any) -> tuple:
    """The user's `carry=` as the programs take it."""
    if state is None:
        return ()
    return (jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), with_data_as_arrays(state)),)


@public
def evaluate(
    f: Callable[..., Any],
    model: Any,
    data: Iterable[Any],
    *,
    key: jax.Array | None = None,
    carry: Any = None,
) -> Any:
    """The mean of `f(model, *batch)` in test mode, as if all the data were one batch.

    Args:
        f: Returns a number, `(number, {name: metric})` or `{name: metric}`. A built-in loss is
            weighed by the items that it counted, and another number by the batch's. A metric may
            also be `(total, count)`, or a `Collect`.
        model: A layer, or any structure of layers and arrays.
        data: A `DataLoader`, any iterable of batches, or a tuple of arrays for one batch. A batch
            that is a tuple or list is several arguments.
        key: A JAX random key for layers that draw in test mode. None draws from the stream that
            `seed` sets.
        carry: State for the first batch, such as a recurrent layer's. With it,
            `f(model, carry, *batch)` gives `(result, carry)`.

    Returns:
        What `f` gives, as Python floats over all the data: a number, a dict, or both.

    Examples:
        >>> data = fl.DataLoader((np.eye(2)[[0, 0, 0, 0, 1]], np.zeros(5, int)), batchsize=4)
        >>> fl.evaluate(lambda m, x, y: fl.accuracy(m(x), y), fl.Chain(), data)
        0.8
    """
    if isinstance(f, Layer):
        raise TypeError("the function comes first: evaluate(f, model, data)")
    arrays, form = flatten(model)
    placement = Placement.around(arrays)
    with without_mesh():
        feed = Feed([data] if is_arrays(data) else data, placement)
        evaluator = Evaluator(checks.function("f", f), form, carried(carry))
        loss, metrics = evaluator(placement.inward(arrays), feed, placement, raw_key(key))
    if loss is None:
        return metrics
    return (loss, metrics) if metrics else loss


class _ProgramCache:
    """The programs of one built model, and of its trained versions. They go when it does."""

    def __init__(self, model: Layer) -> None:
        self.programs: dict[tuple, Callable[..., Any]] = {}
        self.outside, self.compilations = Outside(model), programs.Compilations()


_CACHES: dict[int, _ProgramCache] = {}  # by the id of the model's blueprint


def _cache_of(model: Layer) -> _ProgramCache:
    blueprint = flatten_layer(model)[1]
    if id(blueprint) not in _CACHES:
        weakref.finalize(blueprint, _CACHES.pop, id(blueprint), None)
    elif not _CACHES[id(blueprint)].outside.changed():
        return _CACHES[id(blueprint)]
    _CACHES[id(blueprint)] = _ProgramCache(model)
    return _CACHES[id(blueprint)]


def run_compiled(
    f: Callable[..., Any], model: Layer, *args: Any, noted: Any = (), options: Options = ()
) -> Any:
    """`f(model, *args)`, by a program that is kept with the model. Equal `f`s share theirs.

    There is a warning if the shapes of the `noted` arrays keep changing. `options` are the
    compiler's.
    """
    (children, blueprint), cache = flatten_layer(model), _cache_of(model)

    def call(children: tuple, *args: Any) -> Any:
        return f(unflatten_layer(type(model), blueprint, children), *args)

    if (kind := (f, programs.signature((children, args)))) not in cache.programs:
        cache.programs[kind] = programs.compiled(call, children, *args, options=options)
        cache.outside = Outside(model)  # tracing may itself have counted or logged something
        if noted:
            cache.compilations.note(noted)
    return cache.programs[kind](children, *args)


@dataclasses.dataclass(frozen=True)
class _Forward:
    """A model's output in test mode, and the answers of its checks."""

    keywords: Form

    def __call__(
        self, model: Layer, key_data: Any, index: Any, batch: tuple, options: list
    ) -> tuple:
        result, _, answers = checked_pass(
            lambda m: m(*batch, **self.keywords.build(options)),
            model,
            _key(key_data, index),
            training=False,
        )
        return result, answers.all_good(), answers.doubts


def _predict(model: Layer, key_data: Any, index: int, batch: tuple, keywords: dict) -> Any:
    options, form = flatten(keywords, tie=False)
    forward, args = _Forward(form), (model, key_data, np.int32(index), batch, options)
    if under_transform() or scope_of(model):
        output, good, _ = forward(*args)
        return output if good is None else jax.tree.map(lambda y: _spoilt(y, good), output)
    try:
        output, good, doubts = run_compiled(forward, *args, noted=(*batch, *options))
    except ValueError as error:
        raise device_clash(error, model=model, input=batch) or error from error.__cause__
    give_warnings(jax.device_get(doubts) if doubts else {}, set())
    if good is not None and not jax.device_get(good):
        forward(*args)  # names the index that is out of range
    return output


def _spoilt(y: jax.Array, good: jax.Array) -> jax.Array:
    """Under the user's own transform nothing can be raised, so a failed check shows here."""
    if jnp.issubdtype(y.dtype, jnp.signedinteger):
        return jnp.where(good, y, jnp.iinfo(y.dtype).min)
    return checks.poison(y, good) if is_inexact(y) else y


def as_layer(model: Callable[..., Any]) -> Layer:
    """A layer that runs `model`, which may be a function."""
    if isinstance(model, Layer):
        return model
    if captured_layer(split(model)[0]):
        raise TypeError(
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
        layer = place.inward(layer) if place else layer

        def run(index: int, batch: tuple, keywords: dict) -> Any:
            batch = place.put_batch(batch) if place and place.mesh else batch
            return _predict(layer, key_data, index, batch, keywords)

        inputs = x if isinstance(x, tuple) else (x,)
        if batchsize is None and not isinstance(x, DataLoader):
            output = run(0, arguments(inputs), keywords)
        elif isinstance(x, DataLoader) and (batchsize or x._shuffle or not x._partial):
            raise ValueError(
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
