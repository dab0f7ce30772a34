"""One pass over a model: its mode and keys, and its two effects, buffer writes and a log."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from fluxlike.core.errors import TrainingError

# Which passes are open on this thread. The mode is never read from here, only from the layers.
_OPEN: contextvars.ContextVar[tuple["Pass", ...]] = contextvars.ContextVar("passes", default=())


@functools.cache
def _eager() -> Any:
    with jax.core.eval_context():
        return get_opaque_trace_state()


def under_transform() -> bool:
    """Whether the caller runs under `jit`, `grad`, `vmap` or another JAX transform."""
    return get_opaque_trace_state() != _eager()


def open_passes() -> list["Pass"]:
    return [pass_ for pass_ in _OPEN.get() if pass_.is_open]


class Address(NamedTuple):
    """The place of an array in a pass: a cell, or for a member of a stacked layer a row of one."""

    cell: Hashable
    row: tuple[int, ...] = ()


class Write(NamedTuple):
    """One value that a cell was given, and when."""

    time: int
    value: Any
    happened: Any = True  # in a loop it is traced: an earlier step may or may not have written


class Cells:
    """The arrays of a pass. Each cell holds its latest write, and any uncertain ones after it."""

    def __init__(self, arrays: Sequence[Any], writable: Iterable[Hashable]) -> None:
        self.writes: dict[Hashable, tuple[Write, ...]] = {
            index: (Write(0, array),) for index, array in enumerate(arrays)
        }
        self.writable = set(writable)
        self.time = 0

    def type_of(self, address: Address) -> jax.ShapeDtypeStruct:
        value = self.writes[address.cell][0].value
        return jax.ShapeDtypeStruct(value.shape[len(address.row) :], value.dtype)

    def read(self, address: Address, own: Any = None, since: float = -1) -> Any:
        """The latest value. A copy's `own` stands, unless one of its shape was written `since`."""
        for time, value, happened in self.writes.get(address.cell, ()):
            if time > since and (own is None or own.shape == self.type_of(address).shape):
                value = value[address.row] if address.row else value
                if own is not None and value.dtype != own.dtype:
                    value = value.astype(own.dtype)
                own = value if happened is True else jax.lax.select(happened, value, own)
        return own

    def write(self, address: Address, value: jax.Array, happened: Any = True) -> None:
        if address.row:
            value = jnp.asarray(self.read(Address(address.cell))).at[address.row].set(value)
        self.time += 1
        earlier = () if happened is True else self.writes[address.cell]
        self.writes[address.cell] = (*earlier, Write(self.time, value, happened))


@dataclasses.dataclass(frozen=True)
class Topic:
    """The label of an entry in a pass's log: a recorded value, a check or an output, and whose."""

    kind: str
    name: Hashable = None
    path: str = ""
    detail: Any = dataclasses.field(default=None, compare=False)


Log = list[tuple[Topic, Any]]


class Pass:
    """One run of a function over a private copy of a model. Layers hold it as static data."""

    def __init__(self, training: bool, key: jax.Array | None, cells: Cells) -> None:
        self.training, self.key, self.cells = training, key, cells
        self.draws: Iterator[Any] = itertools.count(1)
        self.log: Log = []
        self.watcher: Callable[..., None] | None = None
        self.trace: Any = None  # the one JAX trace on which it can take values
        self.is_open = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self.trace, self.is_open = get_opaque_trace_state(), True
        token = _OPEN.set((*_OPEN.get(), self))
        try:
            yield
        finally:
            _OPEN.reset(token)
            self.is_open = False
            # JAX's caches may keep the pass, so it lets go of its arrays.
            self.key, self.trace, self.cells, self.log = None, None, Cells((), ()), []

    def in_reach(self) -> bool:
        """Whether the caller is on the pass's own JAX trace, and not under a transform in it."""
        return get_opaque_trace_state() == self.trace

    def check_reach(self, action: str) -> None:
        if not self.in_reach():
            raise TrainingError(
                f"{action} was called under a JAX transform (scan, vmap, checkpoint, jit or grad) "
                "opened inside the pass, or in another thread, where it would repeat a random mask "
                "or lose a value. Use fluxlike.vmap, fluxlike.scan, Remat, Recurrence or "
                "fluxlike.gradient instead, on the pass's own thread, and jit around the pass"
            )

    def draw(self) -> jax.Array:
        self.check_reach("rng()")
        if self.key is None:
            raise TrainingError(
                "a random key is needed, and the pass was given none. "
                "Call it as in_training(f)(model, ..., key=jax.random.key(0))"
            )
        return jax.random.fold_in(self.key, next(self.draws))

    def __repr__(self) -> str:
        return "<a pass>"


@dataclasses.dataclass(frozen=True)
class Scope:
    """A layer's place in a pass, with the address of each of its own arrays."""

    pass_: Pass
    path: str
    addresses: tuple[tuple[str, Address], ...]
    row: tuple = ()  # which member of stacked layers it is
    # A gradient has its model's scope, so that the two combine, but takes none of its writes.
    follows: bool = dataclasses.field(default=True, compare=False)

    def moved(self, move: Callable[[Address], Address]) -> "Scope":
        addresses = tuple((path, move(address)) for path, address in self.addresses)
        return dataclasses.replace(self, addresses=addresses)
