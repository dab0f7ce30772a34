"""Checks that layers of images share: the input's axes, the padding, and that a window fits."""

from collections.abc import Sequence

import jax

from fluxlike.core.errors import InputError, ShapeError
from fluxlike.inputs import checks

Pad = int | str | Sequence[int | Sequence[int]]
Pairs = tuple[tuple[int, int], ...]


def check_image(x: jax.Array, rank: int, channels: int | None = None) -> None:
    """Check for `(N, *spatial, channels)`, and if it is not, guess what it is."""
    if x.ndim == rank + 2 and channels in (None, x.shape[-1]):
        return
    axes = "T" if rank == 1 else "DHW"[-rank:] if rank <= 3 else "S" * rank
    guesses = []
    if x.ndim == rank + 2:
        if x.shape[1] == channels:
            guesses.append((f"PyTorch's NC{axes} order", f'from_layout(x, "NC{axes}")'))
        if x.shape[-2] == channels:
            guesses.append((f"Flux's {axes[::-1]}CN order", f'from_layout(x, "{axes[::-1]}CN")'))
    elif x.ndim == rank + 1:
        if channels in (None, x.shape[-1]):
            guesses.append((f"unbatched, in {axes}C order", "x[None]"))
        elif x.shape[0] == channels:
            guesses.append((f"unbatched, in C{axes} order", f'from_layout(x, "C{axes}")'))
        if channels in (None, 1):
            guesses.append((f"a batch with no channel axis, N{axes}", "x[..., None]"))
    elif x.ndim == rank and channels in (None, 1):
        guesses.append((f"unbatched with no channel axis, {axes}", f'from_layout(x, "{axes}")'))
    hint = "; or ".join(f"{what}: use {fix}" for what, fix in guesses)
    raise ShapeError(
        f"expected shape (N, {', '.join(axes)}, {channels or 'C'}), got {x.shape}. "
        + (
            f"It seems to be {hint}"
            if hint
            else "Change this layer's sizes, or what comes before it"
        )
    )


def padding(pad: Pad, same: Sequence[int]) -> Pairs:
    """A `(low, high)` pair for each axis. `same` is each axis's total for `pad="same"`."""
    if isinstance(pad, str):
        if pad != "same":
            raise InputError(f'pad must be "same" or integers (0 for none), got {pad!r}')
        return tuple((total - total // 2, total // 2) for total in same)
    items = pad if isinstance(pad, tuple | list) else [pad] * len(same)
    if len(items) != len(same):
        raise InputError(
            f"pad needs an integer or a (low, high) pair for each of {len(same)} axes, got {pad!r}"
        )
    pairs = (checks.per_axis("pad", item, 2, least=0) for item in items)
    return tuple((low, high) for low, high in pairs)


def check_fit(x: jax.Array, span: Sequence[int], pad: Pairs) -> None:
    """Check that a window fits into the padded input at least once."""
    padded = tuple(n + low + high for n, (low, high) in zip(x.shape[1:-1], pad, strict=True))
    if any(n < k for n, k in zip(padded, span, strict=True)):
        raise ShapeError(
            f"the window spans {tuple(span)}, more than the padded input's {padded} "
            f"(shape {x.shape}). Use a larger input, more padding or fewer strided layers"
        )
