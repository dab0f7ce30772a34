"""Traced programs, told apart by what they compute and not by the Python that made them."""

import collections
import hashlib
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

from fluxlike.compiling.outside import OutsideValues
from fluxlike.core.arrays import is_key, is_traced
from fluxlike.core.blueprint import flatten_layer, unflatten_layer
from fluxlike.core.errors import warn
from fluxlike.core.layer import Layer
from fluxlike.passes.run import SECOND_TRACE
from fluxlike.runtime.tuning import Options, known_options

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_SMALL_BYTES = 1 << 20
_ALIVE: weakref.WeakValueDictionary[tuple, "Program"] = weakref.WeakValueDictionary()
_RECENT: collections.deque["Program"] = collections.deque(maxlen=32)  # and with small constants
_NOISY = 4  # the compilation at which shapes are taken to be changing by mistake


def _bytes(value: Any) -> bytes:
    if is_traced(value):
        return str(id(value)).encode()
    if hasattr(value, "dtype") and is_key(value):
        value = jax.random.key_data(value)
    return np.asarray(jax.device_get(value[...] if isinstance(value, jax.Ref) else value)).tobytes()


class Trace:
    """What `f(*args)` computes now. Two traces with one `digest` compute the same."""

    def __init__(self, f: Callable[..., Any], *args: Any) -> None:
        treedef: Any
        leaves, treedef = jax.tree.flatten(args)
        # A new function each time, so that JAX cannot answer from its cache.
        flat = jax.make_jaxpr(lambda *xs: f(*treedef.unflatten(xs)), return_shape=True)
        self.jaxpr, outputs = flat(*leaves)
        self.outputs: Any = jax.tree.structure(outputs)
        self.size, self.calls_back = 0, False
        self._digests: dict[int, str] = {}  # by id, since equal layers call one inner program
        self.digest = self._digest(self.jaxpr)

    def _digest(self, program: Jaxpr | ClosedJaxpr) -> str:
        if id(program) not in self._digests:
            digest = hashlib.sha256()
            for piece in self._operations(program):
                if isinstance(piece, bytes):
                    self.size += len(piece)
                else:
                    self.calls_back |= piece.endswith("callback")
                digest.update(piece if isinstance(piece, bytes) else f"{piece};".encode())
            self._digests[id(program)] = digest.hexdigest()
        return self._digests[id(program)]

    def _operations(self, program: Any) -> Iterator[str | bytes]:
        """A program, piece by piece. Constants come as bytes."""
        yield from map(_bytes, getattr(program, "consts", ()))
        jaxpr, numbers = getattr(program, "jaxpr", program), dict[int, int]()

        def name(var: Any) -> str | bytes:
            if isinstance(var, Literal):
                return _bytes(var.val)
            return f"{numbers.setdefault(id(var), len(numbers))}{getattr(var.aval, 'shape', '')}"

        yield from (f"{name(var)!s}{var.aval}" for var in (*jaxpr.constvars, *jaxpr.invars))
        for equation in jaxpr.eqns:
            if SECOND_TRACE in str(equation.source_info.name_stack):
                continue
            yield equation.primitive.name
            yield from map(name, (*equation.invars, *equation.outvars))
            yield from self._parameter(list(equation.params.values()))
        yield from map(name, jaxpr.outvars)

    def _parameter(self, value: Any) -> Iterator[str | bytes]:
        if isinstance(value, tuple | list):
            for item in value:
                yield from self._parameter(item)
        elif isinstance(value, Jaxpr | ClosedJaxpr):
            yield self._digest(value)
        elif isinstance(value, np.ndarray | jax.Array):
            yield _bytes(value)
        else:  # a function here is a rule for a derivative, or a callback
            yield type(value).__name__ if callable(value) else _ADDRESS.sub("", repr(value))


def repeats(trace: Trace, f: Callable[..., Any], *args: Any) -> bool:
    """Whether a second trace equals the first. If not, there is a warning."""
    if same := Trace(f, *args).digest == trace.digest:
        return same
    warn(
        "the code gives other values each time that it runs, as np.random and random do, but it "
        "is compiled, so one draw would be used for ever. Draw from jax.random with model.rng(), "
        "or draw in a DataLoader's transform"
    )
    return same


class Program:
    """A compiled trace, shared by all who make an equal one."""

    def __init__(self, trace: Trace, options: Options) -> None:
        self.run = jax.jit(
            jaxpr_as_fun(trace.jaxpr), compiler_options=known_options(options) or None
        )


def compiled(f: Callable[..., Any], *args: Any, options: Options = ()) -> Callable[..., Any]:
    """`f` as it is now, for arguments like these. It is traced, but compiled only if it is new."""
    trace = Trace(f, *args)
    program, outputs = _ALIVE.get((trace.digest, options)), trace.outputs
    if program is None:
        program = Program(trace, options)
        # A digest cannot tell callbacks apart, and a tracer must not be kept.
        shareable = not trace.calls_back and not is_traced(*trace.jaxpr.consts)
        if repeats(trace, f, *args) and shareable:
            _ALIVE[trace.digest, options] = program
            _RECENT.extend([program] if trace.size < _SMALL_BYTES else [])
    return lambda *args: outputs.unflatten(program.run(*jax.tree.leaves(args)))


def signature(args: Any) -> tuple:
    """All that a trace depends on in its arguments, and in JAX's settings."""
    leaves, treedef = jax.tree.flatten(args)
    config: Any = jax.config
    settings = config.jax_default_matmul_precision, config.jax_enable_x64
    return treedef, settings, *map(jax.typeof, leaves)


class Compilations:
    """A count of the programs for new kinds of input, which warns once if there are many."""

    def __init__(self) -> None:
        self._seen: list[str] = []

    def note(self, inputs: Any) -> None:
        types = jax.tree.map(lambda x: jax.typeof(x).str_short(), inputs)
        if (text := f"{types!r:.200}".replace("'", "")) in self._seen:
            return
        self._seen.append(text)
        if len(self._seen) == _NOISY:
            warn(
                f"this is compiled a fourth time, because the input changed from {self._seen[-2]} "
                f"to {text}. Pad to a few shapes, as batchseq(..., lengths=) does"
            )


class _ProgramCache:
    """The programs of one built model, and of its trained versions. They go when it does."""

    def __init__(self, model: Layer) -> None:
        self.programs: dict[tuple, Callable[..., Any]] = {}
        self.outside, self.compilations = OutsideValues(model), Compilations()


_CACHES: dict[int, _ProgramCache] = {}  # by the id of the model's blueprint


def _cache_of(model: Layer) -> _ProgramCache:
    blueprint = flatten_layer(model)[1]
    if id(blueprint) not in _CACHES:
        weakref.finalize(blueprint, _CACHES.pop, id(blueprint), None)
    elif not _CACHES[id(blueprint)].outside.changed():
        return _CACHES[id(blueprint)]
    _CACHES[id(blueprint)] = _ProgramCache(model)
    return _CACHES[id(blueprint)]


def run_compiled(
    f: Callable[..., Any], model: Layer, *args: Any, noted: Any = (), options: Options = ()
) -> Any:
    """`f(model, *args)`, by a program that is kept with the model. Equal `f`s share theirs.

    There is a warning if the shapes of the `noted` arrays keep changing. `options` are the
    compiler's.
    """
    (children, blueprint), cache = flatten_layer(model), _cache_of(model)

    def call(children: tuple, *args: Any) -> Any:
        return f(unflatten_layer(type(model), blueprint, children), *args)

    if (kind := (f, signature((children, args)))) not in cache.programs:
        cache.programs[kind] = compiled(call, children, *args, options=options)
        cache.outside = OutsideValues(model)  # tracing may itself have counted or logged something
        if noted:
            cache.compilations.note(noted)
    return cache.programs[kind](children, *args)
