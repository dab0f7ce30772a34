"""Where a rule is not held to PyTorch's answer, and why."""

import torch

from tests.full.interop.aten_calls import tensors_in

EVERYTHING = ("result", "gradient")
# Models mask with minus infinity before these, so their gradients are compared there too.
_TAKE_MASKS = set(
    """_softmax _log_softmax _safe_softmax logsumexp logcumsumexp logaddexp exp sigmoid relu amax
    max max.dim maximum where.self add.Tensor clamp scaled_dot_product_attention""".split()
)
# Whether these give NaN or infinity, and how far it spreads, depends on the order of their sums,
# or on whether a zero weight or a zero of padding is multiplied or skipped.
_SUMS = ("linalg_inv", "linalg_det", "linalg_slogdet", "linalg_cholesky", "linalg_solve")
_SUMS += ("linalg_matrix_exp", "_fft", "convolution", "upsample_l", "upsample_b", "upsample_t")
_SUMS += ("_upsample_bi", "grid_sampler", "_euclidean_dist", "_cdist", "_pdist", "_grouped_mm")
_SUMS += ("bilinear",)
# With values of 100 and 0.001 side by side, these lose most digits on both sides.
_CANCELLING = ("_euclidean_dist", "linalg_matrix_exp", "linalg_solve", "grid_sampler")
_INFINITE = ("masked", "not finite")
_NORMS = ("_native_batch_norm", "native_layer_norm", "native_group_norm")


def _has_ties(x):
    return x.double().nan_to_num().unique().numel() < x.numel()


def _divides(divisor, x):
    return ((x.real.double() % divisor.real.double() == 0) & (x != 0)).any()


def _is_half(x):
    return x.dtype in (torch.float16, torch.bfloat16)


def _has_odd_types(tensors):
    types = {x.dtype for x in tensors}
    return len(types) > 1 or not types <= {torch.float, torch.double, torch.cfloat}


def _overflows_an_integer(name, call):
    """Whether a float becomes an integer that cannot hold it, which C++ leaves undefined."""
    writes = name == "copy" or name.endswith("_scatter")
    dtype = call["self"].dtype if writes else call.get("dtype")
    if dtype in (None, torch.bool) or dtype.is_floating_point or dtype.is_complex:
        return False
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    floats = [x.real.double() for x in tensors_in(call) if x.is_floating_point() or x.is_complex()]
    return not all(((x > least - 1.0) & (x < most + 1.0)).all() for x in floats)


def _is_nearly_whole(call):
    """Whether a fractional factor keeps a size or doubles it."""
    pairs = zip(call["input"].shape[2:], call["scale_factors"] or (), strict=False)
    return any(factor % 1 and int(n * factor) in (n, 2 * n) for n, factor in pairs)


def excused(name, call, pool):
    """How the labels start, of the results and gradients that may differ in a call."""
    for reasons in (_by_rounding, _left_open, _by_our_choice, _by_pytorchs_faults):
        yield from reasons(name, call, pool)


def _by_rounding(name, call, pool):
    if pool == "not finite" or (pool == "masked" and name not in _TAKE_MASKS):
        yield "gradient"  # each formula meets `0 * inf` in its own places
    if pool in _INFINITE and name.startswith(_SUMS + _NORMS):
        yield from EVERYTHING
    if pool in _INFINITE and name.startswith(("var_mean", "std_mean")):
        yield "result 1"  # PyTorch updates a mean value by value, which turns infinity to NaN
    if pool == "large" and name.startswith(_CANCELLING):
        yield from EVERYTHING
    if pool == "large" and name == "special_log_ndtr":
        yield "gradient"  # on both sides, an exponential of two large terms that nearly cancel


def _left_open(name, call, pool):
    """PyTorch promises no one answer here."""
    tensors = tensors_in(call)
    if any(x.is_complex() for x in tensors):
        if pool != "own" or (name == "pow.Scalar" and call["self"] == 0):
            yield from EVERYTHING  # these values lie on branch cuts and poles
        if name in ("logaddexp", "logsumexp", "logcumsumexp"):
            yield from EVERYTHING  # a complex logarithm is fixed only up to a whole turn
    if _overflows_an_integer(name, call):
        yield from EVERYTHING
    if name.startswith(("linalg_", "_cdist")) and "norm" not in name and _has_odd_types(tensors):
        yield from EVERYTHING  # PyTorch lets these types pass only on a few paths, as when empty
    if name in ("topk", "kthvalue", "median.dim") and _has_ties(call["self"]):
        yield from ("result 1", "gradient")  # which of equal values is picked
    if name == "logcumsumexp" and call["self"].isneginf().all():
        yield "gradient"  # of a sum with no terms
    if name in ("fmod.Tensor", "remainder.Tensor") and _divides(call["other"], call["self"]):
        yield "gradient 1"  # the result jumps there
    if name == "polar" and (call["abs"].real <= 0).any():
        yield "gradient"  # PyTorch's formula is for positive lengths
    if name.startswith("empty"):
        yield "values"  # they are whatever the memory held


def _by_our_choice(name, call, pool):
    if name.startswith(_NORMS) and _is_half(call["input"]):
        yield from ("result 1", "result 2")  # statistics stay in float32, as on PyTorch's GPUs
    if "max_pool" in name and pool == "not finite":
        yield "result 1"  # of several NaNs, PyTorch names the last and we the first
    if name == "div.Tensor" and torch.as_tensor(call["self"]).dtype == torch.bool:
        # XLA makes a product with booleans a choice, so False / 0 is 0.
        divisor = torch.as_tensor(call["other"])
        yield from ["result"] if ((divisor == 0) | divisor.isnan()).any() else []
    if name == "repeat_interleave.Tensor" and call["output_size"] is None:
        yield from EVERYTHING  # refused, since the shape depends on the values


def _by_pytorchs_faults(name, call, pool):
    if name == "hardsigmoid" and call["self"].dtype == torch.float64:
        yield "gradient"  # its sixth has only float32's digits
    if name == "digamma" and ((x := call["self"].real.double()) == -x.abs().round()).any():
        yield "gradient"  # at a pole it is finite, but only since pi is rounded
    if name.startswith("_embedding_bag") and call["mode"] == 2 and pool == "not finite":
        yield "result"  # it passes over a NaN unless that comes first in its bag
    if name == "upsample_nearest2d.vec" and _is_nearly_whole(call):
        yield from EVERYTHING  # its CPU kernel for small images ignores the factor; others do not
    if name.endswith("_aa.vec") and _is_nearly_whole(call):
        yield "gradient"  # it skips an axis that keeps its size, but not on the way back
    if name.endswith("_aa.vec") and (call["output_size"] or [0])[-1] == 1:
        yield "result"  # at a width of 1, its CPU kernel gives each row the first row's value
    if name == "as_strided_scatter":
        yield "gradient 0"  # it gives one to the values that are overwritten
