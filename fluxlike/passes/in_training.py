"""What users do with a pass: open one, and hand values out of it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import is_inexact
from fluxlike.core.errors import InputTypeError, TrainingError, listed, public, warn
from fluxlike.core.layer import Layer, scope_of
from fluxlike.core.pass_state import Pass, Topic
from fluxlike.core.walk import layers_in
from fluxlike.inputs import value_checks
from fluxlike.passes.mode_warning import note_written
from fluxlike.passes.run import checked_pass
from fluxlike.runtime.seeding import checked_key


def in_training(f: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """Make a function run its model in training mode.

    `f` gets a private copy of the model. Its layers see `training=True`, draw keys with `rng()` and
    write buffers with `update()`. Under `jax.jit`, a failed check on values makes the loss NaN.

    Args:
        f: Called as `f(model, *args, **kwargs)`. The model may be any structure of layers.

    Returns:
        A function `(model, *args, key=None, **kwargs) -> (result, model)`, which changes nothing in
            place. The result is `f`'s, and the returned model carries the new buffers. `key` is a
            JAX random key, such as `jax.random.key(0)`. It is needed if a layer draws, as `Dropout`
            does, and the same key gives the same draws.

    Examples:
        >>> x = jnp.array([[0.0], [2.0]])
        >>> y, model = fl.in_training(lambda m, x: m(x))(fl.BatchNorm(1), x)
        >>> round(float(model.running_mean[0]), 3)
        0.1
    """
    if isinstance(f, Layer) or not callable(f):
        raise InputTypeError(
            "in_training takes a function of the model, not the model: "
            "in_training(lambda m, x: m(x))(model, x, key=key)"
        )

    @public
    def training_pass(model: Any, *args: Any, key: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        key = None if key is None else checked_key(key)
        result, after, answers = checked_pass(
            lambda copy: f(copy, *args, **kwargs), model, key, training=True
        )
        note_written(model, after)
        return _with_loss_poisoned(result, answers.all_good()), after

    return training_pass


def _with_loss_poisoned(result: Any, good: jax.Array | None) -> Any:
    if type(result) is tuple and result:
        return _with_loss_poisoned(result[0], good), *result[1:]
    is_loss = isinstance(result, jax.Array) and is_inexact(result) and not result.ndim
    return value_checks.nan_unless(result, good) if is_loss else result


@public
def record(layer: Layer, /, **values: Any) -> None:
    """Hand side outputs, such as an auxiliary loss, to whoever calls `recorded` in this pass.

    Outside a pass it does nothing.

    Args:
        layer: The layer that the values belong to, usually `self`.
        **values: Arrays, or tuples, lists or dicts of them, each under a name. Gradients flow
            through them.

    Examples:
        >>> class Sparse(fl.Layer):
        ...     def __call__(self, x):
        ...         fl.record(self, penalty=jnp.abs(x).sum())
        ...         return x
        >>> loss = lambda m, x: m(x).sum() + sum(fl.recorded(m, "penalty"))
        >>> float(fl.in_training(loss)(fl.Chain(Sparse(), Sparse()), -jnp.ones(3))[0])
        3.0
    """
    if not isinstance(layer, Layer):
        raise InputTypeError(f"the layer comes first: record(self, name=value); got {layer!r:.60}")
    if scope := scope_of(layer):
        scope.pass_.check_reach("record()")
        for name, value in values.items():
            entry = Topic("record", name, scope.path, scope.row), jax.tree.map(jnp.asarray, value)
            scope.pass_.log.append(entry)


@public
def recorded(model: Any, name: str) -> list:
    """The values that layers beneath `model` have recorded under `name` so far in this pass.

    Args:
        model: The copy that the loss was given, or any part of it.
        name: The keyword that `record` was called with.

    Returns:
        A list of the values, in the order of their recording. What a `vmap`, `scan`, `Stack`,
            `Ensemble` or `Recurrence` recorded at one place is one entry, stacked along a new first
            axis; inside those, only the current index's values are there yet. So reduce each entry
            before adding them up. A name that nothing has recorded gives a warning.

    Raises:
        TrainingError: The model is not in a pass, as in a plain call.

    Examples:
        >>> class Probe(fl.Layer):
        ...     def __call__(self, x):
        ...         fl.record(self, size=x.sum())
        ...         return 2 * x
        >>> sizes = lambda m: (m(jnp.ones(1)), fl.recorded(m, "size"))[1]
        >>> fl.in_training(sizes)(fl.Stack(Probe(), Probe(), Probe()))[0]
        [Array([1., 2., 4.], dtype=float32)]
    """
    layers = layers_in(model).values()
    scopes = [scope for layer in layers if (scope := scope_of(layer))]
    if not scopes:
        raise TrainingError(
            "recorded() needs the model's pass, and a plain call has none, so nothing was kept. "
            "Run the function with Trainer, in_training or evaluate"
        )
    # A slice of a Chain keeps the whole's path, so only a layer with no children covers what is
    # beneath its path: a model that it built in the pass.
    ends = [scope_of(layer) for layer in layers if len(layers_in(layer)) == 1]
    values = []
    for pass_ in dict.fromkeys(scope.pass_ for scope in scopes):
        pass_.check_reach("recorded()")
        own = [scope for scope in scopes if scope.pass_ is pass_]
        below = [end for end in ends if end and end.pass_ is pass_]
        for topic, value in pass_.log:
            if (topic.kind, topic.name) != ("record", name):
                continue
            rows = [scope.row for scope in own if scope.path == topic.path]
            rows += [end.row for end in below if topic.path.startswith(f"{end.path}.")]
            if any(topic.detail[: len(row)] == row for row in rows):
                values.append(value)
            elif any(row[: len(topic.detail)] == topic.detail for row in rows):
                raise TrainingError(
                    "the members ran together, so their values are one stacked entry. Ask for "
                    "those of the whole Stack or Ensemble, and index that"
                )
    _warn_if_unknown(name, {scope.pass_ for scope in scopes})
    return values


def _warn_if_unknown(name: str, passes: set[Pass]) -> None:
    """A layer may record only in training, so a test pass with no records at all is no sign."""
    names = {str(topic.name) for p in passes for topic, _ in p.log if topic.kind == "record"}
    if name not in names and (names or any(pass_.training for pass_ in passes)):
        warn(
            f"nothing has been recorded as {name!r} in this pass, which so far has "
            f"{listed(sorted(names)) or 'no names'}. Check the spelling, and call the model first"
        )
