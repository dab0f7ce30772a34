"""How a container calls its members: each gets the keywords that it names."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from fluxlike.core.error_paths import call_member
from fluxlike.core.errors import InputTypeError
from fluxlike.core.layer import Layer
from fluxlike.core.names import name_of
from fluxlike.core.tree import branch
from fluxlike.core.walk import fields
from fluxlike.editing.destructure import Restructure
from fluxlike.inputs import masks, origins
from fluxlike.metrics.probabilities import note_output

Function = Callable[..., Any]
_BY_NAME = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


def _members(node: Any) -> Iterator[Function]:
    """The layers and functions directly inside a layer or a partial."""
    opened = branch(fields(node) if isinstance(node, Layer) else node)
    for item in opened.items if opened else ():
        item = item._target() if isinstance(item, Restructure) else item
        yield from [item] if callable(item) else _members(item)


def takes(f: Function, name: str) -> bool:
    """Whether `f` names a keyword, or has `**kwargs` and holds something that takes it."""
    try:
        call = f.__call__ if isinstance(f, Layer) else f
        parameters = (getattr(f, "__signature__", None) or inspect.signature(call)).parameters
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    kinds = [parameter.kind for parameter in parameters.values()]
    if name in parameters and parameters[name].kind in _BY_NAME:
        return True
    return inspect.Parameter.VAR_KEYWORD in kinds and any(takes(x, name) for x in _members(f))


def run(
    owner: Layer, path: str, f: Function, /, *inputs: Any, mask: Any = None, **keywords: Any
) -> Any:
    """Call a member with all the keywords, and with the mask if it takes one."""
    if mask is not None and takes(f, "mask"):
        keywords["mask"] = mask
    elif mask is not None and (isinstance(f, Layer) or name_of(f)):
        # A function of the user's is left out, since it may want to see the NaN.
        inputs = masks.zero_unsafe_padding(inputs, mask)
    output = call_member(owner, path, f, *inputs, **keywords)
    origins.pass_on_members(inputs, output)
    return note_output(f, output)


class Caller:
    """A helper for one call of a container, which hands each member the keywords that it takes."""

    def __init__(self, owner: Layer, mask: Any, keywords: dict[str, Any]) -> None:
        self.owner, self.mask, self._keywords = owner, mask, keywords
        for name in keywords:
            if not any(takes(member, name) for member in _members(owner)):
                raise InputTypeError(
                    f"none of its layers takes {name}=. Check the spelling, or name that keyword "
                    "in the __call__ of the layer that it is for"
                )

    def __call__(self, path: str, f: Function, /, *inputs: Any, **changes: Any) -> Any:
        taken = {name: value for name, value in self._keywords.items() if takes(f, name)}
        return run(self.owner, path, f, *inputs, **{"mask": self.mask, **taken, **changes})
