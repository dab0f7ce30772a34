"""Reading a PyTorch state dict, and matching its keys to a model's paths."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fluxlike.core.arrays import is_half
from fluxlike.core.errors import CheckpointError, InputTypeError, listed
from fluxlike.core.tree import is_array, join
from fluxlike.inputs.convert import from_foreign, is_foreign
from fluxlike.interop.tensor_files import tensors_in

Weights = Mapping[str, Any] | str | os.PathLike[str]
Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
Name = tuple[str | tuple[int, ...], ...]  # a run of numbered segments counts as one

_WRAPPERS = ("layers", "layer", "cell")  # segments that our containers add and PyTorch's lack
_RECURRENT = re.compile(r"(.*?)((?:weight|bias)_(?:ih|hh))_l(\d+)(_reverse)?")
_SYNONYMS = {
    "weight_g": "gain",
    "weight_v": "weight",
    "parametrizations.weight.original0": "gain",
    "parametrizations.weight.original1": "weight",
    **{f"{part}_proj_weight": f"{part}_proj.weight" for part in "qkv"},
}


class Entry(NamedTuple):
    """An array, and the key under which it came."""

    key: str
    array: np.ndarray


def to_numpy(value: Any) -> np.ndarray:
    """A tensor or an array in NumPy, with a narrow tensor's floats in float32."""
    array = np.asarray(from_foreign(value))
    return array.astype(np.float32) if is_foreign(value) and is_half(array) else array


def read(weights: Weights) -> dict[str, np.ndarray]:
    """The arrays of a state dict or a safetensors file."""
    if isinstance(weights, str | os.PathLike):
        return {tensor.key: tensor.read() for tensor in tensors_in(Path(weights))}
    if not isinstance(weights, Mapping):
        raise InputTypeError(
            "weights must be a state dict or the path of a safetensors file, got "
            f"{type(weights).__name__}. For a PyTorch module, pass module.state_dict()"
        )
    arrays = {}
    for key, value in weights.items():
        if not is_array(array := to_numpy(value)):
            raise InputTypeError(
                f"weights[{key!r}] is a {type(value).__name__}, not an array. If this is a "
                "training checkpoint, pass only the state dict inside it"
            )
        arrays[key] = array
    return arrays


def renamed(arrays: Mapping[str, np.ndarray], rename: Rename) -> list[tuple[str, Entry]]:
    """Each array under its new name, without those that are renamed to None."""
    if rename is None or callable(rename):
        names = [key if rename is None else rename(key) for key in arrays]
    elif isinstance(rename, Mapping):
        if idle := [old for old in rename if not any(_begins(key, old) for key in arrays)]:
            raise CheckpointError(
                f"rename has {idle}, but no key begins so. The keys are {listed(arrays)}"
            )
        names = [_with_prefix(key, rename) for key in arrays]
    else:
        raise InputTypeError(f"rename must be a dict of prefixes or a function, got {rename!r:.60}")
    entries = map(Entry, arrays, arrays.values())
    return [(name, entry) for name, entry in zip(names, entries, strict=True) if name is not None]


def _begins(key: str, prefix: str) -> bool:
    return not prefix or f"{key}.".startswith(prefix.rstrip(".") + ".")


def _with_prefix(key: str, rename: Mapping[str, str | None]) -> str | None:
    old = max((prefix for prefix in rename if _begins(key, prefix)), key=len, default=None)
    if old is None:
        return key
    new = rename[old]
    return None if new is None else join(new.rstrip("."), key[len(old) :].lstrip("."))


def _unpacked(entries: list[tuple[str, Entry]], own: set[str]) -> Iterator[tuple[str, Entry]]:
    """Give each layer that PyTorch packs into one module a name of its own."""
    found = [match for name, _ in entries if (match := _RECURRENT.fullmatch(name))]
    stacked = {match[1] for match in found if match[3] != "0"}
    two_way = {match[1] for match in found if match[4]}
    for name, entry in entries:
        module, _, last = name.rpartition(".")
        if last in own:
            yield name, entry
        elif match := _RECURRENT.fullmatch(name):
            level = match[3] if match[1] in stacked else ""
            way = "backward" if match[4] else "forward" if match[1] in two_way else ""
            yield join(module, level, way, match[2]), entry
        elif last in ("in_proj_weight", "in_proj_bias") and entry.array.ndim:
            for part, array in zip("qkv", np.array_split(entry.array, 3), strict=True):
                yield join(module, f"{part}_proj", last.split("_")[-1]), Entry(entry.key, array)
        elif ending := next((end for end in _SYNONYMS if f".{name}".endswith(f".{end}")), None):
            yield name.removesuffix(ending) + _SYNONYMS[ending], entry
        elif last != "num_batches_tracked":  # it only serves BatchNorm's momentum=None
            yield name, entry


def _parse(name: str, skipped: Collection[str]) -> Name:
    *modules, last = name.split(".")
    segments = [*(segment for segment in modules if segment not in skipped), last]
    parsed: list[str | tuple[int, ...]] = []
    for numbered, group in itertools.groupby(segments, str.isdecimal):
        run = list(group)
        parsed += [tuple(map(int, run))] if numbered else run
    return tuple(parsed)


def _by_first(names: Mapping[Name, Any]) -> dict[Any, dict[Name, Any]]:
    groups: dict[Any, dict[Name, Any]] = {}
    for name, value in names.items():
        groups.setdefault(name[0] if name else None, {})[name[1:]] = value
    return groups


def _pairs(ours: Mapping[Name, str], theirs: Mapping[Name, Entry]) -> Iterator[tuple[str, Entry]]:
    """Match named modules by name, and numbered ones by their order among those with weights."""
    mine, other = _by_first(ours), _by_first(theirs)
    numbers = [sorted(key for key in side if isinstance(key, tuple)) for side in (mine, other)]
    partner = dict(zip(*numbers, strict=True)) if len(numbers[0]) == len(numbers[1]) else {}
    for first, group in mine.items():
        if (match := other.get(partner.get(first, first))) is None:
            continue
        yield from [(group[()], match[()])] if first is None else _pairs(group, match)


def matched(
    wanted: Collection[str], entries: list[tuple[str, Entry]]
) -> tuple[dict[str, Entry], list[str]]:
    """The entry for each wanted name that has one, and the keys that are left over."""
    clash = len({_parse(name, _WRAPPERS) for name in wanted}) < len(set(wanted))
    skipped = () if clash else _WRAPPERS
    theirs: dict[Name, Entry] = {}
    for name, entry in _unpacked(entries, {name.rpartition(".")[2] for name in wanted}):
        if (other := theirs.setdefault(_parse(name, skipped), entry)) is not entry:
            raise CheckpointError(
                f"the keys {other.key} and {entry.key} both stand for {name}; rename one of them"
            )
    found = dict(_pairs({_parse(name, skipped): name for name in wanted}, theirs))
    used = set(map(id, found.values()))
    return found, list(dict.fromkeys(x.key for x in theirs.values() if id(x) not in used))
