"""Running a plain call of a built-in layer, loss or activation as one compiled program.

Built-in code reads nothing but its arguments, so one trace serves every call with an equal
`Signature`. A program only ever gives a result. Wherever there is something to raise or to warn
of, the call runs as Python instead, and the parts inside it get their own turn.

Inside one of our own programs, such a call is an inner program in the same way. So equal blocks
are traced once, and tracing a loss again costs little more than the user's own code.
"""

import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from fluxlike.compiling import conditions
from fluxlike.compiling.functions import Compiled
from fluxlike.compiling.identity import BUILT_IN
from fluxlike.compiling.signature import Signature
from fluxlike.compiling.trace import Trace
from fluxlike.core.arrays import device_clash, is_traced
from fluxlike.core.blueprint import Blueprint, rescoped
from fluxlike.core.error_paths import place_of, set_place
from fluxlike.core.errors import WARNINGS_RAISE, FluxlikeError
from fluxlike.core.pass_state import Address, Log, Pass, open_passes, under_transform
from fluxlike.core.tree import fill, is_layer, split
from fluxlike.inputs import value_checks
from fluxlike.inputs.origins import note_origin, origin_of
from fluxlike.passes import mode_warning
from fluxlike.passes.run import run_pass
from fluxlike.runtime import target, transfer, tuning

_F = TypeVar("_F", bound=Callable[..., Any])
_MOST_STRUCTURES = 1024
_MOST_VARIANTS = 8  # a number that takes more values than this, as on a schedule, is no constant
_DECLINED = object()


class _Unsuitable(Exception):
    """The signal that a call did something which a program cannot repeat, so it stays Python."""


@dataclasses.dataclass(frozen=True)
class _Effects:
    """A record, from a call's trace, of how to rebuild its output and replay its effects."""

    skeleton: Any  # of the output and the new buffers
    sources: tuple[int, ...]  # for each array there, which of the program's results it is
    origins: tuple[tuple[int, str], ...]  # the results that are a softmax's or a sigmoid's
    written: tuple[int, ...]  # the buffers, among the layer's arrays
    draws: int
    in_test_mode: tuple[int, ...]  # the layers that might have to warn of it


def _blueprints(layer: Any) -> list[Blueprint]:
    """Those of a layer and of all inside it, parents first."""
    inner = filter(is_layer, layer._children)
    return [layer._blueprint, *itertools.chain.from_iterable(map(_blueprints, inner))]


class _CompiledCall:
    """The program of one built-in function for one `Signature`. It holds no arrays."""

    def __init__(
        self, f: Callable[..., Any], layer: Any, arguments: tuple, origins: tuple, mode: Any
    ) -> None:
        self._f, self._origins, self._training = f, origins, mode
        bare = rescoped(layer, lambda *_: None)  # a copy outside any pass
        self._blueprints = [] if bare is None else _blueprints(bare)
        self._treedef: Any = jax.tree.structure(bare)
        self._arguments, parts = split(arguments, frozen=True)
        given = [id(part) for _, part in parts]
        self._firsts = [*map(given.index, given)]  # an array that is given twice stays one
        self.is_inner = target.platform() is not None and under_transform()
        self.run: Callable[..., tuple]
        self.effects: _Effects

    def prepare(self, *args: Any) -> None:
        """Trace it on the arguments that `run` will take."""

        def traced(*args: Any) -> tuple:
            # An empty context hides the caller's passes and gradient, which a later call may lack.
            return contextvars.Context().run(self._call, *args)

        traced.__name__ = BUILT_IN
        self.run = jitted = jax.jit(traced)
        if under_transform():
            jitted.eval_shape(*args)
            return
        device = conditions.devices_of(jax.tree.leaves(args))[0]
        self.run = Compiled(
            Trace(jitted, *args, device=device), *args, options=tuning.quick(device)
        )

    def _call(self, arrays: list, key: Any, first_draw: Any) -> tuple:
        """The distinct arrays that the call makes, and what its checks found."""
        WARNINGS_RAISE.set(True)
        own, inputs = arrays[: self._treedef.num_leaves], arrays[self._treedef.num_leaves :]
        inputs = [inputs[first] for first in self._firsts]
        for array, origin in zip(inputs, self._origins, strict=True):
            note_origin(origin, array)
        layer, (args, kwargs) = self._treedef.unflatten(own), fill(self._arguments, iter(inputs))
        in_pass, counter = self._training is not None, itertools.count()

        def body(copy: Any) -> Any:
            open_passes()[-1].draws = (first_draw + count for count in counter)
            owner = () if layer is None else (copy if in_pass else layer,)
            return self._f(*owner, *args, **kwargs)

        output, after, log = run_pass(
            body, layer if in_pass else None, key, training=bool(self._training)
        )
        new = {i: x for i, x in enumerate(jax.tree.leaves(after)) if x is not own[i]}
        skeleton, parts = split((output, list(new.values())))
        results = {id(part): part for _, part in parts}
        # An input that is handed through must stay the same object, as it does in Python.
        if not all(map(is_traced, results.values())) or results.keys() & map(id, arrays):
            raise _Unsuitable
        if any(topic.kind not in ("check", "warning", "test mode") for topic, _ in log):
            raise _Unsuitable
        places = {identity: index for index, identity in enumerate(results)}
        layers = {id(blueprint): index for index, blueprint in enumerate(self._blueprints)}
        origins = enumerate(map(origin_of, results.values()))
        self.effects = _Effects(
            skeleton,
            tuple(places[id(part)] for _, part in parts),
            tuple((index, origin) for index, origin in origins if origin),
            tuple(new),
            next(counter),
            tuple(layers[id(topic.detail)] for topic, _ in _of(log, "test mode")),
        )
        found = value_checks.results(log)
        answers = (found.all_good(), found.warnings) if self.is_inner else found.all_quiet()
        return list(results.values()), answers


def _of(log: Log, kind: str) -> Log:
    return [entry for entry in log if entry[0].kind == kind]


@functools.lru_cache(maxsize=_MOST_STRUCTURES)
def _variants(structure: tuple) -> dict[tuple, _CompiledCall | None]:
    """A structure's programs, by their numeric settings. None is a call that must be Python."""
    return {}


def _program(
    f: Callable[..., Any], layer: Any, arguments: tuple, call: Signature, pass_: Pass | None
) -> _CompiledCall | None:
    origins = tuple(map(origin_of, call.arrays[len(call.homes) :]))
    mode, key = (pass_.training, pass_.key) if pass_ else (None, None)
    caller = target.platform(), target.is_hurried(), under_transform(), conditions.settings()
    keyed = None if key is None else (key.dtype, conditions.sharding_of(key))
    variants = _variants((f, mode, keyed, caller, origins, *call.structure))
    has_room = len(variants) < _MOST_VARIANTS or target.platform()
    if (numbers := tuple(call.numbers)) not in variants and has_room:
        program: Any = _CompiledCall(f, layer, arguments, origins, mode)
        try:
            program.prepare(call.arrays, key, None if key is None else np.uint32(0))
        except Exception:
            program = None
        variants[numbers] = program
    return variants.get(numbers)


def _addresses(call: Signature, written: tuple[int, ...], pass_: Pass) -> list[Address] | None:
    """Where the pass keeps the `written` buffers, or None if an edit in mid-pass is in the way."""
    addresses = []
    for index in written:
        (blueprint, path), array = call.homes[index], call.arrays[index]
        scope = blueprint.scope
        address = dict(scope.addresses).get(path) if scope and scope.follows else None
        if address is None or address.cell not in pass_.cells.writable:
            return None
        kept = pass_.cells.type_of(address)
        if address in addresses or (kept.shape, kept.dtype) != (array.shape, array.dtype):
            return None
        addresses.append(address)
    return addresses


def _hand_on(good: jax.Array | None, warnings: dict[str, jax.Array]) -> None:
    """Pass an inner program's checks on to the pass of the program around it.

    The message is a stand-in: if a check fails, that program runs again as Python to name the
    value.
    """
    if good is not None:
        value_checks.require(lambda x: x, good, lambda *_: "a check on values failed")
    for message, found in warnings.items():
        value_checks.warn_if(found, message)


def _run(program: _CompiledCall, call: Signature, pass_: Pass | None) -> Any:
    """The call's output, with its effects. If it is declined, nothing has changed."""
    effects, key = program.effects, pass_ and pass_.key
    addresses = _addresses(call, effects.written, pass_) if pass_ else []
    if addresses is None:
        return _DECLINED
    draws = list(itertools.islice(pass_.draws, effects.draws)) if pass_ else []
    try:
        first_draw = None if key is None else np.uint32(draws[0] if draws else 0)
        results, answers = program.run(call.arrays, key, first_draw)
        is_good = program.is_inner or answers is None or transfer.fetch_flag(answers)
    except Exception:  # such as arrays on two devices, which Python will find and name
        is_good = False
    if not is_good:
        if pass_ and draws:
            pass_.draws = itertools.chain(draws, pass_.draws)
        return _DECLINED
    if program.is_inner:
        _hand_on(*answers)
    output, buffers = fill(effects.skeleton, map(results.__getitem__, effects.sources))
    for index, origin in effects.origins:
        note_origin(origin, results[index])
    if pass_:
        for address, buffer in zip(addresses, buffers, strict=True):
            pass_.cells.write(address, buffer)
    if effects.in_test_mode and mode_warning.may_warn():
        for index in effects.in_test_mode:
            mode_warning.training_or_warn(call.layers[index])
    return output


def _attempt(f: Callable[..., Any], layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The output of a call, run as a program, or `_DECLINED` if it must run as Python."""
    if target.platform():
        # Only the outermost call becomes an inner program. That would fix a float that is given.
        has_floats = any(isinstance(x, float | np.floating) for x in (*args, *kwargs.values()))
        is_worth_it = not (WARNINGS_RAISE.get() or has_floats)
    else:
        is_worth_it = not under_transform() or mode_warning.only_under_gradient()
    if not is_worth_it or conditions.is_debugging():
        return _DECLINED
    call = Signature() if layer is None else Signature.of_layer(layer)
    if call is None or call.long_series:
        return _DECLINED
    if not (all(map(call.add_argument, args)) and (not kwargs or call.add_argument(kwargs))):
        return _DECLINED
    call.structure += len(args), *map(call.given.index, call.given)
    pass_, *others = call.passes or [None]
    if others or (pass_ and (pass_.watcher or not pass_.in_reach())):
        return _DECLINED
    if len(call.arrays) == len(call.homes):  # the data is numbers, which would become constants
        return _DECLINED
    program = _program(f, layer, (args, kwargs), call, pass_)
    return _run(program, call, pass_) if program else _DECLINED


def call_function(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`f(*args, **kwargs)`, for a function of this package that reads only its arguments."""
    output = _attempt(f, None, args, kwargs)
    return f(*args, **kwargs) if output is _DECLINED else output


def compiled(method: _F) -> _F:
    """Compile the plain calls of a built-in layer's `__call__`, which reads only its arguments."""

    @functools.wraps(method)
    def call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = _attempt(method, layer, args, kwargs)
        return method(layer, *args, **kwargs) if output is _DECLINED else output

    return cast(_F, call)


def compiled_loss(function: _F) -> _F:
    """Compile a loss's plain calls, and make its errors start with its name."""

    @functools.wraps(function)
    def located(*args: Any, **kwargs: Any) -> Any:
        try:
            return call_function(function, *args, **kwargs)
        except Exception as error:
            if clash := device_clash(error, prediction=args[:1], target=(args[1:], kwargs)):
                set_place(clash, None, "", function.__name__)
                raise clash from None
            if isinstance(error, FluxlikeError) and place_of(error) is None:
                set_place(error, None, "", function.__name__)
            raise

    return cast(_F, located)
