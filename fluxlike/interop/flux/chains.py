"""Lining a `Chain` up with Flux's.

Members that hold arrays meet in order. What lies between them is compared as far as both sides
can be recognised: a file shows a pool, but often not a function, and a closure shows nothing.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from fluxlike import layers
from fluxlike.core.display import header
from fluxlike.interop.feature_order import CHANNEL_NORMS, CONVOLUTIONS
from fluxlike.interop.flux.items import NOTHING, Item, has_arrays
from fluxlike.interop.flux.kinds import KINDS, kind_of
from fluxlike.interop.flux.records import Record, described, holds_arrays
from fluxlike.interop.flux.settings import our_function, their_function

_IDLE = "idle"  # the family of what does nothing in test mode
_ON_FIRST_AXIS = (layers.Dense, layers.Recurrence, layers.MultiHeadAttention)


Pair = tuple[Item, Item]


def _family(layout: tuple[str, ...]) -> Any:
    """Layers with the same fields, such as the pools, are one family. A container is in none."""
    if "layers" in layout:
        return None
    return _IDLE if "p" in layout else layout


def _our_family(value: Any) -> Any:
    if value is layers.flatten or value is layers.identity:
        return _IDLE
    if kind := kind_of(value):
        return _family(kind.layouts[0])
    return "function" if our_function(value) else None


def _their_family(value: Any) -> Any:
    if name := their_function(value):
        return _IDLE if name == "identity" else "function"
    # Upsample's `size` alone would also pass for a LayerNorm, and its `scale` for a Scale.
    for kind in reversed(KINDS.values()):
        if kind.fields(value) is not None:
            return _family(kind.layouts[0])
    return None


def _members(saved: Item) -> list[Item]:
    """The members of a file's chain, with a blank wherever it may have left something out."""
    record, blank = saved.value, Item(saved.path, None)
    items, last = [], 0
    for key, value in record.fields.items():
        if not record.complete and not (record.numbered and key == str(last + 1)):
            items.append(blank)
        items.append(Item(f"{saved.path}.{key}", value))
        last = int(key) if record.numbered else 0
    return items if record.complete else [*items, blank]


def _split(items: list[Item], test: Callable[[Any], bool]) -> tuple[list[Item], list[list[Item]]]:
    """The items that pass a test, and the runs of others before, between and after them."""
    found: list[Item] = []
    runs: list[list[Item]] = [[]]
    for item in items:
        if test(item.value):
            found.append(item)
            runs.append([])
        else:
            runs[-1].append(item)
    return found, runs


def _between(ours: list[Item], theirs: list[Item]) -> Iterator[Pair | str]:
    """Pair two runs of members that hold no arrays."""
    our_families = [_our_family(item.value) for item in ours]
    their_families = [_their_family(item.value) for item in theirs]
    for family in dict.fromkeys(our_families + their_families):
        if family in (None, _IDLE):
            continue
        mine = [x for x, found in zip(ours, our_families, strict=True) if found == family]
        other = [x for x, found in zip(theirs, their_families, strict=True) if found == family]
        if len(mine) == len(other):
            yield from zip(mine, other, strict=True)
        elif len(mine) > len(other) and None not in their_families:
            yield f"{mine[-1].path}: the file has no {header(mine[-1].value)} there"
        elif len(mine) < len(other) and None not in our_families:
            yield f"{other[-1].path}: the model has nothing there for {described(other[-1].value)}"


def _reads_width(layer: Any, rank: int) -> bool:
    """Whether Flux's layer would work along an image's width, where ours takes its channels."""
    if isinstance(layer, layers.LayerNorm):
        return len(layer.shape) <= rank
    if isinstance(layer, layers.Scale):
        return layer.weight.size > 1 and layer.weight.ndim <= rank
    return isinstance(layer, _ON_FIRST_AXIS)


def _wrong_axes(ours: list[Item], plain: list[bool]) -> Iterator[str]:
    """Find layers that get an image straight from a convolution, and take its first axis in Flux.

    `plain` says of each run between members with arrays that both sides show all of it.
    """
    rank, runs = 0, iter(plain)
    is_plain = next(runs)
    for path, layer in ours:
        if rank and is_plain and _reads_width(layer, rank):
            yield (
                f"{path}: on an image, Flux's layer works along the width, and {header(layer)} "
                "along the channels. Move that axis last with a function before it, and back after"
            )
        if has_arrays(layer):
            kept = rank if is_plain and isinstance(layer, CHANNEL_NORMS) else 0
            rank = layer.weight.ndim - 2 if isinstance(layer, CONVOLUTIONS) else kept
            is_plain = next(runs)


def lined_up(ours: list[Item], saved: Item, *, named: bool) -> Iterator[Pair | str]:
    """Each of our members with its partner among the `saved` ones, and each problem.

    A member that has none is paired with None. `named` says that ours have names.
    """
    record: Record = saved.value
    mine, our_runs = _split(ours, has_arrays)
    other, their_runs = _split(_members(saved), holds_arrays)
    for one, two in itertools.zip_longest(mine, other):
        yield one or NOTHING, two or Item(f"the end of {saved.path}", None)
    if len(mine) != len(other):
        return
    if named and not record.numbered:
        our_names, their_names = ([x.path.rpartition(".")[2] for x in xs] for xs in (mine, other))
        if our_names != their_names:
            yield f"{saved.path}: has the layers {their_names}, but the model has {our_names}"
    plain = []
    for our_run, their_run in zip(our_runs, their_runs, strict=True):
        yield from _between(our_run, their_run)
        plain.append(
            all(_our_family(item.value) is not None for item in our_run)
            and all(_their_family(item.value) is not None for item in their_run)
        )
    yield from _wrong_axes(ours, plain)
