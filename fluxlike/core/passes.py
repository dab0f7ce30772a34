"""The state of one pass over a model: its mode, its random keys and its new buffers."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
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


def inside_training() -> bool:
    """Whether some model's training pass is open."""
    return any(run.training for run in _OPEN.get())


@dataclasses.dataclass(eq=False, repr=False)
class Pass:
    """One run of a function over a private copy of a model."""

    training: bool
    key: jax.Array | None
    arrays: Sequence[Any]  # the model's unique arrays as the pass found them
    slots: dict[str, int]  # the index in `arrays` for each path
    writable: frozenset[int]
    updates: dict[int, tuple[int, jax.Array]] = dataclasses.field(default_factory=dict)
    clock: int = 0  # counts updates; a copy of a layer takes those that are younger than itself
    draws: int = 0
    trace: Any = None
    is_open: bool = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self.trace, self.is_open = get_opaque_trace_state(), True
        token = _OPEN.set((*_OPEN.get(), self))
        try:
            yield
        finally:
            _OPEN.reset(token)
            # JAX's caches may keep the pass as static data, so it lets go of its arrays.
            self.is_open, self.key, self.trace, self.arrays, self.updates = (
                False,
                None,
                None,
                (),
                {},
            )

    def check_trace(self, action: str) -> None:
        if get_opaque_trace_state() != self.trace:
            raise TrainingError(
                f"{action} was called under a JAX transform (scan, vmap, checkpoint, jit or grad) "
                "opened inside the pass, where it would repeat a random mask or lose an update. "
                "Use Remat, Recurrence or fluxlike.gradient instead, or call a nested "
                "in_training there with its own key and adopt its model with self.update(child=new)"
            )

    def draw(self) -> jax.Array:
        self.check_trace("rng()")
        if self.key is None:
            raise TrainingError(
                "a random key is needed, and the pass was given none. "
                "Call it as in_training(f)(model, ..., key=jax.random.key(0))"
            )
        self.draws += 1
        return jax.random.fold_in(self.key, self.draws)

    def current(self, index: int) -> jax.Array:
        return self.updates[index][1] if index in self.updates else self.arrays[index]

    def write(self, index: int, value: jax.Array) -> None:
        self.clock += 1
        self.updates[index] = self.clock, value

    def __repr__(self) -> str:
        return "<a pass: to combine its copy with another model, use fluxlike.fmap(f, a, b)>"


class Scope(NamedTuple):
    """A layer's place in a pass."""

    run: Pass
    path: str


Buffers = list[dict[int, jax.Array]]


class Bridge:
    """Carries the open passes into a JAX transform, and their new buffers back out of it."""

    def __init__(self) -> None:
        here = get_opaque_trace_state()
        self._runs = [run for run in _OPEN.get() if run.trace == here]

    def buffers(self, scopes: Sequence[Scope | None]) -> Buffers:
        """The buffers beneath some layers, as a loop must carry them."""
        found: Buffers = []
        for run in self._runs:
            prefixes = tuple(f"{s.path}.".lstrip(".") for s in scopes if s and s.run is run)
            beneath = {index for path, index in run.slots.items() if path.startswith(prefixes)}
            found.append({index: run.current(index) for index in beneath & run.writable})
        return found

    def call(
        self, f: Callable[[], Any], carried: Buffers | None = None, step: jax.Array | None = None
    ) -> tuple[Any, Buffers]:
        """Run `f` inside the transform. A loop passes its `carried` buffers and its `step`."""
        saved = [(run.trace, run.key, run.updates) for run in self._runs]
        for run in self._runs:
            run.trace, run.updates = get_opaque_trace_state(), dict(run.updates)
            if step is not None and run.key is not None:
                # Draws count from 1, so stream 0 is free for loops.
                run.key = jax.random.fold_in(jax.random.fold_in(run.key, 0), step)
        starts = [run.clock for run in self._runs]
        try:
            self.commit(carried or [{} for _ in self._runs])
            return f(), [
                {index: value for index, (time, value) in run.updates.items() if time > start}
                for run, start in zip(self._runs, starts, strict=True)
            ]
        finally:
            for run, state in zip(self._runs, saved, strict=True):
                run.trace, run.key, run.updates = state

    def commit(self, buffers: Buffers) -> None:
        """Record what came out of the transform."""
        for run, values in zip(self._runs, buffers, strict=True):
            for index, value in values.items():
                run.write(index, value)
