"""Owning a run's arrays on the devices, where each step overwrites them."""

import collections
import itertools
import threading
from typing import Any

import jax
import jax.numpy as jnp

from fluxlike.compiling import programs
from fluxlike.compiling.identity import Identity
from fluxlike.distributed.placement import Placement
from fluxlike.runtime import tuning
from fluxlike.training.interrupt import uninterrupted
from fluxlike.training.step import State


def _strong(x: jax.Array) -> jax.Array:
    # A weak type would become a strong one in the first step, and so need a second program.
    return jax.lax.convert_element_type(x, x.dtype) if jax.typeof(x).weak_type else x


def _copies(tree: Any) -> Any:
    return jax.device_put(tree, jax.tree.map(lambda x: x.sharding, tree), may_alias=False)


def types_of(state: State, layout: State) -> State:
    return jax.tree.map(
        lambda x, y: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=y), state, layout
    )


class Store:
    """A private copy of a `State`, in which arrays of up to `packed_size` values share buffers."""

    def __init__(self, state: State, layout: State, placement: Placement, packed_size: int) -> None:
        self.types, self.layout, self._placement = types_of(state, layout), layout, placement
        self.packed_size, self.packing = packed_size, tuning.Packing(state, packed_size)
        self.identity = Identity.of(self.packing.groups, [len(jax.tree.leaves(x)) for x in state])
        shardings = jax.tree.leaves(layout)
        self.shardings = [shardings[group[0]] for group in self.packing.groups]
        self._is_packed = len(self.shardings) < len(shardings)
        self._lock = threading.RLock()  # another thread must not copy buffers that were donated
        self._unpackers: dict[str, programs.Program] = {}
        # One item: the state's buffers, and after a step its other results too.
        self._latest: collections.deque[tuple] = collections.deque(maxlen=1)
        self.load(state)

    @property
    def buffers(self) -> list[jax.Array]:
        return self._latest[0][0]

    @property
    def results(self) -> tuple:
        """The losses and the report of the last dispatch, if there was one since `load`."""
        return self._latest[0][1:]

    def load(self, state: State) -> None:
        leaves = jax.tree.leaves(self._placed(state, self.layout))
        if not self._is_packed:
            self._latest.append((_copies(leaves),))
            return

        def pack(leaves: list) -> list:
            return jax.tree.map(jnp.copy, self.packing.pack(self.packing.treedef.unflatten(leaves)))

        packer = programs.program(Identity.of("pack", self.identity), pack, leaves)
        self._latest.append((packer(leaves),))

    def replace(self, field: str, value: Any) -> None:
        """Give one field of the state new arrays of the same types."""
        if self._is_packed:
            self.load(self.state()._replace(**{field: value}))
            return
        placed = _copies(self._placed(value, getattr(self.layout, field)))
        state = self.packing.unpack(self.buffers)._replace(**{field: placed})
        self._latest.append((jax.tree.leaves(state),))

    def _placed(self, tree: Any, layout: Any) -> Any:
        return jax.tree.map(lambda x, y: _strong(self._placement.put(x, y)), tree, layout)

    def copy(self, field: str) -> Any:
        """A copy of one field of the state, which later steps leave alone."""
        with self._lock:
            if not self._is_packed:
                return _copies(getattr(self.packing.unpack(self.buffers), field))
            leaves = self._unpacker(field)(self.buffers)
        return jax.tree.unflatten(jax.tree.structure(getattr(self.types, field)), leaves)

    def state(self) -> State:
        """A copy of all of it."""
        return State(*map(self.copy, State._fields))

    def _unpacker(self, field: str) -> programs.Program:
        def unpack(buffers: list) -> list:
            return [*map(jnp.copy, jax.tree.leaves(getattr(self.packing.unpack(buffers), field)))]

        if field not in self._unpackers:
            shapes = [x.shape for x in jax.tree.leaves(self.types)]
            identity = Identity.of("unpack", self.identity, shapes, field)
            self._unpackers[field] = programs.program(identity, unpack, self.buffers)
        return self._unpackers[field]

    def advance(self, program: programs.Program, *args: Any) -> tuple:
        """Run `program(buffers, *args)`, which gives the next buffers and then its results."""
        if (direct := program.direct()) is None:
            program.ready()
            with self._lock, uninterrupted():
                self._latest.append(program(self.buffers, *args))
        else:
            # `extend` of a one-item deque is an assignment, with the call and the store in one step
            # of the interpreter. So Ctrl-C cannot fall between them and leave only donated buffers.
            with self._lock:
                self._latest.extend(itertools.starmap(direct, [(self.buffers, *args)]))
        return self.results
