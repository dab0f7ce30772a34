"""Tracing Python as it is now, with the numbers and arrays that it reads taken out as data."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from fluxlike.compiling.identity import Identity, identity_of
from fluxlike.compiling.recent import Recent
from fluxlike.core import jaxprs
from fluxlike.core.arrays import is_key, is_traced
from fluxlike.core.errors import InputError
from fluxlike.runtime import target

# For each program but for its floats: their first values, and those that have had others since.
_FLOATS: Recent[tuple[np.ndarray, np.ndarray]] = Recent(1024)


def _uses(jaxpr: Any) -> Iterator[tuple[Any, Sequence[Any]]]:
    """The operands of each operation, with its line of code. A loop's body keeps its floats."""
    for part in jaxprs.with_branches(jaxpr):
        yield from ((equation.source_info.traceback, equation.invars) for equation in part.eqns)
        yield None, part.outvars


def _is_float(dtype: Any) -> bool:
    """Whether a literal's type is a float that can become an argument.

    A float64 from a block in 64-bit mode could not be passed in from outside that block.
    """
    return jnp.issubdtype(dtype, jnp.floating) and jax.dtypes.canonicalize_dtype(dtype) == dtype


def _floats(jaxpr: Any, by_line: bool) -> tuple[dict[int, int], np.ndarray]:
    """The number of each float literal by its id, and their values.

    `by_line`, equal ones from one line of code are one float, as in a map over many arrays.
    """
    places: dict[Any, int] = {}
    numbers, values = dict[int, int](), list[float]()
    for line, variables in _uses(jaxpr):
        for position, var in enumerate(variables):
            is_scalar = isinstance(var, Literal) and not np.ndim(var.val) and id(var) not in numbers
            if is_scalar and _is_float(var.aval.dtype):
                value = float(var.val)
                place = (line, position, repr(value)) if by_line else id(var)
                numbers[id(var)] = places.setdefault(place, len(places))
                values += [value] * (len(places) - len(values))
    return numbers, np.array(values, np.float64)


def _changed(structure: str, values: np.ndarray) -> np.ndarray:
    """Which of a program's floats have been seen to change."""
    first, changed = _FLOATS.get(structure, lambda: (values, np.zeros(len(values), bool)))
    changed |= first.view(np.int64) != values.view(np.int64)
    return changed.copy()


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or is_traced(a, b) or isinstance(a, jax.Ref):
        return a is b or (is_traced(a) and is_traced(b))
    a, b = (jax.device_get(jax.random.key_data(x) if is_key(x) else x) for x in (a, b))
    return a.tobytes() == b.tobytes()


class Trace:
    """A jaxpr of `f(*args)` as the code is now, with the values that it reads as `constants`.

    The constants are the arrays that the code closes over, and last a vector of its floats: those
    that have been seen to change, or with `every_float` all of them.

    Args:
        device: Where the program will run, if that is known.
        derivatives: Whether it will be differentiated, so that custom rules are a part of it.

    Attributes:
        shapes: Stand-ins for its outputs, in their structure.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        *args: Any,
        device: jax.Device | None,
        derivatives: bool = False,
        every_float: bool = False,
    ) -> None:
        treedef: Any
        leaves, treedef = jax.tree.flatten(args)
        # A new function each time, so that JAX cannot answer from its cache.
        flat = jax.make_jaxpr(lambda *xs: f(*treedef.unflatten(xs)), return_shape=True)
        with target.tracing_for(device):
            program, self.shapes = flat(*leaves)
            self.jaxpr, closed = jaxprs.opened(program)
            self._numbers, self._values = _floats(self.jaxpr, every_float)
            self._structure = identity_of(self.jaxpr, self._numbers, derivatives)
        self.outputs: Any = jax.tree.structure(self.shapes)
        lifted = np.ones(len(self._values), bool)
        if not every_float:
            lifted = _changed(self._structure.digest, self._values)
        self._lifted = np.flatnonzero(lifted).tolist()
        fixed = self._values[~lifted].tobytes()
        self.identity = Identity.of(self._structure, self._lifted, fixed)
        self._callbacks: tuple | None = None  # if they are known to be the same in each trace
        # The user may fill a NumPy array again.
        self._arrays = [np.array(x) if isinstance(x, np.ndarray) else x for x in closed]
        floats = self._values[lifted].astype(jax.dtypes.canonicalize_dtype(float))
        self.constants = [*self._arrays, floats] if self._lifted else self._arrays

    def evaluate(self, constants: Sequence[Any], *args: Any, bind: Any = jaxprs.bind) -> Any:
        """The outputs for other constants and arguments, operation by operation."""
        floats = {number: constants[-1][place] for place, number in enumerate(self._lifted)}
        uses = (var for _, variables in _uses(self.jaxpr) for var in variables)
        literals = {
            id(var): floats[self._numbers[id(var)]].astype(var.aval.dtype)
            for var in (uses if floats else ())
            if self._numbers.get(id(var)) in floats
        }
        arrays, inputs = constants[: len(self._arrays)], jax.tree.leaves(args)
        outputs = jaxprs.evaluate(self.jaxpr, arrays, inputs, literals=literals, bind=bind)
        return self.outputs.unflatten(outputs)

    def equals(self, other: "Trace") -> bool:
        """Whether a later trace computes the same as this one, with the same values."""
        return (
            self._callbacks in (None, other.identity.callbacks)
            and self._structure.digest == other._structure.digest
            and self._values.tobytes() == other._values.tobytes()
            and all(map(_are_equal, self._arrays, other._arrays))
        )

    def check_repeats(self, again: "Trace") -> None:
        """Refuse code that gave something else when it was traced `again` at once."""
        if self.identity.callbacks == again.identity.callbacks:
            self._callbacks = self.identity.callbacks
        if not self.equals(again):
            raise InputError(
                "the code gives other values each time that it runs, as np.random, random and a "
                "counter do, but it is compiled, so one draw would be used for ever. Draw from "
                "jax.random with model.rng(), or draw in a DataLoader's transform"
            )
