"""Saying where in a model something happened: an error, or an output that is being watched."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from fluxlike.core.arrays import device_clash
from fluxlike.core.display import header
from fluxlike.core.errors import FluxlikeError, trim
from fluxlike.core.tree import is_layer, join
from fluxlike.core.walk import layers_in


class Place(NamedTuple):
    """Where in a model an error was raised. Its path grows as the error leaves each layer."""

    within: Any  # the outermost layer so far
    path: str  # from there to the culprit
    culprit: str
    message: str

    def __reduce__(self) -> tuple:
        return Place, (None, *self[1:])  # an error that crosses processes leaves the model behind


def place_of(error: BaseException) -> Place | None:
    return getattr(error, "_fluxlike_place", None)


def set_place(error: BaseException, within: Any, path: str, culprit: str) -> None:
    """Write the place into one of our own messages, or into a note on anyone else's."""
    old = place_of(error)
    label = f"{path}: {culprit}" if path else culprit
    if isinstance(error, FluxlikeError):
        message = old.message if old else str(error.args[0])
        error.args = (f"{label}: {message}",)
    else:
        message = f"Raised in {label}"
        notes = getattr(error, "__notes__", [])
        error.__notes__ = [*(note for note in notes if not old or note != old.message), message]
    error.__dict__["_fluxlike_place"] = Place(within, path, culprit, message)
    trim(error)


def _locate(error: Exception, layer: Any) -> None:
    """Extend the path in an error that is passing out through `layer`."""
    place = place_of(error)
    if layer._blueprint is None:
        return
    if place is None or place.within is None:
        set_place(error, layer, "", header(layer))
        return
    inner = layers_in(layer).items()
    # A JAX transform rebuilds the layers that pass through it, but around the same skeletons.
    paths = [path for path, x in inner if x is place.within] or [
        path for path, x in inner if x._blueprint.skeleton is place.within._blueprint.skeleton
    ]
    if paths:
        set_place(error, layer, join(paths[0], place.path), place.culprit)
    trim(error)


def observe(layer: Any, member: str, f: Any, output: Any) -> None:
    """Show a watcher the output of a layer, or of the function `f` that it holds at `member`."""
    scope = layer._blueprint and layer._blueprint.scope
    if scope and scope.pass_.watcher:
        scope.pass_.watcher(scope, member, f, output)


def located(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a layer's `__call__`, so that errors name its path and a watcher sees its output."""

    @functools.wraps(call)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        # optax calls a tree of labels or mask values on the parameters if it can, as here.
        is_tree = args and type(args[0]) is type(self) and (leaves := jax.tree.leaves(self))
        if is_tree and all(type(leaf) in (str, bool, int) for leaf in leaves):
            return self
        try:
            output = call(self, *args, **kwargs)
        except Exception as error:
            if clash := device_clash(error, layer=self, input=(args, kwargs)):
                _locate(clash, self)
                raise clash from None
            _locate(error, self)
            raise
        if type(self).__call__ is wrapper:  # and not a base class's, reached through super()
            observe(self, "", self, output)
        return output

    return wrapper


def call_member(owner: Any, path: str, f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call what a container holds at `path`, and give a plain function a place like a layer's."""
    try:
        output = f(*args, **kwargs)
    except Exception as error:
        place = place_of(error)
        if place is not None and place.within is f:
            set_place(error, owner, join(path, place.path), place.culprit)
        elif place is None or place.within is None:
            set_place(error, owner, path, header(f))
        raise
    if not is_layer(f):
        observe(owner, path, f, output)
    return output
