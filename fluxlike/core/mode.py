"""Running a function over a private copy of a model, in training mode or in test mode."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

from fluxlike.core.edit import remark
from fluxlike.core.errors import public, warn
from fluxlike.core.layer import Layer
from fluxlike.core.passes import Pass, Scope, inside_training
from fluxlike.core.paths import flatten
from fluxlike.core.seeding import checked_key
from fluxlike.core.walk import walk

_DIFFERENTIATED: contextvars.ContextVar[tuple[Any, ...]]
_DIFFERENTIATED = contextvars.ContextVar("differentiated", default=())
_WARNED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def run_pass(
    f: Callable[[Any], Any], model: Any, key: jax.Array | None, *, training: bool
) -> tuple[Any, Any]:
    """`f(copy)`, and the model with the buffers that the copy recorded."""
    arrays, form = flatten(model)
    slots = {use.path: use.value.index for use in form.uses}
    writable = {use.value.index for use in form.uses if use.buffer and not use.frozen}
    key = None if key is None else checked_key(key)
    run = Pass(training, key, arrays, slots, frozenset(writable if training else ()))
    copy = remark(arrays, form, lambda path, _: {"scope": Scope(run, path)})
    with run.opened():
        result = f(copy)
        return result, form.build(map(run.current, range(len(arrays))))


def in_training(f: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """Turn `f(model, *args)` into a pure `(model, *args, key=None) -> (result, model)`.

    `f` gets a private copy of the model, which may be any structure of layers. Its layers see
    `training=True`, draw keys with `rng()` and record buffers with `update()`. The returned
    model carries the new buffers.

    Examples:
        >>> x = jnp.array([[0.0], [2.0]])
        >>> y, model = fl.in_training(lambda m, x: m(x))(fl.BatchNorm(1), x)
        >>> round(float(model.running_mean[0]), 3)
        0.1
    """
    if isinstance(f, Layer) or not callable(f):
        raise TypeError(
            "in_training takes a function of the model, not the model: "
            "in_training(lambda m, x: m(x))(model, x, key=key)"
        )

    @public
    def training_pass(model: Any, *args: Any, key: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        return run_pass(lambda copy: f(copy, *args, **kwargs), model, key, training=True)

    return training_pass


@contextlib.contextmanager
def differentiating(models: Any) -> Iterator[None]:
    """Note that `gradient` is differentiating the layers in `models`."""
    token = _DIFFERENTIATED.set((*_DIFFERENTIATED.get(), models))
    try:
        yield
    finally:
        _DIFFERENTIATED.reset(token)


def training_or_warn(layer: Layer) -> bool:
    """`layer.training`, with one warning if the user probably expects it to be true."""
    plan = layer._blueprint
    if layer.training:
        return True
    if plan.scope or plan.testmode or plan.frozen or id(plan) in _WARNED:
        return False
    around = [use.value for use in walk(_DIFFERENTIATED.get()) if isinstance(use.value, Layer)]
    if any(other is layer for other in around):
        why, fix = "while its model is differentiated", "wrap the loss in in_training"
    elif inside_training():
        why, fix = "inside another model's training pass", "pass both: in_training(f)((a, b))"
        around = [layer]
    else:
        return False
    _WARNED.update({id(other._blueprint): other._blueprint for other in around})
    warn(
        f"{type(layer).__name__} runs in test mode {why}; only its own training pass switches "
        f"the mode. For training mode, {fix}. If test mode is meant, say so with testmode(model)"
    )
    return False
