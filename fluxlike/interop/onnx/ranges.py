"""The values that a model takes for each free size, found by tracing it.

JAX compares symbolic sizes only where every value gives one answer. So a model that checks its
input, or joins arrays of two sizes, can be traced only once it is known that a length is at most
the context, or a height is a multiple of 16. Asking the model itself works for anyone's layers.
"""

import bisect
import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
from jax.extend.core import jaxprs_in_params

from fluxlike.core.error_paths import place_of
from fluxlike.core.errors import InputError, warn
from fluxlike.interop.onnx.axes import BATCH, Example
from fluxlike.interop.onnx.branches import Branch, branches_in
from fluxlike.interop.onnx.identities import identities

# A step between sizes is a product of strides, which is looked for among these primes' powers.
_POWERS = {13: 1, 11: 1, 7: 2, 5: 3, 3: 4, 2: 14}
_LARGEST_HIDDEN_STEP = 64
_LIMITS = [2**power for power in range(31)]


@dataclasses.dataclass(frozen=True)
class Range:
    """The sizes from `least` to `most`, if there is a limit, that are `step` apart."""

    least: int = 1
    most: int | None = None
    step: int = 1

    def __str__(self) -> str:
        text = f"at least {self.least}" if self.most is None else f"{self.least} to {self.most}"
        return text if self.step == 1 else f"{text}, in steps of {self.step}"

    @property
    def offset(self) -> int:
        """A size is this plus `step` times JAX's variable, which starts at 1.

        So sizes are sums with no negative terms, whose products JAX knows to be positive. A range
        of one size has no such need, and its errors read better without.
        """
        return 0 if self.least == self.most and self.step == 1 else self.least - self.step

    def variable(self, name: str) -> str:
        return name if (self.step, self.offset) == (1, 0) else f"{name}__steps"

    def bounds(self, name: str) -> Iterator[str]:
        """What JAX must be told of that variable."""
        for relation, size in (">=", self.least), ("<=", self.most):
            if size is not None:
                yield f"{self.variable(name)} {relation} {(size - self.offset) // self.step}"


class _Prober:
    """A model that can be traced at sizes of our choosing, each a number or a whole `Range`."""

    def __init__(self, forward: Callable[[list], Any], example: Example) -> None:
        self._forward, self._example = forward, example
        self._equations: dict[str, str] = {}  # each with its variable
        # JAX reuses a trace only for the very same symbols.
        self._parse = functools.cache(jax.export.symbolic_shape)

    def symbols(self, sizes: Mapping[str, int | Range], *, new: bool = False) -> dict[str, Any]:
        """The sizes, with a symbol for each range. For `new` ones, JAX has no trace yet."""
        ranges = {name: span for name, span in sizes.items() if isinstance(span, Range)}
        variables = [span.variable(name) for name, span in ranges.items()]
        facts = [bound for name, span in ranges.items() for bound in span.bounds(name)]
        facts += [text for text, variable in self._equations.items() if variable in variables]
        parse = jax.export.symbolic_shape if new else self._parse
        counts = parse(", ".join(variables), constraints=tuple(facts))
        return dict(sizes) | {
            name: span.step * count + span.offset
            for (name, span), count in zip(ranges.items(), counts, strict=True)
        }

    def failure(self, sizes: Mapping[str, int | Range]) -> Exception | None:
        """The model's error, if it has one."""
        try:
            with warnings.catch_warnings(action="ignore"):  # these sizes are not the user's
                jax.eval_shape(self._forward, self._example.specs(self.symbols(sizes)))
        except Exception as error:  # the example works, so the sizes are the cause
            new = {text: var for var, text in identities(error) if text not in self._equations}
            self._equations |= new
            return self.failure(sizes) if new else error
        return None

    def branches(self, sizes: Mapping[str, int | Range]) -> list[Branch]:
        """Where the user's code may branch on the sizes that are ranges."""
        free = [name for name, size in sizes.items() if isinstance(size, Range)]
        if not free:
            return []
        symbols = self.symbols(sizes, new=True)

        def trace() -> None:
            # With some sizes as numbers, the model may fail. What it tested until then counts.
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
                jax.eval_shape(self._forward, self._example.specs(symbols))

        return branches_in(trace, symbols[free[0]])

    def has_empty_window(self, sizes: Mapping[str, int]) -> bool:
        """Whether a kernel is larger than its input. JAX gives nothing then, but runtimes fail."""
        with warnings.catch_warnings(action="ignore"):
            return _has_empty_window(jax.make_jaxpr(self._forward)(self._example.specs(sizes)))


def _has_empty_window(program: Any) -> bool:
    for equation in getattr(program, "jaxpr", program).eqns:
        if "window_strides" in equation.params and 0 in equation.outvars[0].aval.shape:
            return True
        if any(map(_has_empty_window, jaxprs_in_params(equation.params))):
            return True
    return False


class FreeSizes(NamedTuple):
    """The sizes that a file takes."""

    ranges: dict[str, Range]
    symbols: dict[str, Any]
    takes_smallest: bool  # whether all but the batch may be at their least at once
    trials: list[dict[str, int]]  # sizes, other than the example's, at which to check the file


def find_free_sizes(forward: Callable[[list], Any], example: Example) -> FreeSizes:
    """The sizes for which one program serves, or an error that names the layer in the way."""
    prober, ranges, base = _Prober(forward, example), dict[str, Range](), dict(example.sizes)
    if BATCH in base:
        ranges[BATCH], base[BATCH] = Range(), 5 if base[BATCH] == 3 else 3
        # With a number too, because JAX lets a symbolic reshape to fixed sizes pass.
        if error := prober.failure(base) or prober.failure(ranges):
            # A model that refuses one row, as a traced one may, can still serve for all the rest.
            pairs = {BATCH: Range(least=2)}
            if prober.failure(base) or not prober.failure({BATCH: 1}) or prober.failure(pairs):
                raise _fixed_batch(example.specs(prober.symbols(ranges)), error) from error
            ranges |= pairs
    named = [name for name in base if name != BATCH]
    other, smallest = dict(base), dict(base)
    for index, name in enumerate(named):
        ranges[name] = span = _Search(prober, base, name).range()
        # Odd numbers of steps, and a different one for each name, so that none passes for another.
        other[name], smallest[name] = _beside(base[name], span, 2 * index + 1), span.least
    if error := prober.failure(ranges) or prober.failure(other):
        raise _not_free(" with ".join(named), error) from error
    wanted = [other, smallest]
    if example.sizes.get(BATCH, 1) > 1:
        wanted.append(base | {BATCH: 1})
    wanted += [other | pinned for pinned in _branching_sizes(prober, ranges, {})]
    distinct = [sizes for i, sizes in enumerate(wanted) if sizes not in wanted[:i]]
    trials = [sizes for sizes in distinct if not prober.failure(sizes)]
    return FreeSizes(ranges, prober.symbols(ranges), smallest in trials, trials)


def _branching_sizes(
    prober: _Prober, ranges: dict[str, Range], pinned: dict[str, int]
) -> Iterator[dict[str, int]]:
    """The sizes at which the user's code may go another way, with those that lie behind them."""
    names = {span.variable(name): name for name, span in ranges.items()}
    solutions = (branch.solution() for branch in prober.branches(ranges | pinned))
    for variable, steps in dict.fromkeys(filter(None, solutions)):
        span = ranges[name := names[variable]]
        size = span.step * steps + span.offset
        if span.least <= size <= (span.most or size):
            yield pinned | {name: size}
            yield from _branching_sizes(prober, ranges, pinned | {name: size})


def _beside(size: int, span: Range, steps: int) -> int:
    """Another size in the range, that many steps away if there is room."""
    if span.most is None or size + steps * span.step <= span.most:
        return size + steps * span.step
    return max(size - steps * span.step, span.least) if size > span.least else span.most


class _Search:
    """A search for the range of one size, while the others stay as they are in `base`."""

    def __init__(self, prober: _Prober, base: dict[str, int], name: str) -> None:
        self.name, self.size = name, base[name]
        self.error = functools.cache(lambda size: prober.failure(base | {name: size}))
        self.is_empty = lambda size: prober.has_empty_window(base | {name: size})

    def range(self) -> Range:
        step = self._real_step(self._symbolic_step())
        least = self._least(step, lambda size: not (self.error(size) or self.is_empty(size)))
        span = Range(least, None, step)
        left_out = [*self._neighbours(1)] if step > 1 else []
        # Some of JAX's functions, such as a reflecting pad, take tiny sizes only as numbers.
        # A comparison with no answer is the model's own branch instead, which is refused below.
        error = self.error(span) and self.error(Range(least, self.size, step))
        if error and not isinstance(error, jax.errors.InconclusiveDimensionOperation):
            left_out.append(least)
            traced = self._least(step, lambda size: not self.error(Range(size, self.size, step)))
            span = Range(max(least, traced), None, step)
        if self.error(span):
            span = self._limited(span)
            left_out += [span.most + 2 * step] if span.most else []
        if works := [size for size in left_out if not self.error(size)]:
            warn(
                f"the file takes a {self.name} of {span}. The model also works at {works[0]}, "
                "but no one program could be traced for both, so the file raises an error there"
            )
        return span

    def _refuse(self, *failed: int | Range) -> NoReturn:
        """Raise with the model's error at the first of these sizes that has one."""
        error = next(filter(None, map(self.error, failed)))
        raise _not_free(self.name, error) from error

    def _neighbours(self, step: int) -> Iterator[int]:
        return (size for size in (self.size + step, self.size - step) if size > 0)

    def _symbolic_step(self) -> int:
        """The least step with which JAX sees that sizes match, as a U-Net's skips must."""

        def fails_with(step: int) -> Exception | None:
            # In a range of one size every comparison has an answer, so only algebra can fail.
            return self.error(Range(self.size, self.size, step))

        if not self.error(Range()) or not (plain := fails_with(1)):
            return 1
        step = math.prod(prime**power for prime, power in _POWERS.items())
        if error := fails_with(step):
            error = plain if _place(plain) == _place(error) else error  # it is easier to read
            raise _not_free(self.name, error) from error
        for prime, most in _POWERS.items():
            rest = step // prime**most
            choices = (rest * prime**power for power in range(most + 1))
            step = next(choice for choice in choices if not fails_with(choice))
        return step

    def _real_step(self, step: int) -> int:
        """A multiple of the step at which the model runs, since JAX lets any reshape pass."""
        for multiple in range(step, step * _LARGEST_HIDDEN_STEP + 1, step):
            if not all(map(self.error, self._neighbours(multiple))):
                return multiple
        self._refuse(self.size + step)

    def _least(self, step: int, passes: Callable[[int], bool]) -> int:
        """The smallest size that passes, or else the example's."""
        sizes = range(self.size, 0, -step)[::-1]
        if passes(sizes[0]):
            return sizes[0]
        return sizes[bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=passes)]

    def _limited(self, span: Range) -> Range:
        """The range up to a limit, which must be where the model itself starts to raise."""

        def up_to(size: int) -> Range:
            return dataclasses.replace(span, most=size - (size - span.least) % span.step)

        def fails(size: int) -> bool:
            return bool(self.error(up_to(size)))

        # From above, since a trace that fails is quick. Most limits are powers of two.
        limits = [*(size for size in _LIMITS[::-1] if size > self.size), self.size]
        most = next((size for size in limits if not fails(size)), None)
        if most is None or most == limits[0]:
            self._refuse(up_to(self.size), span)
        if not fails(most + span.step):
            sizes = range(most, 2 * most + 1)
            most = sizes[bisect.bisect_left(sizes, True, key=fails) - 1]
        beyond = up_to(most + span.step)
        if up_to(most).most == span.least or not self.error(beyond.most):
            self._refuse(beyond, span)  # the model goes on, but in another way
        return up_to(most)


def _place(error: Exception) -> str:
    place = place_of(error)
    return "the model" if place is None else ": ".join(filter(None, [place.path, place.culprit]))


def _reason(error: Exception) -> str:
    """The layer, and the first line of its error."""
    text = str(error).strip().partition("\n")[0]
    return text if text.startswith(_place(error)) else f"{_place(error)}: {text}"


def _fixed_batch(specs: list[jax.ShapeDtypeStruct], error: Exception) -> ValueError:
    shapes = ", ".join(str(spec.shape) for spec in specs)
    return InputError(
        f"the model needs a fixed batch size, but the file must take {shapes}. In {_reason(error)}"
        "\nGive the example a batch axis, first. In the model, write x.shape[0] for len(x), and "
        "neither loop over the batch size nor compare it"
    )


def _not_free(name: str, error: Exception) -> ValueError:
    return InputError(
        f"{name} cannot be free in {_reason(error)}\nLeave that axis fixed, or give one name to "
        "all the axes that must be equal, a mask's too. Before flatten, pool to a fixed size. In "
        "your own layers, compute with a free size in jax.numpy, and neither loop over it nor "
        "branch on it"
    )
