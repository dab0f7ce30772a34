"""Running any function as a compiled program that follows changes in its Python."""

from collections.abc import Callable
from typing import Any

import jax

from fluxlike.compiling import conditions, programs
from fluxlike.compiling.recent import Recent
from fluxlike.compiling.signature import Signature
from fluxlike.compiling.trace import Trace
from fluxlike.core.layer import Layer
from fluxlike.core.pass_state import under_transform
from fluxlike.passes.mode_warning import only_under_gradient
from fluxlike.runtime import tuning

_REPEATING: Recent[bool] = Recent(1024)  # the traces, with no constants, that have repeated
_BUILT_IN: Recent["Compiled"] = Recent(256)


def repeatable(make: Callable[[], Trace]) -> Trace:
    """The trace that `make` gives, after checking that a second one equals it.

    That refuses code which draws from `np.random`. A trace that has passed before, and has no
    constants or callbacks, is made only once.
    """
    trace = make()
    if trace.constants or trace.identity.callbacks or not _REPEATING.find(trace.identity.digest):
        trace.check_repeats(make())
        _REPEATING.get(trace.identity.digest, lambda: True)
    return trace


class Compiled:
    """A trace with its program, to be called with arguments like those that it was traced on."""

    def __init__(self, trace: Trace, *args: Any, **options: Any) -> None:
        def flat(constants: list, leaves: list) -> list:
            return jax.tree.leaves(trace.evaluate(constants, leaves))

        self._constants, self._outputs = trace.constants, trace.outputs
        leaves = jax.tree.leaves(args)
        if under_transform():
            # An identity speaks for a custom rule's first derivative, and no further.
            known = trace.identity
            is_shared = known.is_whole and (only_under_gradient() or not known.has_rules)
            args = trace.constants, leaves
            self._run = programs.transformable(known, flat, *args) if is_shared else flat
            return
        self._constants = placed(trace.constants, leaves)
        self._run = programs.program(trace.identity, flat, self._constants, leaves, **options)

    def __call__(self, *args: Any) -> Any:
        return self._outputs.unflatten(self._run(self._constants, jax.tree.leaves(args)))


def placed(constants: list, beside: list) -> list:
    """A trace's constants, moved once to where the arrays `beside` them are."""
    place = next(filter(None, map(conditions.sharding_of, beside)), None) if constants else None
    if isinstance(place, jax.sharding.NamedSharding):
        place = place.update(spec=jax.P())

    def one(x: Any) -> Any:
        own = conditions.sharding_of(x)
        is_there = own and (place is None or own.device_set == place.device_set)
        return x if isinstance(x, jax.Ref) or is_there else jax.device_put(x, place)

    return [*map(one, constants)]


def run_traced(f: Callable[..., Any], *args: Any, every_float: bool = False, **jit: Any) -> Any:
    """`f(*args)`, traced now, and compiled only if it computes something new."""
    trace = Trace(f, *args, device=None, derivatives=under_transform(), every_float=every_float)
    return Compiled(trace, *args, **jit)(*args)


def for_model(
    f: Callable[..., Any], model: Layer, *args: Any, options: tuning.Compiler | None = None
) -> Compiled:
    """The program for `f(model, *args)`, with the model's code as it is now.

    `f` must be this package's own, since it is part of the cache's key: equal ones must do the
    same. A model of built-in parts reads nothing from outside, so it is traced only the first time.
    """

    def make() -> Compiled:
        device = conditions.devices_of(jax.tree.leaves((model, args)))[0]
        types = jax.tree.map(conditions.type_of, args)

        def trace() -> Trace:
            return Trace(f, model, *types, device=device)

        found = trace() if is_built_in else repeatable(trace)
        return Compiled(found, model, *args, options=options or tuning.quick(device))

    signature = Signature.of_layer(model)
    is_built_in = signature is not None and getattr(f, "is_built_in", True)
    if signature is None or not is_built_in or conditions.is_debugging():
        return make()
    key = f, options, conditions.kind_of(args), *signature.numbers, *signature.structure
    return _BUILT_IN.get(key, make)
