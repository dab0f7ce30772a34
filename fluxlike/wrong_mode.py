"""The warning for a layer that runs in test mode where training was probably meant."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator
from typing import Any

from fluxlike.core.errors import warn
from fluxlike.core.layer import Layer
from fluxlike.core.passes import open_passes
from fluxlike.core.walk import layers_in

_DIFFERENTIATED: contextvars.ContextVar[tuple[Any, ...]]
_DIFFERENTIATED = contextvars.ContextVar("differentiated", default=())
_WARNED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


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
    blueprint = layer._blueprint
    if blueprint.scope or blueprint.testmode or blueprint.frozen or id(blueprint) in _WARNED:
        return layer.training
    around = [other._blueprint for other in layers_in(_DIFFERENTIATED.get()).values()]
    if any(other is blueprint for other in around):
        why, fix = "while its model is differentiated", "wrap the loss in in_training"
    elif any(pass_.training for pass_ in open_passes()):
        why, fix = "inside another model's training pass", "pass both: in_training(f)((a, b))"
        around = [blueprint]
    else:
        return False
    _WARNED.update({id(other): other for other in around})
    warn(
        f"{type(layer).__name__} runs in test mode {why}; only its own training pass switches "
        f"the mode. For training mode, {fix}. If test mode is meant, say so with testmode(model)"
    )
    return False
