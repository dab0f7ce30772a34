"""`Predictor`: a snapshot of a model, compiled to answer one request soon."""

import enum
import inspect
import numbers
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluxlike.compiling import conditions, programs
from fluxlike.compiling.functions import placed, repeatable
from fluxlike.compiling.identity import Identity
from fluxlike.compiling.trace import Trace
from fluxlike.core.arrays import committed_devices, is_key, narrow
from fluxlike.core.errors import InputError, InputTypeError, public
from fluxlike.core.layer import Layer
from fluxlike.core.names import name_of
from fluxlike.core.pass_state import open_passes
from fluxlike.core.paths import Form, flatten
from fluxlike.core.tree import split, statics
from fluxlike.data.batches import arguments
from fluxlike.inference.fold_norms import folded
from fluxlike.inference.predict import as_layer, predict
from fluxlike.inputs.convert import with_data_as_arrays
from fluxlike.passes.run import checked_pass
from fluxlike.runtime import target, transfer, tuning
from fluxlike.runtime.seeding import checked_key, raw_key

_CONSTANT_BYTES = 128 << 20  # every program holds its own copy of constants, and compiles them
_MOST_PROGRAMS = 32
_UNUSED_KEY = np.zeros(2, np.uint32)
_ONE_INPUT = flatten(((np.zeros(()),), {}), tie=False)[1]
_CONSTANT = str | bytes | numbers.Number | np.generic | np.dtype | enum.Enum | type | None


def _refuse_changeable(request: tuple) -> None:
    """A request's settings are compiled in, so a change inside one would go unseen."""
    for _, value in statics(split(request)[0]):
        if not (isinstance(value, _CONSTANT) or inspect.isroutine(value) or name_of(value)):
            raise InputTypeError(
                f"a Predictor cannot tell when a {type(value).__name__} changes. Pass its values "
                "themselves, or in a dict or a dataclass"
            )


class _CompiledRequest:
    """A model compiled for one kind of request: a `Form` of its inputs and keywords."""

    def __init__(self, model: Layer, device: jax.Device, request: Form, inputs: list) -> None:
        _refuse_changeable(request.build(inputs))
        self._model, self._request, self._device = model, request, device
        place = jax.sharding.make_single_device_sharding(device)
        self._types = [conditions.type_of(x, place) for x in inputs]
        self._trace = trace = repeatable(lambda: self._traced(model))
        arrays = jax.tree.leaves(model)
        is_constant = sum(x.nbytes for x in arrays) <= _CONSTANT_BYTES
        if is_constant and request.build(inputs)[1].get("mask") is None:
            arrays = jax.tree.leaves(simpler := folded(model))
            trace = trace if len(arrays) == len(jax.tree.leaves(model)) else self._traced(simpler)
        constants = [x if is_key(x) else jax.device_get(x) for x in arrays if is_constant]
        self._weights = (
            placed(trace.constants, arrays or self._types),
            [] if is_constant else arrays,
        )

        def forward(weights: tuple, key_data: Any, inputs: list) -> list:
            own = weights[1] or [*map(jnp.asarray, constants)]
            return jax.tree.leaves(trace.evaluate(weights[0], own, key_data, inputs))

        def compiled(**options: Any) -> Callable[..., tuple]:
            identity = None if is_constant else Identity.of("serve", trace.identity)
            args = self._weights, _UNUSED_KEY, self._types
            run = programs.program(identity, forward, *args, **options).ready()
            jax.block_until_ready(run(self._weights, _UNUSED_KEY, inputs))
            return run

        options = tuning.serving(device, trace.jaxpr, sum(x.size for x in arrays))
        try:
            self._run = compiled(out_shardings=transfer.result_place(device), options=options)
        except jax.errors.JaxRuntimeError:
            # XLA refuses those settings for this program. Or it came from a cache, with a kernel of
            # cuDNN's whose very first run cannot be inside a CUDA graph.
            self._run = compiled(out_shardings=place)

    def _traced(self, model: Layer) -> Trace:
        with target.patient():
            return Trace(self._forward, model, _UNUSED_KEY, self._types, device=self._device)

    def check_current(self) -> None:
        """Refuse to go on if the Python would now give this request another answer."""
        if not self._traced(self._model).equals(self._trace):
            raise InputError(
                "the model's code, or a value that it reads from outside, has changed since this "
                "Predictor first ran, and it would answer a new shape otherwise than the earlier "
                "ones. Make a new Predictor"
            )

    def _forward(self, model: Layer, key_data: Any, inputs: list) -> tuple:
        args, keywords = self._request.build(inputs)

        def call(copy: Any) -> Any:
            output = copy(*args, **keywords)
            self._draws = next(open_passes()[-1].draws) > 1
            return output

        output, _, answers = checked_pass(call, model, checked_key(key_data), training=False)
        return output, answers.all_quiet()

    def __call__(self, inputs: list, key: Any) -> Any:
        key_data = jax.device_get(raw_key(key)) if self._draws else _UNUSED_KEY
        results = self._run(self._weights, key_data, inputs)
        # Copies are the caller's to change, and hold no page-locked memory. `device_get` would
        # be a quarter of a small request's time.
        with jax.transfer_guard_device_to_host("allow"):
            output, quiet = self._trace.outputs.unflatten(map(np.array, results))
        if quiet is not None and not quiet:
            self._forward(self._model, key_data, inputs)  # raises or warns, with the values at hand
        return output


class Predictor:
    """A snapshot of a model in test mode, compiled for latency. It takes and gives NumPy arrays.

    The first call with each shape compiles, and the latest 32 programs are kept. Weights of up to
    128 MiB in all become constants, and a float32 `BatchNorm` that follows a `Dense` or a
    convolution in a `Chain` of built-in layers is folded into it. So results equal the model's up
    to rounding. Your own layers run only while they are compiled: if their code or what it reads
    changes, earlier shapes keep their answers and a new one raises. Checks on values still raise,
    and several threads may call it at once.

    Args:
        model: A layer, a method of one, or a function, on the device where it is to run. A function
            gets its layers through `functools.partial`.

    Examples:
        >>> predictor = fl.Predictor(fl.Dense(3, 2, init=fl.ones))
        >>> predictor(np.ones((1, 3)))
        array([[3., 3.]], dtype=float32)
    """

    @public
    def __init__(self, model: Callable[..., Any]) -> None:
        arrays, form = transfer.concrete(as_layer(model), "serve", split=True)
        devices = committed_devices(arrays) or jnp.zeros(()).devices()
        self._device = next(iter(devices)) if len(devices) == 1 else None
        if self._device:
            arrays = [narrow(x) if isinstance(x, np.ndarray) else x for x in arrays]
            arrays = transfer.send(arrays, self._device)
        self._model = form.build(arrays)
        self._programs: dict[tuple, _CompiledRequest] = {}
        self._lock = threading.Lock()

    @public
    def __call__(self, x: Any, *more: Any, key: jax.Array | None = None, **keywords: Any) -> Any:
        """Answer one request, and wait for the result.

        Args:
            x: One input, or a tuple of several, in the shapes that the model takes.
            *more: Further inputs, as in a call of the model.
            key: A JAX random key for layers that draw in test mode. None draws from the stream that
                `seed` sets.
            **keywords: For the model, such as `mask=`.

        Returns:
            The model's output, with NumPy arrays for JAX's. They are yours to change.
        """
        if more:
            x = (x, *more)
        if self._device is None or not jax.sharding.get_abstract_mesh().empty:
            output = predict(self._model, x, key=key, **keywords)
            return jax.tree.map(np.array, jax.device_get(output))
        if type(x) is np.ndarray and x.dtype.kind in "biuf" and not keywords:
            inputs, request = [narrow(x, "the input")], _ONE_INPUT
        else:
            args = arguments(
                x if isinstance(x, tuple) else (x,), copy=False, mask=keywords.get("mask")
            )
            inputs, request = flatten((args, with_data_as_arrays(keywords)), tie=False)
            inputs = [self._placed(array) for array in inputs]
        kind = request, *((array.shape, array.dtype) for array in inputs)
        return (self._programs.get(kind) or self._compile(kind, inputs))(inputs, key)

    def _placed(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return narrow(array, "the input")
        return jax.device_put(array, self._device)

    def _compile(self, kind: tuple, inputs: list) -> _CompiledRequest:
        with self._lock:
            if kind not in self._programs:
                for earlier in list(self._programs.values())[-1:]:
                    earlier.check_current()
                self._programs[kind] = _CompiledRequest(self._model, self._device, kind[0], inputs)
            if len(self._programs) > _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            return self._programs[kind]

    def __reduce__(self) -> tuple:
        return Predictor, (self._model,)
