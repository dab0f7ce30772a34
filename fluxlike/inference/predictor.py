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

from fluxlike.core.arrays import committed_devices, is_key, narrow
from fluxlike.core.errors import InputTypeError, public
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
from fluxlike.runtime import transfer
from fluxlike.runtime.seeding import checked_key, raw_key
from fluxlike.runtime.tuning import serving_options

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
        self._model, self._request = model, request
        arrays, form = flatten(model)
        self._is_constant = sum(array.nbytes for array in arrays) <= _CONSTANT_BYTES
        if self._is_constant and request.build(inputs)[1].get("mask") is None:
            jax.eval_shape(self._forward, model, _UNUSED_KEY, inputs)  # for the norms' errors
            arrays, form = flatten(folded(model))
        self._weights = [] if self._is_constant else arrays
        constants = [x if is_key(x) else jax.device_get(x) for x in arrays if self._is_constant]

        def forward(weights: list, key_data: Any, inputs: list) -> tuple:
            model = form.build(weights or map(jnp.asarray, constants))
            return self._forward(model, key_data, inputs)

        def compiled(**options: Any) -> Callable[..., tuple]:
            run = jax.jit(forward, **options)
            jax.block_until_ready(run(self._weights, _UNUSED_KEY, inputs))
            return run

        jaxpr = jax.jit(forward).trace(self._weights, _UNUSED_KEY, inputs).jaxpr
        options = serving_options(device, jaxpr, sum(array.size for array in arrays))
        try:
            place = transfer.result_place(device)
            self._run = compiled(out_shardings=place, compiler_options=options or None)
        except jax.errors.JaxRuntimeError:
            # XLA refuses those settings for this program. Or it came from the compilation cache,
            # with a kernel of cuDNN's whose very first run cannot be inside a CUDA graph.
            self._run = compiled(out_shardings=jax.sharding.make_single_device_sharding(device))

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
            output, quiet = jax.tree.map(np.array, results)
        if quiet is not None and not quiet:
            self._forward(self._model, key_data, inputs)  # raises or warns, with the values at hand
        return output


class Predictor:
    """A snapshot of a model in test mode, compiled for latency. It takes and gives NumPy arrays.

    The first call with each shape compiles, and the latest 32 programs are kept. Weights of up to
    128 MiB in all become constants, and a float32 `BatchNorm` that follows a `Dense` or a
    convolution in a `Chain` of built-in layers is folded into it. So results equal the model's up
    to rounding. Your own layers run only while they are compiled. Checks on values still raise,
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
    def __call__(self, x: Any, *, key: jax.Array | None = None, **keywords: Any) -> Any:
        """Answer one request, and wait for the result.

        Args:
            x: One input, or a tuple of several, in the shapes that the model takes.
            key: A JAX random key for layers that draw in test mode. None draws from the stream that
                `seed` sets.
            **keywords: For the model, such as `mask=`.

        Returns:
            The model's output, with NumPy arrays for JAX's. They are yours to change.
        """
        if self._device is None or not jax.sharding.get_abstract_mesh().empty:
            output = predict(self._model, x, key=key, **keywords)
            return jax.tree.map(np.array, jax.device_get(output))
        if type(x) is np.ndarray and x.dtype.kind in "biuf" and not keywords:
            inputs, request = [narrow(x, "the input")], _ONE_INPUT
        else:
            args = arguments(x if isinstance(x, tuple) else (x,), copy=False)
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
                self._programs[kind] = _CompiledRequest(self._model, self._device, kind[0], inputs)
            if len(self._programs) > _MOST_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            return self._programs[kind]

    def __reduce__(self) -> tuple:
        return Predictor, (self._model,)
