"""A model prints as the code that builds it."""

import difflib
import functools
import inspect
import math
import weakref
from typing import Any

import jax
import numpy as np

from fluxlike.core.arrays import is_traced
from fluxlike.core.errors import InputTypeError
from fluxlike.core.names import code
from fluxlike.core.paths import flatten, matches
from fluxlike.core.tree import is_array, is_layer, split

_DERIVATIVES: weakref.WeakSet[Any] = weakref.WeakSet()  # the layers that `gradient` gave
_INDENT = "    "
_HIDDEN = ("key", "init", "init_hidden")  # they shaped the first weights, not the layer


@functools.cache
def signature_of(cls: type) -> inspect.Signature:
    return inspect.signature(cls.__init__)  # type: ignore[misc]


def argument_code(value: Any) -> str | None:
    """An argument as code. A layer gives None, and is printed from the attribute that holds it."""
    return None if is_layer(value) else code(value)


def _bound(signature: inspect.Signature, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return signature.bind(None, *args, **kwargs).arguments
    except TypeError as error:
        parameters = list(signature.parameters.values())[1:]
        options = [p.name for p in parameters if p.default is not p.empty]
        if unknown := [name for name in kwargs if name not in signature.parameters]:
            near = [option for option in options if option in unknown[0]]
            near += difflib.get_close_matches(unknown[0], options)
            guess = f"Did you mean {near[0]}=? " if near else ""
            known = ", ".join(options) or "none"
            raise InputTypeError(
                f"there is no option {unknown[0]!r}. {guess}It takes {known}"
            ) from None
        named = ", ".join(f"{p.name}=" if p.kind is p.KEYWORD_ONLY else p.name for p in parameters)
        raise InputTypeError(f"{error}. It takes ({named})") from None


def record_arguments(cls: type, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A constructor call as code: a string for each parameter, or a list for a starred one."""
    signature = signature_of(cls)
    record: dict[str, Any] = {}
    for name, value in list(_bound(signature, args, kwargs).items())[1:]:
        match signature.parameters[name].kind:
            case inspect.Parameter.VAR_POSITIONAL:
                record[name] = [code(item) for item in value]
            case inspect.Parameter.VAR_KEYWORD:
                record[name] = [f"{k}={code(x)}" for k, x in value.items() if k not in _HIDDEN]
            case _ if is_array(value) and signature.parameters[name].default is True:
                record[name] = "True"  # the first values of an optional part, such as a bias
            case _:
                record[name] = argument_code(value)
    return record


def _arguments(layer: Any) -> list[tuple[str, Any]]:
    """Each argument as a prefix and a value: code, or a layer to print in its place."""
    attributes, record = vars(layer), layer._blueprint.arguments
    if layer._deferred:
        keywords = [(f"{key}=", code(value)) for key, value in layer.kwargs.items()]
        return [*(("", code(value)) for value in layer.args), *keywords]

    def shown(value: Any) -> Any:
        return value if is_layer(value) else code(value)

    result: list[tuple[str, Any]] = []
    by_name = named_children = False
    for name, parameter in list(signature_of(layer.__class__).parameters.items())[1:]:
        value = attributes.get(name)
        if parameter.kind is parameter.VAR_POSITIONAL and isinstance(value, dict):
            result += [(f"{key}=", shown(item)) for key, item in value.items()]
            named_children = True
        elif parameter.kind is parameter.VAR_POSITIONAL and isinstance(value, tuple | list):
            result += [("", shown(item)) for item in value]
        elif parameter.kind is parameter.VAR_POSITIONAL and is_layer(value):  # stacked members
            result.append(("*[", value))
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            result += [] if named_children else [("", text) for text in record.get(name, [])]
        elif name not in _HIDDEN:
            default = code(parameter.default)
            text = record.get(name, default) or (shown(value) if callable(value) else "...")
            if text == default:
                by_name = True
            else:
                keyword = by_name or parameter.kind is parameter.KEYWORD_ONLY
                result.append((f"{name}=" if keyword else "", text))
    return result


def _name(layer: Any) -> str:
    return (layer.kind if layer._deferred else type(layer)).__name__


def header(layer: Any) -> str:
    """One line for a layer or a function, without the layers inside it."""
    if not is_layer(layer):
        return code(layer)
    arguments = _arguments(layer)
    if any(is_layer(value) for _, value in arguments):
        return f"{_name(layer)}(...)"
    return f"{_name(layer)}({', '.join(prefix + value for prefix, value in arguments)})"


def note_derivatives(tree: Any) -> Any:
    """Make the layers of a gradient print the sizes of their arrays."""
    if is_layer(tree):
        _DERIVATIVES.add(tree)
    parts = tree._children if is_layer(tree) else dict(split(tree)[1]).values()
    for part in filter(is_layer, parts):
        note_derivatives(part)
    return tree


def _norms(layer: Any) -> str:
    """The norm of each of a layer's own trainable arrays, or of all those of a container."""
    arrays, form = flatten(layer)
    if is_traced(*arrays):
        return "gradient"
    values = {form.paths[i]: jax.device_get(arrays[i]) for i in form.trainable(arrays)}
    norms = {path: np.linalg.norm(np.abs(x).astype(np.float64)) for path, x in values.items()}
    if any(map(is_layer, layer._children)):
        return f"gradient of norm {math.hypot(*norms.values()):.3g}"
    return ", ".join(f"|d {path}| = {norm:.3g}" for path, norm in norms.items())


def _counts(layer: Any) -> str:
    if layer in _DERIVATIVES:
        return _norms(layer)
    arrays, form = flatten(layer)
    totals = {"parameters": 0, "frozen": 0, "in buffers": 0}
    for array, use in zip(arrays, form.first_uses, strict=True):
        label = "in buffers" if use.buffer else "frozen" if use.frozen else "parameters"
        totals[label] += math.prod(array.shape) if hasattr(array, "shape") else 0
    notes = [f"{count:,} {label}" for label, count in totals.items() if count]
    firsts = {use.value.index: use.path for use in form.first_uses}
    later = [use for use in form.uses if use.path != firsts[use.value.index]]
    inner = [path for path, part in split(vars(layer))[1] if is_layer(part)]
    for use in later:  # a tie inside one child is shown there
        first = firsts[use.value.index]
        if not any(matches(path, use.path) and matches(path, first) for path in inner):
            notes.append(f"{use.path} is {first}")
    return ", ".join(notes + ["test mode"] * layer._blueprint.testmode)


def _lines(layer: Any, prefix: str, suffix: str) -> list[tuple[str, str]]:
    """The printout, as pairs of code and comment."""
    if not is_layer(layer):
        return [(prefix + layer + suffix, "")]
    arguments = _arguments(layer)
    printed = [id(value) for _, value in arguments if is_layer(value)]
    if printed:
        inner = []
        for lead, value in arguments:
            inner += _lines(
                value, lead, f" for _ in range({len(layer)})]," if lead == "*[" else ","
            )
        lines = [(f"{prefix}{_name(layer)}(", ""), *((_INDENT + a, b) for a, b in inner)]
        lines.append((")" + suffix, _counts(layer)))
    else:
        lines = [(prefix + header(layer) + suffix, _counts(layer))]
    if not type(layer).__module__.startswith("fluxlike.layers"):
        # Children that the constructor made itself are shown, but are not part of the call.
        for path, part in split(vars(layer))[1]:
            if is_layer(part) and id(part) not in printed:
                inner = _lines(part, f"{path}: ", "")
                lines += [(f"#   {text.replace('#   ', _INDENT, 1)}", note) for text, note in inner]
    return lines


def printout(layer: Any) -> str:
    """The code for a model, with parameter counts in comments."""
    lines = _lines(layer, "", "")
    width = max((len(text) for text, note in lines if note), default=0)
    return "\n".join(f"{text:{width}}  # {note}" if note else text for text, note in lines)
