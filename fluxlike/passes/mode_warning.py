"""The warning for a layer that runs in test mode where training was probably meant."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import get_opaque_trace_state

from fluxlike.core.errors import WARNINGS_RAISE, warn
from fluxlike.core.layer import Layer
from fluxlike.core.pass_state import Topic, open_passes
from fluxlike.core.paths import flatten
from fluxlike.core.walk import layers_in

TRAINING_STEP = (
    "(value, model), (grads,) = withgradient(lambda m: in_training(loss)(m, key=key), model)"
)
_ONE_MODEL = (
    "pass both as one model (a, b), to trainstep with setup(optimizer, (a, b), only='0') or to "
    "in_training(f)((a, b))"
)


class _Gradient(NamedTuple):
    """A call of `gradient` that is under way."""

    models: Any
    trace: Any  # None if another transform is around it
    written: list[Any]  # the new buffers that training passes inside it gave back


_DIFFERENTIATED: contextvars.ContextVar[tuple[_Gradient, ...]]
_DIFFERENTIATED = contextvars.ContextVar("differentiated", default=())
_WARNED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def differentiating(models: Any, *, outermost: bool) -> Iterator[list[Any]]:
    """Note that `gradient` is differentiating the layers in `models`, and collect `written`."""
    gradient = _Gradient(models, get_opaque_trace_state() if outermost else None, [])
    token = _DIFFERENTIATED.set((*_DIFFERENTIATED.get(), gradient))
    try:
        yield gradient.written
    finally:
        _DIFFERENTIATED.reset(token)


def note_written(before: Any, after: Any) -> None:
    """Tell a `gradient` that is under way which buffers a training pass has changed."""
    if gradients := _DIFFERENTIATED.get():
        old = flatten(before)[0]
        known = set(map(id, old))
        gradients[-1].written.extend(x for x in flatten(after)[0] if id(x) not in known)


def only_under_gradient() -> bool:
    """Whether the one transform around the caller is `gradient`, under which values are known."""
    gradients = _DIFFERENTIATED.get()
    return bool(gradients) and gradients[-1].trace == get_opaque_trace_state()


def may_warn() -> bool:
    return bool(_DIFFERENTIATED.get() or open_passes())


def training_or_warn(layer: Layer) -> bool:
    """`layer.training`, with one warning if the user probably expects it to be true."""
    blueprint = layer._blueprint
    if blueprint.scope or blueprint.testmode or blueprint.frozen or id(blueprint) in _WARNED:
        return layer.training
    if WARNINGS_RAISE.get():  # the answer depends on the caller, so each run of this trace asks
        open_passes()[-1].log.append((Topic("test mode", detail=blueprint), None))
        return False
    models = [gradient.models for gradient in _DIFFERENTIATED.get()]
    around = [other._blueprint for other in layers_in(models).values()]
    if any(other is blueprint for other in around):
        why = "while its model is differentiated"
        fix = (
            "take the step with `value, model, opt = trainstep(loss, model, batch, opt)`. For the "
            f"gradient alone write `{TRAINING_STEP}`, and keep that model"
        )
    elif any(pass_.training for pass_ in open_passes()):
        why, fix = "inside another model's training pass", _ONE_MODEL
        around = [blueprint]
    else:
        return False
    _WARNED.update({id(other): other for other in around})
    warn(
        f"{type(layer).__name__} runs in test mode {why}; only its own training pass switches "
        f"the mode. For training mode, {fix}. If test mode is meant, say so with testmode(model)"
    )
    return False
