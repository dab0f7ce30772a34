"""The one mechanism that carries a pass into a JAX transform, and its effects back out."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from fluxlike.core.pass_state import Address, open_passes


class Effects(NamedTuple):
    """The buffer writes and log entries made inside a transform, as a pytree to return from it."""

    writes: dict  # by pass and cell
    log: dict  # by pass, topic and occurrence


class Crossing:
    """A bridge that takes the open passes into a JAX transform, and their effects back out.

    Run the transform's body in `entered`, and then `commit` outside it. If the crossing is
    `indexed`, as for a map or a loop, each index gets keys of its own.
    """

    def __init__(self, *, indexed: bool = False) -> None:
        self.passes = [pass_ for pass_ in open_passes() if pass_.in_reach()]
        self._keys = {p: p.draw() for p in self.passes if indexed and p.key is not None}

    @contextlib.contextmanager
    def entered(self, index: Any = None, carried: dict | None = None) -> Iterator[Effects]:
        """The effects are filled in at the block's end, and the passes are as they were before.

        A loop hands in the buffers that it has `carried`, each with whether a step wrote it.
        """
        # JAX would sort the keys of plain dicts.
        effects = Effects(collections.OrderedDict(), collections.OrderedDict())
        saved = [(p.trace, p.key, p.draws, p.cells.writes, len(p.log)) for p in self.passes]
        try:
            for pass_ in self.passes:
                pass_.trace, pass_.cells.writes = get_opaque_trace_state(), dict(pass_.cells.writes)
            for pass_, key in self._keys.items():
                pass_.key, pass_.draws = jax.random.fold_in(key, index), itertools.count(1)
            for (pass_, cell), (value, written) in (carried or {}).items():
                pass_.cells.write(Address(cell), value, written)
            starts = [(pass_.cells.time, len(pass_.log)) for pass_ in self.passes]
            yield effects
            for pass_, (time, length) in zip(self.passes, starts, strict=True):
                for cell, writes in pass_.cells.writes.items():
                    if writes[-1].time > time:
                        effects.writes[pass_, cell] = writes[-1].value
                occurrences: Any = collections.defaultdict(itertools.count)
                for topic, value in pass_.log[length:]:
                    effects.log[pass_, topic, next(occurrences[topic])] = value
        finally:
            for pass_, state in zip(self.passes, saved, strict=True):
                pass_.trace, pass_.key, pass_.draws, pass_.cells.writes, length = state
                del pass_.log[length:]

    def commit(self, effects: Effects) -> None:
        for (pass_, cell), value in effects.writes.items():
            pass_.cells.write(Address(cell), value)
        for (pass_, topic, _), value in effects.log.items():
            pass_.log.append((topic, value))
