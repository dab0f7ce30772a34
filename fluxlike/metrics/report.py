"""What one batch says about a model, in a form that adds up over batches."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import at_least_f32
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, warn
from fluxlike.core.tree import is_layer
from fluxlike.inputs import checks, value_checks
from fluxlike.inputs.convert import as_array
from fluxlike.metrics import counts
from fluxlike.passes.gradient import loss_and_extras
from fluxlike.passes.run import checked_pass

UNEVEN = (
    "the result depends on how the data is split into batches or parts: it is a sum, a root "
    "or other such function of a mean, or a masked mean plus terms over other items. Return each "
    "plain mean as a metric of its own, or use Collect"
)
# Besides means, a value may be made of other data of the batch, and of a function that bends.
_DATA, _CURVED = "data", "curved"
_LINEAR = """add add_any broadcast_in_dim concatenate convert_element_type copy neg reduce_sum
    reshape squeeze stack stop_gradient sub""".split()
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
)
_INSTEAD = {
    "detach": "To keep the gradient from passing through x, use jax.lax.stop_gradient(x).",
    "rng": "rng() is a method of layers. If the model is a dict or a tuple, ask a layer in it.",
}


@jax.tree_util.register_pytree_node_class
class Collect:
    """A metric over all the data: the rows of each batch are gathered, and `f` is called once.

    Args:
        f: Takes one NumPy array for each of `arrays`, with the rows of all batches, and gives a
            number.
        *arrays: This batch's rows, each `(N, ...)`. They are kept on the host.

    Examples:
        >>> data = fl.DataLoader(np.array([1.0, 2.0, 9.0]), 2)
        >>> fl.evaluate(lambda m, x: {"median": fl.Collect(np.median, x)}, fl.Chain(), data)
        {'median': 2.0}
    """

    def __init__(self, f: Callable[..., Any], *arrays: Any) -> None:
        self.f = checks.function("f", f)
        self.arrays = tuple(jax.lax.stop_gradient(as_array(x, "a collected array")) for x in arrays)
        if not arrays or not all(x.ndim for x in self.arrays):
            raise ShapeError(
                "Collect takes arrays with a row for each item; for one number, x[None]"
            )

    def tree_flatten(self) -> tuple[tuple, Any]:
        return self.arrays, self.f

    @classmethod
    def tree_unflatten(cls, f: Any, arrays: Any) -> "Collect":
        made = object.__new__(cls)
        made.f, made.arrays = f, tuple(arrays)
        return made


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Fixed:
    """A count that is known when tracing, and so need not leave the device."""

    count: int
    summed: bool = False  # the loss is a sum, so its parts add up


class Report(NamedTuple):
    """What one batch says of a model: a total and a count for each number, and collected rows."""

    count: Any  # of the items that the loss is a mean of
    metrics: dict[str, jax.Array]  # for each name, a total and a count
    collected: dict[str, Collect]
    warnings: dict[str, jax.Array]  # by their warning

    def weight(self) -> Any:
        return self.count.count if isinstance(self.count, Fixed) else self.count


def give_warnings(warnings: Mapping[str, Any], given: set[str]) -> None:
    """Warn of the warnings, on the host, that are true and were not `given` before."""
    for message, found in warnings.items():
        if message not in given and found.any():
            given.add(message)
            warn(message)


def data_of(batch: Any) -> list[Any]:
    """The arrays of a batch that have rows. A layer in it, such as a teacher, has none."""
    return [x for x in jax.tree.leaves(batch, is_layer) if not is_layer(x) and jnp.ndim(x)]


def batch_size(batch: Any) -> int:
    """The length that most of a batch's arrays have, or else the one with the most axes."""
    shapes = [x.shape for x in data_of(batch)]
    lengths = [shape[0] for shape in shapes]
    return max(shapes, key=lambda s: (lengths.count(s[0]), len(s)), default=(1,))[0]


def _called(f: Callable[..., Any], model: Any, args: tuple) -> Any:
    """`f(model, *args)`, with advice on the mistakes that compiling it invites."""
    try:
        inspect.signature(f).bind(model, *args)
    except TypeError as error:
        raise InputTypeError(
            f"the loss is called as loss(model, *batch), here with a batch of {len(args)} "
            f"part{'s' * (len(args) != 1)}, which it does not take ({error}). Write it as "
            "`lambda m, x, y: ...`, call step(x, y), and give validation a tuple (x, y). With "
            "carry=, the first part is the carry"
        ) from None
    except ValueError:  # it has no signature to check
        pass
    try:
        return f(model, *args)
    except _NEEDS_VALUES as error:
        error.add_note(
            "The loss is compiled, so it cannot read array values. Return a metric to see a "
            "number, pass mask= to leave items out, and use jax.numpy rather than NumPy."
        )
        raise
    except AttributeError as error:
        if error.name in _INSTEAD:
            error.add_note(_INSTEAD[error.name])
        raise


def _by_name(result: Any) -> dict[Any, Any]:
    """The metrics that a function returned, and under None its loss, if it has one."""
    metrics: Any
    if isinstance(result, Mapping):
        loss, metrics = {}, result
    else:
        value, extras = loss_and_extras(result)
        loss, metrics = {None: value}, extras[0] if len(extras) == 1 else extras or {}
    if not isinstance(metrics, Mapping) or not all(isinstance(name, str) for name in metrics):
        raise InputTypeError(
            f"return the loss, or (loss, {{name: metric}}); got {metrics!r:.60} beside it"
        )
    if loss and "loss" in metrics:
        raise InputError('a metric cannot be called "loss"; choose another name')
    return loss | dict(metrics)


class Measurement(NamedTuple):
    """All that one pass of a loss over one batch gives."""

    loss: jax.Array | None  # NaN if a check on values failed
    report: Report
    model: Any  # with its new buffers
    carry: tuple
    good: jax.Array | None


def measure(
    f: Callable[..., Any], model: Any, carry: tuple, batch: tuple, key: Any, *, training: bool
) -> Measurement:
    """Run `f(model, *carry, *batch)` in a pass. `carry` holds the carried state, or is empty."""

    def run(batch: tuple) -> tuple:
        def body(copy: Any) -> tuple:
            result = _called(f, copy, (*carry, *batch))
            new: tuple = ()
            if carry:
                if (
                    not isinstance(result, tuple)
                    or len(result) != 2
                    or isinstance(result[1], Mapping) != isinstance(carry[0], Mapping)
                ):
                    raise InputTypeError(
                        "with carry=, the loss must return (its usual result, carry)"
                    )
                result, new = result[0], (jax.lax.stop_gradient(result[1]),)
            return _by_name(result), counts.noted(), new

        return checked_pass(body, model, key, training=training)

    (values, noted, new), after, answers = run(batch)
    numbers = {name: x for name, x in values.items() if not isinstance(x, tuple | Collect)}
    sources = {name: [mean for mean in noted if mean.value is x] for name, x in numbers.items()}
    mixed: set[Any] = set()
    curved: set[Any] = set()
    if not all(sources.values()) and any(mean.size is not None for mean in noted):
        derived = [name for name in numbers if not sources[name]]
        for name, parts in _dependence(run, batch, derived).items():
            used = [noted[index] for index in range(len(noted)) if index in parts]
            if _CURVED in parts and any(mean.size is not None for mean in used):
                curved.add(name)
            if any(mean.kept is not None for mean in used):
                sources[name] = sorted(used, key=lambda mean: mean.kept is None)
                mixed |= {name} if _DATA in parts else set()
    size, warnings = batch_size(batch), dict(answers.warnings)
    weights = {name: _count(found, size) for name, found in sources.items()}
    if odd := [flag for name, found in sources.items() for flag in _uneven(found, name in mixed)]:
        warnings[UNEVEN] = jnp.stack(odd).any()
    if curved:
        warnings[UNEVEN] = jnp.array(True)
    metrics = {
        name: _pair(name, x, weights.get(name), size)
        for name, x in values.items()
        if name is not None and not isinstance(x, Collect)
    }
    collected = {name: x for name, x in values.items() if isinstance(x, Collect)}
    good, loss = answers.all_good(), values.get(None)
    loss = None if loss is None else value_checks.nan_unless(at_least_f32(loss), good)
    report = Report(weights.get(None, Fixed(-size)), metrics, collected, warnings)
    return Measurement(loss, report, after, new, good)


def _count(sources: list[counts.Mean], rows: int) -> Any:
    if not sources or sources[0].size is None:
        return Fixed(-rows, summed=bool(sources))
    return Fixed(sources[0].size) if sources[0].kept is None else sources[0].kept


def _uneven(sources: list[counts.Mean], uses_data: bool) -> list[jax.Array]:
    """Flags for a number that no one count weighs exactly."""
    if any(mean.size is None for mean in sources):
        return [jnp.array(True)]
    shares = [1.0 if mean.kept is None else mean.kept / max(mean.size, 1) for mean in sources]
    return [~jnp.isclose(share, shares[0]) for share in shares[1:] + [1.0] * uses_data]


def _pair(name: str, value: Any, count: Any, rows: int) -> jax.Array:
    parts = value if isinstance(value, tuple) else (value,)
    if isinstance(value, tuple) and len(value) != 2:
        raise InputTypeError(f"a metric is a number or (total, count), got a tuple of {len(value)}")
    parts = tuple(at_least_f32(jnp.asarray(part)) for part in parts)
    shape = parts[0].shape
    if parts[0].size > 1 and (shape[0] != rows or shape == (rows, rows)):
        warn(
            f"the metric {name!r} has shape {shape}, and becomes one number. If that is meant, "
            "reduce it yourself; to compute from all the data's rows, use fluxlike.Collect"
        )
    if isinstance(value, tuple):
        return jax.lax.stop_gradient(jnp.stack([part.sum() for part in parts]))
    count = count.count if isinstance(count, Fixed) else count
    return jax.lax.stop_gradient(jnp.stack([parts[0].mean() * abs(count), count]))


def _dependence(run: Callable[..., tuple], batch: tuple, names: list) -> dict[Any, frozenset]:
    """What each name's value is made of: indices of noted means, `_DATA` and `_CURVED`."""

    def outputs(batch: tuple) -> list:
        (values, noted, _), _, _ = run(batch)
        return [jnp.asarray(values[name]) for name in names] + [mean.value for mean in noted]

    jaxpr = jax.make_jaxpr(outputs)(batch).jaxpr
    made_of: dict[int, frozenset] = {id(var): frozenset([_DATA]) for var in jaxpr.invars}
    marks = {id(var): frozenset([i]) for i, var in enumerate(jaxpr.outvars[len(names) :])}
    for equation in jaxpr.eqns:
        operands = [made_of.get(id(var), frozenset()) for var in equation.invars]
        inputs, name = frozenset().union(*operands), equation.primitive.name
        has_means = [bool(operand - {_DATA}) for operand in operands]
        scales = (name == "mul" and not all(has_means)) or (name == "div" and not has_means[1])
        if any(has_means) and not (scales or name in _LINEAR):
            inputs |= {_CURVED}
        for var in equation.outvars:  # a mean of parameters alone is the same in every batch
            made_of[id(var)] = marks.get(id(var), inputs) if inputs else inputs
    found = [made_of.get(id(var), frozenset()) for var in jaxpr.outvars]
    return dict(zip(names, found, strict=False))
