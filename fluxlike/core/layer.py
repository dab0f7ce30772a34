"""`Layer`: an immutable pytree whose leaves are arrays, and nothing else."""

import abc
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import jax
import numpy as np

from fluxlike.core import hidden, hints
from fluxlike.core.arrays import device_clash, is_inexact, is_traced
from fluxlike.core.convert import as_array, host_or_jax
from fluxlike.core.display import header, printout, record_arguments, signature_of
from fluxlike.core.errors import ShapeError, TrainingError, is_ours, trim
from fluxlike.core.names import named
from fluxlike.core.passes import Scope
from fluxlike.core.place import WATCHER, place_of, set_place
from fluxlike.core.tree import Part, Structure, fill, is_array, join, split
from fluxlike.core.walk import attribute_of, check_ties, fields, walk

Size = int | EllipsisType  # `...` is left for `autosize` to fill in
L = TypeVar("L", bound="Layer")
_get, _set = object.__getattribute__, object.__setattr__


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """Everything about a layer but its arrays: what JAX keeps as static data."""

    structure: Structure
    frozen: frozenset[str] = frozenset()  # paths of the layer's own arrays; "" is the layer
    testmode: bool = False
    scope: Scope | None = None
    # For printing: the constructor's arguments, as code.
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    # The attributes whose arrays get no gradient, or may change during a pass.
    guarded: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def __deepcopy__(self, _: dict) -> "Blueprint":
        return self


class _Built(abc.ABCMeta):
    """Seals a layer when its constructor returns."""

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
            if is_ours(error) and place_of(error) is None:
                set_place(error, None, "", cls.__name__)
            raise
        return layer


class Layer(Part, metaclass=_Built):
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
    _clock: int

    buffers: ClassVar[tuple[str, ...]] = ()
    full_precision: ClassVar[bool] = False
    _deferred: ClassVar[bool] = False  # it stands for a constructor call, and prints as that call

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not isinstance(cls.buffers, tuple | list):
            raise TypeError(f"{cls.__name__}.buffers must be a tuple: ({cls.buffers!r},)")
        inherited = [name for base in cls.__mro__ for name in vars(base).get("buffers", ())]
        cls.buffers = tuple(dict.fromkeys(inherited))
        for name, value in vars(cls).items():
            if isinstance(value, Layer):
                raise TypeError(
                    f"{cls.__name__}.{name} would never be trained; assign it in __init__"
                )
        if "__call__" in vars(cls):
            cls.__call__ = _located(vars(cls)["__call__"])  # type: ignore[method-assign]
        if cls.__module__.startswith("fluxlike."):
            named(cls)
        jax.tree_util.register_pytree_with_keys(
            cls, _flatten_with_keys, functools.partial(_unflatten, cls), _flatten
        )

    @property
    def training(self) -> bool:
        """True inside a training pass, unless under `testmode` or with frozen buffers."""
        plan = self._blueprint
        if plan is None or plan.scope is None or plan.testmode:
            return False
        still = any(attribute_of(path) in self.buffers for path in plan.frozen)
        return plan.scope.run.is_open and plan.scope.run.training and not still

    def rng(self) -> jax.Array:
        """A new random key from the pass that this layer is in."""
        scope = self._blueprint.scope
        if scope is None or not scope.run.is_open:
            raise TrainingError(
                "rng() needs a pass to draw from, and a plain model(x) has none. Run the model "
                "with Trainer, in_training, evaluate or predict, or check self.training first"
            )
        return scope.run.draw()

    def update(self, **values: Any) -> None:
        """Record new values for buffers, or adopt the buffers of a new version of a child."""
        scope = self._blueprint.scope
        if scope is None or not self.training:
            raise TrainingError("update() works only in training; put it under `if self.training:`")
        scope.run.check_trace("update()")
        for name, value in values.items():
            for index, array in _changes(self, scope, name, value):
                scope.run.write(index, array)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} cannot be called; define its __call__ method")

    def __repr__(self) -> str:
        return object.__repr__(self) if self._blueprint is None else printout(self)

    def __reduce__(self) -> tuple:
        children, plan = _flatten(self)
        return _unflatten, (type(self), plan, children)

    if not TYPE_CHECKING:  # type checkers would take these to allow any attribute

        def __getattribute__(self, name):
            plan = _get(self, "_blueprint")
            if plan is not None and name in plan.guarded:
                return _guarded_fields(self)[name]
            return _get(self, name)

        def __getattr__(self, name):
            if name in hints.METHODS:
                raise AttributeError(f"a layer has no {name}(); use {hints.METHODS[name]}")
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


def _flatten(layer: Layer) -> tuple[tuple, Blueprint]:
    plan, children = _get(layer, "_blueprint"), _get(layer, "_children")
    if plan.scope is None or plan.scope.run.clock == layer._clock:
        return children, plan
    run, fresh = plan.scope.run, []
    for path, child in zip(plan.structure.paths, children, strict=True):
        time, value = run.updates.get(run.slots.get(join(plan.scope.path, path)), (0, None))
        newer = time > layer._clock and isinstance(child, jax.Array | np.ndarray)
        fresh.append(value.astype(child.dtype) if newer else child)
    return tuple(fresh), plan


def _flatten_with_keys(layer: Layer) -> tuple[list, Blueprint]:
    children, plan = _flatten(layer)
    keys = map(jax.tree_util.GetAttrKey, plan.structure.paths)
    return list(zip(keys, children, strict=True)), plan


def _unflatten(cls: type[L], plan: Blueprint, children: Sequence[Any]) -> L:
    layer = object.__new__(cls)
    _install(layer, plan, tuple(children))
    return layer


def _install(layer: Layer, plan: Blueprint, children: tuple) -> None:
    _set(layer, "_blueprint", plan)
    _set(layer, "_children", children)
    _set(layer, "_clock", plan.scope.run.clock if plan.scope else 0)
    _get(layer, "__dict__").update(plan.structure.build(children, frozen=True))


def _guarded_fields(layer: Layer) -> dict[str, Any]:
    """The attributes as the layer's code sees them: up to date, and constant where untrained."""

    def constant(leaf: Any) -> Any:
        return jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf

    children, plan = _flatten(layer)
    parts = (
        jax.tree.map(constant, part)
        if path in plan.frozen or attribute_of(path) in layer.buffers
        else part
        for path, part in zip(plan.structure.paths, plan.structure.parts(children), strict=True)
    )
    return fill(plan.structure.skeleton, parts, frozen=True)


def assemble(cls: type[L], attributes: dict[str, Any], **marks: Any) -> L:
    """Make a layer from its attributes, without its constructor. `marks` go to its blueprint."""
    return _unflatten(cls, *_plan(cls, *split(attributes, frozen=True), **marks))


def remake(layer: L, attributes: dict[str, Any], **marks: Any) -> L:
    """A layer like this one, with other attributes or marks."""
    kept = {k: getattr(layer._blueprint, k) for k in ("frozen", "testmode", "scope", "arguments")}
    return assemble(type(layer), attributes, **kept | marks)


def _plan(cls: type[Layer], skeleton: Any, parts: list, **marks: Any) -> tuple[Blueprint, tuple]:
    structure, children = Structure.of(skeleton, parts)
    changing = [path for path, part in parts if is_array(part) and marks.get("scope")]
    guarded = {*cls.buffers, *map(attribute_of, [*marks.get("frozen", ()), *changing])}
    return Blueprint(structure, guarded=frozenset(guarded & {*skeleton.keys}), **marks), children


def _seal(layer: Layer, arguments: dict[str, Any]) -> None:
    if missing := [name for name in layer.buffers if name not in vars(layer)]:
        raise ValueError(f"buffers names {missing[0]!r}, which __init__ never assigns")
    for name in layer.buffers:
        if isinstance(vars(layer)[name], int | float | np.number):  # a number would be static
            vars(layer)[name] = np.asarray(vars(layer)[name])
    skeleton, parts = split(vars(layer), frozen=True)
    if problem := hidden.captured_layer(skeleton) or hidden.unreachable_array(skeleton):
        raise TypeError(problem)
    moved: dict[int, jax.Array] = {}
    for path, part in parts:
        if isinstance(part, Layer) and part._blueprint is None:
            raise TypeError(f"{path} refers to the layer that is being built; call self directly")
        if isinstance(part, np.ndarray) and id(part) not in moved:
            moved[id(part)] = jax.device_put(np.array(host_or_jax(part, path)))
    parts = [(path, moved.get(id(part), part)) for path, part in parts]
    _install(layer, *_plan(type(layer), skeleton, parts, arguments=arguments))
    if layer._blueprint.structure.treedef is not None:
        check_ties(list(walk(layer)))


def _changes(layer: Layer, scope: Scope, name: str, value: Any) -> Iterator[tuple[int, jax.Array]]:
    """The buffers that `update(name=value)` sets, by their index in the pass."""
    old = list(walk({name: fields(layer).get(name)}))
    if name not in layer.buffers and not any(isinstance(use.value, Layer) for use in old):
        raise ValueError(
            f"update() got {name!r}, which is neither a buffer nor a child. "
            f"Declare it in the class: buffers = ({name!r},)"
        )
    if not old:
        raise ValueError(f"the buffer {name!r} holds no array to update; give it one in __init__")
    value = as_array(value) if is_array(vars(layer)[name]) else jax.tree.map(lambda x: x, value)
    new = {use.path: use.value for use in walk({name: value})}
    for use in old:
        index = scope.run.slots.get(join(scope.path, use.path))
        if index is None or index not in scope.run.writable:
            continue
        target, array = scope.run.arrays[index], new.get(use.path)
        if array is None or array.shape != target.shape:
            came = "nothing" if array is None else array.shape
            raise ShapeError(f"update() expected shape {target.shape} for {use.path}, got {came}")
        if is_inexact(array) and not is_inexact(target):
            raise TypeError(f"update() got {array.dtype} for {use.path}, which is {target.dtype}")
        yield index, jax.lax.stop_gradient(array).astype(target.dtype)


def _located(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `__call__`, so that errors name the layer's path and watchers see its output."""

    @functools.wraps(call)
    def located(self: Layer, *args: Any, **kwargs: Any) -> Any:
        try:
            output = call(self, *args, **kwargs)
        except Exception as error:
            if clash := device_clash(error, layer=self, input=(args, kwargs)):
                locate(clash, self)
                raise clash from None
            locate(error, self)
            raise
        if (watcher := WATCHER.get()) and (scope := self._blueprint.scope):
            watcher(scope.path, self, output)
        return output

    return located


def locate(error: Exception, layer: Layer) -> None:
    """Extend the path in an error that is passing out through `layer`."""
    place = place_of(error)
    if layer._blueprint is None:
        return
    if place is None or place.within is None:
        set_place(error, layer, "", header(layer))
        return
    inner = [use for use in walk(layer) if isinstance(use.value, Layer)]
    # A JAX transform rebuilds the layers that pass through it, but around the same blueprints.
    matches = [use for use in inner if use.value is place.within] or [
        use for use in inner if use.value._blueprint is place.within._blueprint
    ]
    if matches:
        set_place(error, layer, join(matches[0].path, place.path), place.culprit)
    trim(error)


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
        builder = BUILDER.get()
        if builder is None:
            raise ValueError("a size is still `...`; fill it in with autosize(input_shape, model)")
        return builder(self, inputs, options)


BUILDER: contextvars.ContextVar[Callable[..., Any] | None]
BUILDER = contextvars.ContextVar("builder", default=None)
