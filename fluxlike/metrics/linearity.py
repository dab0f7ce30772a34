"""What a traced number is made of: is it linear in its reductions of the data?

One trace shows which marks a number is linear in. It cannot show which axes are the batch's rows,
nor which constants came from `len(x)`. Two more traces do, *probes*, whose numbers of rows are
primes that divide no other size.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from fluxlike.core import jaxprs
from fluxlike.core.arrays import is_inexact
from fluxlike.core.names import BATCH_STATISTICS, VALUE_CHECK
from fluxlike.metrics.counts import MARK, Mark, body_of, marks_of

PRIMES = (503, 1009, 1511, 2003, 2503)
_CONSTANT = "constant"
# Linear in their first operand, if the others are constant.
_REARRANGING = """broadcast_in_dim convert_element_type copy cumsum dynamic_slice gather neg real
    reduce_sum reshape reshard rev sharding_constraint slice split squeeze stop_gradient tile
    transpose unstack""".split()
_ADDING = "add add_any concatenate pad stack sub".split()  # linear in all their operands together
_PRODUCTS = ("mul", "dot_general")
_COMBINING = ("add", "sub", "mul", "div", MARK.name)
# The parameter that names the axes along which an operation moves values.
_MOVING = {"rev": "dimensions", "sort": "dimension"} | {
    f"cum{name}": "axis" for name in ("sum", "prod", "max", "min", "logsumexp")
}


@dataclasses.dataclass(frozen=True)
class Makeup:
    """A description of how one value in a program depends on the data.

    Attributes:
        shares: For each reduction of the data that it is linear in, and for its constant part, a
            number that changes whenever the coefficient does. A mark is known by its number.
        other: Whether it also has a part that is made of the data in any other way.
        nonlinear: The reductions that enter that part, as under a root.
        mixes: Whether that part draws on several rows.
        numbers: The constants that the rows have been computed with.
        placed: Whether it depends on where in the batch a row is.
    """

    shares: Mapping[Hashable, float] = dataclasses.field(default_factory=dict)
    other: bool = False
    nonlinear: frozenset = frozenset()
    mixes: bool = False
    numbers: frozenset = frozenset()
    placed: bool = False

    @property
    def is_constant(self) -> bool:
        return not self.other and self.shares.keys() <= {_CONSTANT}

    @property
    def number(self) -> float:
        return self.shares.get(_CONSTANT, 0.0)

    @property
    def reductions(self) -> frozenset:
        return frozenset(self.shares.keys() - {_CONSTANT})

    def linear_marks(self) -> list[int]:
        return sorted(key for key in self.reductions - self.nonlinear if isinstance(key, int))

    def times(self, factor: float) -> "Makeup":
        return dataclasses.replace(self, shares={k: x * factor for k, x in self.shares.items()})


DATA, _PLACES = Makeup(other=True), Makeup(other=True, placed=True)


def constant(number: float = 1.0) -> Makeup:
    """A value that is the same for all data, such as a parameter."""
    return Makeup({_CONSTANT: number})


def _added(parts: Sequence[Makeup]) -> Makeup:
    keys = dict.fromkeys(key for part in parts for key in part.shares)
    return Makeup(
        {key: sum(part.shares.get(key, 0) for part in parts) for key in keys},
        any(part.other for part in parts),
        frozenset().union(*(part.nonlinear for part in parts)),
        any(part.mixes for part in parts),
        frozenset().union(*(part.numbers for part in parts)),
        any(part.placed for part in parts),
    )


def _nonlinear(parts: Sequence[Makeup], *, mixes: bool = False, numbers: Any = ()) -> Makeup:
    """The makeup of any function of the parts that is not linear."""
    whole = _added(parts)
    mixes = mixes or whole.mixes or bool(whole.reductions)
    nonlinear = whole.nonlinear | whole.reductions
    return Makeup({}, True, nonlinear, mixes, whole.numbers | {*numbers}, whole.placed)


def _reduction(key: Hashable, items: Makeup) -> Makeup:
    return dataclasses.replace(_nonlinear([items]), shares={key: 1.0}, other=False)


def _without_rows(name: str, operands: list[Makeup]) -> Makeup:
    """The result of an operation on values that have no axis of rows."""
    first, *rest = operands or [constant()]
    varying = [operand for operand in operands if not operand.is_constant]
    if name in _ADDING:
        return _added(operands)
    if name in _PRODUCTS and len(varying) < 2:
        return rest[0].times(first.number) if first.is_constant else first.times(rest[0].number)
    if name == "div" and rest[0].is_constant:
        return first.times(1 / (rest[0].number or 1))
    if name == "select_n" and first.is_constant:
        return _added(rest)
    if name in _REARRANGING and all(operand.is_constant for operand in rest):
        return first
    if varying:
        return _nonlinear(operands)
    # An odd power, so that a function of the number of rows never passes for a multiple of it.
    return constant(sum(operand.number for operand in operands) ** 0.37 or 1.0)


class _Walk:
    """An interpreter that runs a jaxpr on makeups in place of arrays.

    In a probe, an axis holds rows if the number of rows divides its size.
    """

    def __init__(self, rows: int | None) -> None:
        self._rows = rows

    def _row_axes(self, var: Any) -> list[int]:
        shape = getattr(var.aval, "shape", ()) if self._rows else ()
        return [axis for axis, size in enumerate(shape) if size and size % self._rows == 0]

    def _given(self, var: Any, value: Any) -> Makeup:
        """That of an array that the code made itself, as with `np.arange(len(x))`."""
        if not (axes := self._row_axes(var)):
            return constant()
        value = np.asarray(jax.device_get(value))
        return DATA if (value == value.take([0], axes[0])).all() else _PLACES

    def program(
        self, program: Any, inputs: Sequence[Makeup], first: int | None, constants: Sequence = ()
    ) -> list[Makeup]:
        """The outputs' makeups. `first` numbers the first mark, or is None if none count."""
        jaxpr, own = jaxprs.opened(program)
        pairs = zip(jaxpr.constvars, constants or own, strict=False)
        known = {id(var): self._given(var, value) for var, value in pairs}
        known.update(zip(map(id, jaxpr.invars), inputs, strict=True))

        def read(var: Any) -> Makeup:
            if not isinstance(var, Literal):
                return known[id(var)]
            is_number = not np.ndim(var.val) and np.result_type(var.val) != jax.dtypes.float0
            size = abs(complex(var.val)) if is_number else 1.0
            return constant(size if math.isfinite(size) else 1.0)

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(var) for var in equation.invars], first)
            for var, result in zip(equation.outvars, results, strict=True):
                is_rows = self._row_axes(var) and (result.shares or not result.other)
                known[id(var)] = _nonlinear([result]) if is_rows else result
            first = None if first is None else first + len(marks_of(equation))
        return [read(var) for var in jaxpr.outvars]

    def _equation(self, equation: JaxprEqn, operands: list, first: int | None) -> list[Makeup]:
        name, scope = equation.primitive.name, str(equation.source_info.name_stack)
        if VALUE_CHECK in scope:
            return [constant() for _ in equation.outvars]
        if self._rows and BATCH_STATISTICS in scope:
            pairs = zip(equation.invars, operands, strict=True)
            rows = _nonlinear([operand for var, operand in pairs if self._row_axes(var)])
            return [rows if self._row_axes(var) else constant() for var in equation.outvars]
        if equation.primitive is MARK:
            value, _, items = equation.invars
            over_rows = self._row_axes(items) and not self._row_axes(value)
            reduces_data = over_rows if self._rows else not operands[2].is_constant
            counts = first is not None and reduces_data
            return [_reduction(first, operands[2]) if counts else operands[0]]
        if name == "scan":
            return self._scan(equation, operands, first)
        if (body := body_of(equation)) is not None:
            return self.program(body, operands, first)
        if name in jaxprs.CUSTOM_CALLS:
            return self.program(equation.params[jaxprs.CUSTOM_CALLS[name]], operands, None)
        if name == "cond":
            index, *rest = operands
            branches = [self.program(branch, rest, None) for branch in equation.params["branches"]]
            choices = zip(*branches, strict=True)
            return [_without_rows("select_n", [index, *each]) for each in choices]
        return [self._result(equation, operands, var) for var in equation.outvars]

    def _result(self, equation: JaxprEqn, operands: list[Makeup], var: Any) -> Makeup:
        name, axes = equation.primitive.name, self._row_axes(var)
        if not axes and not any(map(self._row_axes, equation.invars)):
            result = _without_rows(name, operands)
            return _nonlinear(operands) if result.other and self._rows else result
        if not axes and name == "reduce_sum":
            return _reduction(("by hand", id(equation)), operands[0])
        pairs = zip(equation.invars, operands, strict=True)
        numbers = [x.number for source, x in pairs if x.is_constant and is_inexact(source.aval)]
        mixes = len(axes) != 1 or self._moves_rows(equation)
        if name == "iota" and equation.params["dimension"] in axes:
            operands = [_PLACES]
        # A row's place may serve to find that row, or to give it a random key of its own.
        finds = name.startswith(("gather", "scatter")) and self._row_axes(equation.invars[0])
        if finds or name == "random_fold_in":
            operands = [operands[0], dataclasses.replace(operands[1], placed=False), *operands[2:]]
        return _nonlinear(operands, mixes=mixes, numbers=numbers)

    def _moves_rows(self, equation: JaxprEqn) -> bool:
        name = equation.primitive.name
        if name == "gather":  # with a second index, as in `x[arange(n), y]`, each row picks its own
            along = equation.params["dimension_numbers"].start_index_map
            return len(along) == 1 and along[0] in self._row_axes(equation.invars[0])
        if name not in _MOVING:
            return False
        along = equation.params[_MOVING[name]]
        along = along if isinstance(along, tuple) else (along,)
        return any(axis in along for axis in self._row_axes(equation.invars[0]))

    def _scan(self, scan: JaxprEqn, operands: list[Makeup], first: int | None) -> list[Makeup]:
        place, before = jaxprs.carry_of(scan), None
        carry = operands[place]
        while True:  # until another step would bring nothing new into the carry
            inputs = [*operands[: place.start], *carry, *operands[place.stop :]]
            results = self.program(scan.params["jaxpr"], inputs, first)
            carry = [_added(pair) for pair in zip(carry, results, strict=False)]
            if self._rows and scan.params["length"] % self._rows == 0:  # each step is a row
                carry = [x if x.is_constant else _nonlinear([x], mixes=True) for x in carry]
            outline = [(x.shares.keys(), x.other, x.nonlinear, x.mixes, x.placed) for x in carry]
            if outline == before:
                return [*carry, *results[len(carry) :]]
            before = outline


def makeups(
    jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Makeup], rows: int | None = None
) -> list[Makeup]:
    """The makeups of a program's outputs. If it is a probe, `rows` is its prime."""
    return _Walk(rows).program(jaxpr, inputs, 0, constants)


def combine_alike(first: Any, second: Any, ratio: float) -> bool:
    """Whether two jaxprs put their scalars together alike, if one has `ratio` times the rows."""

    def outline(jaxpr: Any) -> tuple[list, list]:
        steps = [x for x in jaxpr.eqns if x.primitive.name in _COMBINING]
        steps = [x for x in steps if is_inexact(y := x.outvars[0].aval) and not y.shape]
        literals = [x.val for step in steps for x in step.invars[:2] if isinstance(x, Literal)]
        return [step.primitive.name for step in steps], literals

    (names, numbers), (other_names, others) = outline(first), outline(second)
    powers = ratio ** np.array([0.0, 1, -1])
    return (names, len(numbers)) == (other_names, len(others)) and all(
        np.isclose(complex(a), complex(b) * powers, 1e-2, 0, equal_nan=True).any()
        for a, b in zip(numbers, others, strict=True)
    )


def mark_at(program: Any, output: int) -> int | None:
    """The mark whose value an output is, if it is one. That is much quicker than its makeup."""
    jaxpr, first = jaxprs.opened(program)[0], 0
    for equation in jaxpr.eqns:
        places = [i for i, var in enumerate(equation.outvars) if var is jaxpr.outvars[output]]
        if places and equation.primitive is MARK:
            return first
        if places and equation.primitive.name in jaxprs.CALLS:
            inner = mark_at(body_of(equation), places[0])
            return None if inner is None else first + inner
        first += len(marks_of(equation))
    return None


class Probed(NamedTuple):
    """One number's makeup in two probes, and their numbers of rows."""

    small: Makeup
    large: Makeup
    rows: tuple[int, int]

    def _powers(self) -> list[tuple[Hashable, int | None]]:
        """For each share, the power of the number of rows that it goes with: 0, -1, or no such."""
        (few, many), small, large = self.rows, self.small.shares, self.large.shares
        if len(small) != len(large) or self.small.numbers != self.large.numbers:
            return [(key, None) for key in small]
        found = []
        for (key, a), b in zip(small.items(), large.values(), strict=True):
            fits = (n for n in (0, -1) if math.isclose(a / few**n, b / many**n, rel_tol=1e-5))
            found.append((key, next(fits, None)))
        return found

    def own_marks(self) -> list[int]:
        """The marks that need a weight of their own. A sum over `len(x)` is a mean over rows."""
        powers = dict(self._powers())
        return [number for number in self.small.linear_marks() if powers[number] == 0]

    def obstacle(self, marks: Sequence[Mark]) -> str | None:
        """Why the number cannot be put together from parts of the batch, if it cannot."""
        if self.small.mixes or self.small.other:
            return (
                "it is not a linear combination of means and sums over the rows. A root, Dice over "
                "the batch, a division by mask.sum() and a comparison between rows are not"
            )
        if self.small.placed:
            return "it depends on where in the batch a row is. Pass such weights or masks as data"
        for key, power in self._powers():
            if isinstance(key, tuple) and power != -1:
                return "it has a hand-written sum over the rows, which is not divided by len(x)"
            is_sum = isinstance(key, int) and marks[key].is_sum
            if not isinstance(key, tuple) and power != 0 and not (is_sum and power == -1):
                return "one of its terms changes with the number of rows"
        return None
