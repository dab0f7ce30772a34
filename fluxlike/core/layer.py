"""`Layer`: an immutable pytree whose leaves are arrays, and nothing else."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from types import EllipsisType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from fluxlike.core import hidden
from fluxlike.core.arrays import is_inexact, is_traced, narrow
from fluxlike.core.blueprint import Blueprint, Clock, flatten_layer, install, unflatten_layer
from fluxlike.core.display import printout, record_arguments, signature_of
from fluxlike.core.error_paths import located, place_of, set_place
from fluxlike.core.errors import (
    FluxlikeError,
    InputError,
    InputTypeError,
    ShapeError,
    TrainingError,
)
from fluxlike.core.names import named
from fluxlike.core.pass_state import Address, Scope
from fluxlike.core.tree import attribute_of, fill, is_array, join, split
from fluxlike.core.twins import warn_of_twins
from fluxlike.core.walk import check_ties, fields, layers_in, walk

Size = int | EllipsisType  # `...` is left for `autosize` to fill in
L = TypeVar("L", bound="Layer")
_get, _set = object.__getattribute__, object.__setattr__
_TORCH_METHODS = {
    **dict.fromkeys(["to", "cuda"], "model | fluxlike.gpu"),
    "parameters": "fluxlike.params(model)",
    "state_dict": "fluxlike.state(model)",
    "eval": "model(x), which is always in test mode",
    "train": "fluxlike.Trainer, or in_training",
}


class _Built(abc.ABCMeta):
    """The metaclass of layers, which seals one when its constructor returns."""

    @property
    def __signature__(cls) -> inspect.Signature:
        parameters = list(signature_of(cls).parameters.values())
        return inspect.Signature(parameters[1:])

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Unsized and any(arg is ... for arg in (*args, *kwargs.values())):
            return Unsized(cls, args, kwargs)
        layer: Any = object.__new__(cls)  # type: ignore[arg-type]
        _set(layer, "_blueprint", None)
        try:
            arguments = record_arguments(cls, args, kwargs)
            layer.__init__(*args, **kwargs)
            _seal(layer, arguments)
        except Exception as error:
            if isinstance(error, FluxlikeError) and place_of(error) is None:
                set_place(error, None, "", cls.__name__)
            raise
        return layer


class Layer(metaclass=_Built):
    """The base of every layer: assign attributes in `__init__`, and define `__call__`.

    Arrays and layers among the attributes, also inside lists, tuples, dicts and dataclasses, are
    the pytree's leaves. Everything else is static. A built layer cannot change; see `replace`.

    Attributes:
        buffers: Names of attributes that are saved and moved, but never trained.
        full_precision: Whether `f16` and `bf16` leave this layer's own arrays in float32.

    Examples:
        >>> class Counter(fl.Layer):
        ...     buffers = ("calls",)
        ...
        ...     def __init__(self, size):
        ...         self.gain = fl.param((size,), fl.ones)
        ...         self.calls = jnp.zeros((), jnp.int32)
        ...
        ...     def __call__(self, x):
        ...         if self.training:
        ...             self.update(calls=self.calls + 1)
        ...         return self.gain * x
        >>> y, model = fl.in_training(lambda m, x: m(x))(Counter(2), jnp.ones(2))
        >>> int(model.calls)
        1
    """

    __slots__ = ("__dict__", "__weakref__", "_blueprint", "_children", "_clock")
    _blueprint: Blueprint
    _children: tuple
    _clock: Clock
    _fluxlike_layer = True

    buffers: ClassVar[tuple[str, ...]] = ()
    full_precision: ClassVar[bool] = False
    _deferred: ClassVar[bool] = False  # it stands for a constructor call, and prints as that call

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not isinstance(cls.buffers, tuple | list):
            raise InputTypeError(f"{cls.__name__}.buffers must be a tuple: ({cls.buffers!r},)")
        inherited = [name for base in cls.__mro__ for name in vars(base).get("buffers", ())]
        cls.buffers = tuple(dict.fromkeys(inherited))
        for name, value in vars(cls).items():
            if isinstance(value, Layer):
                raise InputTypeError(
                    f"{cls.__name__}.{name} would never be trained; assign it in __init__"
                )
        if "__call__" in vars(cls):
            cls.__call__ = located(vars(cls)["__call__"])  # type: ignore[method-assign]
        if cls.__module__.startswith("fluxlike."):
            named(cls)
        jax.tree_util.register_pytree_with_keys(
            cls, _flatten_with_keys, functools.partial(unflatten_layer, cls), flatten_layer
        )

    @property
    def training(self) -> bool:
        """True inside a training pass, unless under `testmode` or with frozen buffers."""
        scope = scope_of(self)
        if scope is None or self._blueprint.testmode:
            return False
        still = any(attribute_of(path) in self.buffers for path in self._blueprint.frozen)
        return scope.pass_.training and not still

    def rng(self) -> jax.Array:
        """Draw from the pass that this layer is in, as `Trainer` or `in_training` opens one.

        Returns:
            A new JAX random key at each call, for one use such as `jax.random.normal(key, shape)`.

        Raises:
            TrainingError: The layer is in no pass, as in a plain call, or the pass has no key.
        """
        if (scope := scope_of(self)) is None:
            raise TrainingError(
                "rng() needs a pass to draw from, and a plain model(x) has none. Run the model "
                "with Trainer, in_training, evaluate or predict, or check self.training first. In "
                "another model's pass, call it as predict(layer, x, key=model.rng())"
            )
        return scope.pass_.draw()

    def update(self, **values: Any) -> None:
        """Record new values for buffers, or adopt the buffers of a new version of a child.

        A buffer is a constant: no gradient flows from a later read back to the value that was
        written. To hand a value on with its gradient, use `record`, or a `Recurrence`'s state.

        Args:
            **values: The new value of each attribute, which is one of `buffers` or holds a child.
                An array must have the old one's shape, and takes its type.

        Raises:
            TrainingError: `self.training` is false.
        """
        if (scope := scope_of(self)) is None or not self.training:
            raise TrainingError("update() works only in training; put it under `if self.training:`")
        scope.pass_.check_reach("update()")
        if not scope.follows:  # it was made from a gradient, but now runs as a model
            scope = dataclasses.replace(scope, follows=True)
            install(self, dataclasses.replace(self._blueprint, scope=scope), self._children)
        changes: dict[Address, tuple] = {}
        for name, value in values.items():
            for address, path, array in _changes(self, scope, name, value):
                other, first = changes.setdefault(address, (path, array))
                if first is not array and name in self.buffers:
                    raise InputError(
                        f"update() got two values for {other} and {path}, which are one array. "
                        "Make each buffer anew in __init__, not as (zeros,) * 2"
                    )
        for address, (_, array) in changes.items():
            dtype = scope.pass_.cells.type_of(address).dtype
            scope.pass_.cells.write(address, jax.lax.stop_gradient(array).astype(dtype))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The forward pass, which each subclass defines. A plain call runs it in test mode.

        Args:
            *args: The layer's inputs.
            **kwargs: Its options for this call, such as `mask=`.

        Returns:
            The layer's output.
        """
        raise InputTypeError(f"{type(self).__name__} cannot be called; define its __call__ method")

    def __repr__(self) -> str:
        return object.__repr__(self) if self._blueprint is None else printout(self)

    def __copy__(self) -> "Layer":
        children, old = flatten_layer(self)
        blueprint = dataclasses.replace(old, arguments=dict(old.arguments))
        return unflatten_layer(type(self), blueprint, children)

    def __reduce__(self) -> tuple:
        children, blueprint = flatten_layer(self)
        return unflatten_layer, (type(self), blueprint, children)

    if not TYPE_CHECKING:  # type checkers would take these to allow any attribute

        def __getattribute__(self, name):
            blueprint = _get(self, "_blueprint")
            if blueprint is None or name not in blueprint.holders:
                return _get(self, name)
            plain = not (blueprint.scope or blueprint.frozen or name in _get(self, "buffers"))
            return _get(self, name) if plain else _current_fields(self)[name]

        def __getattr__(self, name):
            if name in _TORCH_METHODS:
                raise AttributeError(f"a layer has no {name}(); use {_TORCH_METHODS[name]}")
            return _get(self, name)

        def __setattr__(self, name, value):
            if self._blueprint is not None:
                raise AttributeError(
                    f"cannot assign {name!r}: a built {type(self).__name__} is immutable. Make a "
                    f"changed copy with fluxlike.replace(model, {{{name!r}: value}}), or, for a "
                    f"buffer during training, call self.update({name}=value)"
                )
            if callable(vars(Layer).get(name)) or name in ("training", "buffers", *Layer.__slots__):
                raise AttributeError(f"Layer itself uses the name {name!r}; choose another")
            _set(self, name, value)

        def __delattr__(self, name):
            self.__setattr__(name, None)
            object.__delattr__(self, name)


def scope_of(layer: Any) -> Scope | None:
    """A layer's place in a pass, if it is in one that is open."""
    scope = layer._blueprint and layer._blueprint.scope
    return scope if scope and scope.pass_.is_open else None


def _flatten_with_keys(layer: Layer) -> tuple[list, Blueprint]:
    children, blueprint = flatten_layer(layer)
    keys = map(jax.tree_util.GetAttrKey, blueprint.paths)
    return list(zip(keys, children, strict=True)), blueprint


def _constant(leaf: Any) -> Any:
    return jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf


def _current_fields(layer: Layer) -> dict[str, Any]:
    """The attributes as the layer's code sees them: up to date, and constant where untrained."""
    clock = layer._clock
    moment, seen = clock.seen
    if moment != (now := (get_opaque_trace_state(), clock.cells and clock.cells.time)):
        children, blueprint = flatten_layer(layer)
        parts = (
            jax.tree.map(_constant, part)
            if path in blueprint.frozen or attribute_of(path) in layer.buffers
            else part
            for path, part in zip(blueprint.paths, blueprint.parts(children), strict=True)
        )
        seen = fill(blueprint.skeleton, parts, frozen=True)
        clock.seen = now, seen
    return seen


def assemble(cls: type[L], attributes: dict[str, Any], **marks: Any) -> L:
    """Make a layer from its attributes, without its constructor. `marks` go to its blueprint."""
    return unflatten_layer(cls, *Blueprint.of(*split(attributes, frozen=True), **marks))


def remake(layer: L, attributes: dict[str, Any], **marks: Any) -> L:
    """A layer like this one, with other attributes or marks."""
    kept = {k: getattr(layer._blueprint, k) for k in ("frozen", "testmode", "scope", "arguments")}
    return assemble(type(layer), attributes, **kept | marks)


def _seal(layer: Layer, arguments: dict[str, Any]) -> None:
    if missing := [name for name in layer.buffers if name not in vars(layer)]:
        raise InputError(f"buffers names {missing[0]!r}, which __init__ never assigns")
    for name in layer.buffers:
        if isinstance(vars(layer)[name], int | float | np.number):  # a number would be static
            vars(layer)[name] = np.asarray(vars(layer)[name])
    skeleton, parts = split(vars(layer), frozen=True)
    if problem := hidden.captured_layer(skeleton) or hidden.unreachable_array(skeleton):
        raise InputTypeError(problem)
    moved: dict[int, jax.Array] = {}
    for path, part in parts:
        if isinstance(part, Layer) and part._blueprint is None:
            raise InputTypeError(
                f"{path} refers to the layer that is being built; call self directly"
            )
        if isinstance(part, np.ndarray) and id(part) not in moved:
            if np.ma.is_masked(part):
                raise InputError(f"{path} is a masked array, and JAX has none; use x.filled(0)")
            moved[id(part)] = jax.device_put(np.array(narrow(part, path)))
    parts = [(path, moved.get(id(part), part)) for path, part in parts]
    install(layer, *Blueprint.of(skeleton, parts, arguments=arguments))
    if layer._blueprint.ties:
        check_ties(list(walk(layer)))
    if len(parts) > 1:
        warn_of_twins(parts)


def _changes(layer: Layer, scope: Scope, name: str, value: Any) -> Iterator[tuple]:
    """The writes that `update(name=value)` makes."""
    held = {name: fields(layer).get(name)}
    children, old = layers_in(held), list(walk(held))
    if name not in layer.buffers and not children:
        raise InputError(
            f"update() got {name!r}, which is neither a buffer nor a child. "
            f"Declare it in the class: buffers = ({name!r},)"
        )
    if not old:
        raise InputError(f"the buffer {name!r} holds no array to update; give it one in __init__")
    addresses, cells = dict(scope.addresses), scope.pass_.cells
    for path, child in children.items():
        if (inner := scope_of(child)) and inner.pass_ is scope.pass_:
            addresses |= {join(path, own): address for own, address in inner.addresses}
    value = jnp.asarray(value) if is_array(held[name]) else jax.tree.map(lambda x: x, value)
    new = {use.path: use.value for use in walk({name: value})}
    for path in (use.path for use in old if use.path in addresses):
        if addresses[path].cell not in cells.writable:
            continue
        target, array = cells.type_of(addresses[path]), new.get(path)
        if array is None or array.shape != target.shape:
            raise ShapeError(
                f"update() expected shape {target.shape} for {path}, got "
                f"{getattr(array, 'shape', 'nothing')}. To run one member of a stacked layer, "
                "index a Stack or an Ensemble, or use fluxlike.vmap or fluxlike.scan"
            )
        if is_inexact(array) and not is_inexact(target):
            raise InputTypeError(f"update() got {array.dtype} for {path}, which is {target.dtype}")
        yield addresses[path], path, array


class Unsized(Layer):
    """A layer with a size given as `...`, which `autosize` will build."""

    _deferred = True

    def __init__(self, kind: type, args: tuple, kwargs: dict[str, Any]) -> None:
        self.kind, self.args, self.kwargs = kind, args, kwargs
        self.token = object()  # the same in every copy, so a layer used twice is built once

    def build(self, *inputs: Any) -> Layer:
        """The real layer. Each `...` is the last axis of the next input, or of the last one."""
        sizes = [np.shape(x)[-1] for x in inputs]

        def sized(arg: Any) -> Any:
            return arg if arg is not ... else sizes.pop(0) if len(sizes) > 1 else sizes[0]

        return self.kind(*map(sized, self.args), **{k: sized(v) for k, v in self.kwargs.items()})

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if "builder" not in vars(self):  # `autosize` runs copies that have one
            raise InputError("a size is still `...`; fill it in with autosize(input_shape, model)")
        return vars(self)["builder"](self, inputs, options)
