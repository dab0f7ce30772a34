"""Comparing a rule with its ATen operator on one call, in several types and at edge values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch

from fluxlike.interop.aten.rules.table import ChannelsLast, apply, as_tensor
from tests.full.interop.aten_calls import in_pytorch, mapped, quietly, tensors_in
from tests.full.interop.aten_differences import EVERYTHING, excused

TYPES = [
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.complex64,
    torch.int64,
    torch.int8,
    torch.uint8,
    torch.bool,
]
# The values that replace a call's own. There are few, so that they tie often.
KINKS = [0.0, -0.0, 0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.0, -2.0, 2.5, 3.0, -3.0, 6.0]
POOLS = {
    "kinks": KINKS,
    "large": [*KINKS[:6], 20.0, -20.0, 100.0, -100.0, 1e-3, -1e-3],
    "masked": [-math.inf, -math.inf, -1.0, 0.0, 0.5, 2.0],
    "not finite": [*KINKS, math.inf, math.inf, -math.inf, -math.inf, math.nan, math.nan],
}
# Arguments whose values must make sense: places, sorted edges and variances.
STRUCTURE = {"index", "indices", "offsets", "sorter", "sorted_sequence", "boundaries", "target"}
STRUCTURE |= {"running_var", "repeats", "offs"}
# A few roundings of each type, as a share of the value, or of the tensor's typical value.
TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-5, "float64": 1e-9}


def _data(function, arguments):
    return {k: v if k in STRUCTURE else mapped(function, v) for k, v in arguments.items()}


def retyped(arguments, choose):
    """A call with each tensor of numbers in the type that `choose()` gives."""

    def cast(x):
        dtype = choose()
        if x.dtype == torch.bool:
            return x
        if dtype.is_complex and not x.is_complex():
            return torch.complex(x.float(), x.float().flatten().roll(1).reshape(x.shape) / 2)
        with quietly():
            return x.to(dtype)

    changed = _data(cast, arguments)
    for key in {"running_var", "sorted_sequence", "boundaries"} & arguments.keys():
        if changed.get("running_mean") is not None:
            changed[key] = arguments[key].to(changed["running_mean"].dtype)
    return changed


def redrawn(arguments, pool, rng):
    """A call with its tensors' values drawn from a pool."""

    def draw(x):
        values = POOLS[pool] if x.is_floating_point() else [-3, -2, -1, 0, 1, 1, 2, 3, 7]
        values = [True, False] if x.dtype == torch.bool else values
        return torch.tensor(rng.choices(values, k=x.numel())).to(x.dtype).reshape(x.shape)

    if "attn_mask" in arguments and pool != "kinks":  # huge scores would magnify any rounding
        return arguments | {"attn_mask": mapped(draw, arguments["attn_mask"])}
    return _data(draw, arguments)


def jax_type(dtype):
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def to_numpy(x):
    x = x.detach().to_dense().resolve_conj().resolve_neg()
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy().astype(jax_type(x.dtype))


def in_jax(name, arguments, arrays, uniform=None, wrapped=()):
    """A rule's results as a list, with `arrays` in the place of the call's tensors.

    The arguments named in `wrapped` come with their channels last.
    """
    arrays = iter(arrays)
    given = mapped(jax_type, mapped(lambda _: next(arrays), arguments), torch.dtype)
    given |= {key: ChannelsLast(jnp.moveaxis(given[key], 1, -1)) for key in wrapped}
    with jax.numpy_rank_promotion("allow"):
        return jax.tree.leaves(as_tensor(apply(name, list(given.values()), uniform)))


def _is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def reference(name, arguments, run=in_pytorch):
    """PyTorch's results, random cotangents for them, and each tensor's gradient if it has one."""
    # Copies, since the samples were made in inference mode.
    free = {
        key: mapped(lambda x, key=key: x.clone().requires_grad_(_has_gradient(key, x)), value)
        for key, value in arguments.items()
    }
    try:
        results = run(name, free)
    except RuntimeError:  # some operators refuse a tensor that wants a gradient
        free = mapped(torch.Tensor.detach, free)
        results = run(name, free)
    rng = torch.Generator().manual_seed(0)
    cotangents = []
    for y in results:
        # Eighths are exact in every type, so that a wider run has the same cotangents.
        parts = (torch.randint(-8, 8, (2, *y.shape), generator=rng) / 4 + 1 / 8) * y.requires_grad
        cotangents.append((torch.complex(*parts) if y.is_complex() else parts[0]).to(y.dtype))
    pairs = [(y, dy) for y, dy in zip(results, cotangents, strict=True) if y.requires_grad]
    if pairs:
        try:
            with quietly():
                torch.autograd.backward(*zip(*pairs, strict=True))
        except RuntimeError:  # PyTorch has no gradient for this operator in this type
            return results, cotangents, [None] * len(tensors_in(free))
    return results, cotangents, [x.grad for x in tensors_in(free)]


def _has_gradient(key, x):
    return _is_inexact(x) and not key.startswith("running_")


def _compiled(name, arguments, wrapped, wanted):
    """A function from arrays and cotangents to the results, and the gradients that are wanted."""

    def both(arrays, cotangents):
        def function(free):
            given = [free.get(i, x) for i, x in enumerate(arrays)]
            results = in_jax(name, arguments, given, wrapped=wrapped)
            # JAX's complex gradients are the conjugates of PyTorch's.
            pairs = zip(results, cotangents, strict=False)
            terms = [(y * dy.conj()).real.sum() for y, dy in pairs if y.shape == dy.shape]
            return sum((term.astype(float) for term in terms), 0.0), results

        if not wanted:
            return function({})[1], {}
        gradients, results = jax.grad(function, has_aux=True)({i: arrays[i] for i in wanted})
        return results, jax.tree.map(jnp.conj, gradients)

    return jax.jit(both)


def close(ours, theirs, dtype):
    """Where two arrays agree, to within the rounding of a type."""
    if not jnp.issubdtype(ours.dtype, jnp.inexact):
        return ours == theirs
    tolerance = TOLERANCES[jnp.finfo(dtype).dtype.name]
    ours, theirs = (np.asarray(x).astype(complex) for x in (ours, theirs))
    sizes = np.abs(theirs[np.isfinite(theirs)])
    typical = max(np.median(sizes) if sizes.size else 0, 1)
    with np.errstate(all="ignore"):
        return np.isclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True)


def _coarsest(tensors):
    types = [jax_type(x.dtype) for x in tensors if _is_inexact(x)]
    return max(types, key=lambda dtype: float(jnp.finfo(dtype).eps), default=None)


def _widened(arguments):
    def wide(dtype):
        return (
            torch.cdouble
            if dtype.is_complex
            else torch.double
            if dtype.is_floating_point
            else dtype
        )

    return mapped(wide, mapped(lambda x: x.to(wide(x.dtype)), arguments), torch.dtype)


class Comparison:
    """A rule, compiled once for a call's shapes, types and options."""

    def __init__(self, name, arguments, rng):
        """Raises what PyTorch does, if it refuses the call."""
        self.name = name
        gradients = reference(name, arguments)[2]
        self.wanted = [i for i, gradient in enumerate(gradients) if gradient is not None]
        images = [k for k, x in arguments.items() if isinstance(x, torch.Tensor) and x.ndim > 2]
        wrapped = [key for key in images if rng.random() < 0.5]
        self.function = _compiled(name, arguments, wrapped, self.wanted)

    def differences(self, arguments, expected, excuses):
        """What differs from `expected`, which `reference` gave, as a list of complaints."""
        results, cotangents, _ = expected
        inputs = tensors_in(arguments)
        ours, our_gradients = self.function(*mapped(to_numpy, [inputs, cotangents]))
        if results and not ours:
            return ["no result"]
        found = [(f"result {i}", y, 0, i) for i, y in enumerate(ours)]
        found += [(f"gradient {i}", dx, 2, i) for i, dx in our_gradients.items()]
        complaints = []
        for what, y, part, i in found:
            if what.startswith(excuses):
                continue
            y, theirs = np.asarray(y), to_numpy(expected[part][i])
            if (y.shape, y.dtype) != (theirs.shape, theirs.dtype):
                complaints.append(f"{what}: {y.dtype}{y.shape}, not {theirs.dtype}{theirs.shape}")
                continue
            if "values" in excuses:
                continue
            dtype = _coarsest([expected[part][i], *results[:1]])
            good = close(y, theirs, dtype)
            if y.dtype == np.uint8 and "upsample" in self.name and "nearest" not in self.name:
                good = np.abs(y.astype(int) - theirs) <= 1  # PyTorch's weights are in fixed point
            if part == 2:  # where PyTorch has no finite gradient, any will do
                good |= ~np.isfinite(theirs)
            if not good.all():
                good |= self._close_to_exact(y, arguments, part, i, dtype)
            if not good.all():
                complaints.append(f"{what}: {y[~good][:4]}, not {theirs[~good][:4]}")
        return complaints

    def _close_to_exact(self, y, arguments, part, i, dtype):
        """Where PyTorch has rounded more than we have, its answer in float64 is the judge."""
        try:
            exact = reference(self.name, _widened(arguments))[part][i]
        except RuntimeError:
            return False
        exact = exact.detach().resolve_conj().numpy()
        return exact.shape == y.shape and close(y, exact, dtype)


def variants(arguments, rng, count):
    """A call as it is, then in `count` other types, and with its tensors' types mixed."""
    yield arguments
    tensors = tensors_in(arguments)
    for dtype in rng.sample(TYPES, count) if tensors else ():
        yield retyped(arguments, lambda dtype=dtype: dtype)
    # PyTorch does not check that the types of empty tensors match.
    if len(tensors) > 1 and all(x.numel() for x in tensors):
        yield retyped(arguments, lambda: rng.choice([torch.float32, *TYPES]))


def _needs_64_bits(arguments):
    tensors = tensors_in(arguments)
    integers = [x for x in tensors if not _is_inexact(x)]
    numbers = [x for x in arguments.values() if isinstance(x, int)] if integers else []
    return (
        any(x.dtype in (torch.double, torch.cdouble) for x in tensors)
        or any((x != x.int()).any() for x in integers)
        or any(2**31 <= abs(number) < 2**62 for number in numbers)  # larger ones mean "no limit"
    )


def check(name, arguments, rng):
    """For each set of values that PyTorch takes: its pool, the call, and our complaints."""
    with jax.enable_x64(_needs_64_bits(arguments)):
        comparison = None
        for pool in ("own", *(POOLS if tensors_in(arguments) else ())):
            call = arguments if pool == "own" else redrawn(arguments, pool, rng)
            excuses = tuple(excused(name, call, pool))
            if set(EVERYTHING) <= set(excuses):
                continue
            try:
                expected = reference(name, call)
            except (RuntimeError, IndexError, ValueError, TypeError):
                continue
            if any(x.dtype == torch.complex32 for x in expected[0]):  # JAX has no such type
                return
            comparison = comparison or Comparison(name, call, rng)
            yield pool, call, comparison.differences(call, expected, excuses)
