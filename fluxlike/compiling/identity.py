"""Telling traced programs apart by what they compute, and not by the Python that made them."""

import contextlib
import dataclasses
import functools
import hashlib
import re
import weakref
from collections.abc import Mapping
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from fluxlike.core import jaxprs
from fluxlike.core.arrays import is_inexact, is_key, is_traced
from fluxlike.core.closures import captured
from fluxlike.passes.run import SECOND_TRACE

BUILT_IN = "fluxlike_built_in"  # the name of a `jit` that holds only this package's code

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_VALUES = str | int | float | np.generic | None | jax.core.ShapedArray | jax.tree_util.PyTreeDef
_DEPTH = 8  # to which a callback is looked into


@dataclasses.dataclass(frozen=True)
class Identity:
    """A fingerprint of a program. Two programs with equal identities compute the same.

    Attributes:
        digest: A hash of its operations, and of the constants that are in it.
        embeds: Whether those constants include a user's arrays.
        is_whole: Whether the digest saw all of it. A library's own operation may hold Python.
        has_rules: Whether it holds a custom derivative of the user's. The digest has the first.
        callbacks: What stands for the Python that it calls while it runs.
    """

    digest: str
    embeds: bool = False
    is_whole: bool = True
    has_rules: bool = False
    callbacks: tuple = ()

    @classmethod
    def of(cls, *parts: Any) -> "Identity":
        """The identity of a program that these parts decide: identities, and plain values.

        A plain value counts by its `repr`.
        """
        inner = [part for part in parts if isinstance(part, Identity)]
        text = repr([part.digest if isinstance(part, Identity) else part for part in parts])
        return cls(
            hashlib.sha256(text.encode()).hexdigest(),
            any(part.embeds for part in inner),
            all(part.is_whole for part in inner),
            any(part.has_rules for part in inner),
            tuple(callback for part in inner for callback in part.callbacks),
        )


class _Same:
    """A wrapper that compares an object by `is`, whatever its own `==` says."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _callback(value: Any, depth: int = 0) -> Any:
    """A key that is equal for two callbacks that run the same code on the same objects."""
    parts: Any
    if isinstance(value, _VALUES):
        return type(value), value
    if isinstance(value, FunctionType):
        held = captured(value)
        # The lists and dicts in JAX's own wrappers are new in each trace, so their items count.
        if value.__globals__.get("__name__", "").startswith("jax."):
            held = [
                (*x.items(),) if type(x) is dict else (*x,) if type(x) is list else x for x in held
            ]
        parts = _Same(value.__code__), _Same(value.__globals__), *held
    elif isinstance(value, MethodType | BuiltinMethodType):  # each lookup makes a new one
        parts = _Same(value.__self__), getattr(value, "__func__", value.__name__)
    elif isinstance(value, functools.partial):
        parts = value.func, *value.args, *value.keywords.items()
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith("jax."):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple):
        parts = value
    else:
        return value if isinstance(value, _Same) else _Same(value)
    return tuple(_callback(x, depth + 1) for x in parts) if depth < _DEPTH else _Same(value)


def _content(value: Any) -> str:
    """An array's values as short text, for a digest."""
    if hasattr(value, "dtype") and is_key(value):
        value = jax.random.key_data(value)
    array = np.asarray(jax.device_get(value[...] if isinstance(value, jax.Ref) else value))
    return hashlib.sha256(array.tobytes()).hexdigest() if array.ndim else array.tobytes().hex()


# For each inner program, by whether derivatives count. JAX reuses those of functions under `jit`.
_KNOWN: weakref.WeakKeyDictionary[Any, dict[bool, Identity]] = weakref.WeakKeyDictionary()


def _inner(program: Any, derivatives: bool) -> Identity:
    known = _KNOWN.setdefault(program, {})
    if derivatives not in known:
        known[derivatives] = _with_constants(program, {}, derivatives)
    return known[derivatives]


def _with_constants(program: Any, floats: Mapping[int, int], derivatives: bool) -> Identity:
    jaxpr, constants = jaxprs.opened(program)
    contents = [None if is_traced(x) else _content(x) for x in constants]
    embedded = Identity(repr(contents), embeds=bool(constants), is_whole=all(contents))
    return Identity.of(embedded, identity_of(jaxpr, floats, derivatives))


def _derivative(equation: JaxprEqn) -> Any:
    """The program of a custom rule, which the operation holds only as Python."""
    types = [var.aval for var in equation.invars]
    varying = [i for i, x in enumerate(types) if is_inexact(x)][equation.params["num_consts"] :]

    def gradient(*operands: Any) -> Any:
        def call(changed: dict) -> list:
            given = [changed.get(index, x) for index, x in enumerate(operands)]
            return list(filter(is_inexact, jaxprs.bind(equation, given)))

        results, pullback = jax.vjp(call, {index: operands[index] for index in varying})
        return results, pullback(results)

    # A rule that is told which operands vary may have a program for each choice.
    if not equation.params.get("symbolic_zeros"):
        with contextlib.suppress(Exception):  # it may never be asked for what it does not have
            return _inner(jax.make_jaxpr(gradient)(*types), derivatives=False)
    return Identity("an unknown derivative", is_whole=False)


def _parameter(value: Any, derivatives: bool) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _inner(value, derivatives)
    if isinstance(value, tuple | list) and any(isinstance(x, Jaxpr | ClosedJaxpr) for x in value):
        return Identity.of(*(_parameter(item, derivatives) for item in value))
    if isinstance(value, np.ndarray | jax.Array):
        return Identity(_content(value), embeds=bool(value.ndim))
    if isinstance(value, type | jax.sharding.Mesh | jax.sharding.AbstractMesh):
        return repr(value)
    if type(value).__name__ == "PRNGImpl" and value.random_bits.__module__.startswith("jax."):
        return value.name
    if not (callable(value) or _ADDRESS.search(text := repr(value))):
        return text
    name = type(value).__name__ if callable(value) else _ADDRESS.sub("", text)
    return Identity(getattr(value, "__qualname__", name), is_whole=False)


def _parameters(equation: JaxprEqn, derivatives: bool) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name == "jit" and params["name"] == BUILT_IN:  # its rules and tables follow from its code
        # JAX's own high-level operations keep their settings out of sight.
        is_whole = not params["jaxpr"].jaxpr.is_high
        return [Identity(_inner(params["jaxpr"], derivatives=False).digest, is_whole=is_whole)]
    if name in jaxprs.CUSTOM_CALLS:
        rule = _derivative(equation) if derivatives else None
        forward = _inner(params[jaxprs.CUSTOM_CALLS[name]], derivatives=False)
        return [forward, rule, Identity("", has_rules=True)]
    plain = {
        key: type(x) if key == "effect" else x for key, x in params.items() if key != "callback"
    }
    found = [_parameter(value, derivatives) for value in plain.values()]
    if "callback" in params or name == "debug_print":
        found.append(
            Identity("", callbacks=(params.get("callback") and _callback(params["callback"]),))
        )
    return found


def identity_of(jaxpr: Any, floats: Mapping[int, int], derivatives: bool) -> Identity:
    """The identity of a jaxpr, leaving out the values of its constants and of its `floats`.

    `floats` numbers, by their ids, the literals that will be passed in as data. With `derivatives`,
    custom rules for a derivative count too.
    """
    numbers: dict[int, int] = {}

    def name(var: Any) -> Any:
        if not isinstance(var, Literal):
            return numbers.setdefault(id(var), len(numbers))
        value = floats[id(var)] if id(var) in floats else _content(var.val)
        text = f"{value!r} {var.aval}"
        return Identity(text, embeds=True) if np.ndim(var.val) else text

    parts: list[Any] = [f"{name(var)} {var.aval!r}" for var in (*jaxpr.constvars, *jaxpr.invars)]
    for equation in jaxpr.eqns:
        if SECOND_TRACE not in str(equation.source_info.name_stack):
            parts += equation.primitive.name, *map(name, (*equation.invars, *equation.outvars))
            if branches := jaxprs.branches(equation):
                parts += [_with_constants(branch, floats, derivatives) for branch in branches]
            else:
                parts += _parameters(equation, derivatives)
    return Identity.of(*parts, *map(name, jaxpr.outvars))
