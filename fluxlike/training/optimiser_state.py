"""Reading optax's state: which leaf belongs to which parameter, and carrying leaves over."""

import collections
from collections.abc import Collection, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fluxlike.core.arrays import is_inexact
from fluxlike.core.closures import captured
from fluxlike.core.errors import warn


class Leaf(NamedTuple):
    """One array of an optimiser's state."""

    path: str
    value: Any
    role: str  # the innermost state's class and field, such as "ScaleByAdamState.mu"
    parent: tuple  # the path of that state
    param: int | None  # the position of its parameter among the view's leaves


def _text(keys: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".")


def leaves(state: Any, treedef: Any) -> list[Leaf]:
    """The leaves of a state. `treedef` is that of the parameters, as the optimiser sees them."""
    view = jax.tree.leaves_with_path(treedef.unflatten(range(treedef.num_leaves)))
    params = {tuple(map(str, keys)): index for keys, index in view}
    found = []
    for keys, value in jax.tree.leaves_with_path(state):
        names = tuple(map(str, keys))
        end = next((i for i in range(len(keys) + 1) if names[i:] in params), len(keys))
        node, role, parent = state, "", names[:0]
        for depth, key in enumerate(keys[:end]):
            if isinstance(key, jax.tree_util.GetAttrKey):
                role, parent = f"{type(node).__name__}.{key.name}", names[:depth]
                node = getattr(node, key.name, None)
            elif isinstance(node, tuple | list | dict):
                node = node[key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key]
        own = not role.endswith((".count", ".hyperparams"))  # which a bare array's path would match
        found.append(
            Leaf(_text(keys), value, role, parent, params.get(names[end:]) if own else None)
        )
    return found


def leaves_by_path(state: Any) -> dict[str, Any]:
    return {_text(keys): leaf for keys, leaf in jax.tree.leaves_with_path(state)}


def holds(state: Any, cls: type) -> bool:
    """Whether a state has a part of one of optax's classes, and so follows that class's rule."""
    return any(isinstance(x, cls) for x in jax.tree.leaves(state, lambda x: isinstance(x, cls)))


def type_name(array: Any) -> str:
    """The dtype and shape of an array that may be missing, as text."""
    return "nothing" if array is None else f"{array.dtype} {array.shape}"


def same_type(a: Any, b: Any) -> bool:
    return type_name(a) == type_name(b)


def with_values(state: Any, values: Sequence[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(state), values)


def moment_counts(found: list[Leaf]) -> list[int]:
    """The positions of the counts that say how old the moments beside them are, as Adam's does."""
    owners = {leaf.parent for leaf in found if leaf.param is not None}
    others = {x.parent for x in found if x.param is None and not x.role.endswith(".count")}
    return [
        index
        for index, leaf in enumerate(found)
        if leaf.role.endswith(".count") and leaf.parent in owners - others
    ]


class Cohort(NamedTuple):
    """A group of parameters that joined the run late, as by thawing, with the counts at that time.

    Adam corrects its moments by their age, so these are updated with counts that start from there.
    """

    paths: tuple[str, ...]
    starts: tuple[tuple[str, int], ...]  # by role


def with_cohort(
    cohorts: Sequence[Cohort], fresh: Collection[str], paths: Sequence[str], found: list[Leaf]
) -> tuple[Cohort, ...]:
    """The cohorts among `paths`, with a new one for the `fresh` parameters."""
    kept = [
        c._replace(paths=tuple(p for p in c.paths if p in paths and p not in fresh))
        for c in cohorts
    ]
    counts = (
        {found[i].role: int(jax.device_get(found[i].value)) for i in moment_counts(found)}
        if fresh
        else {}
    )
    new = Cohort(tuple(fresh) if any(counts.values()) else (), tuple(counts.items()))
    return tuple(cohort for cohort in (*kept, new) if cohort.paths)


@jax.jit
def shifted(kept: list, old_start: list, new_start: list) -> list:
    """State that began as a copy of the weights, moved as far as the weights were."""
    return [
        jnp.where(old == new, x, x + (new - old)) if is_inexact(x) else x
        for x, old, new in zip(kept, old_start, new_start, strict=True)
    ]


def matched(old: list[Leaf], new: list[Leaf]) -> list[Leaf | None]:
    """For each leaf of another optimiser's state, the old leaf that plays the same part."""
    pools = collections.defaultdict(list)
    for leaf in old:
        pools[leaf.role, leaf.param, type_name(leaf.value)].append(leaf)
    turns: collections.Counter = collections.Counter()
    found: list[Leaf | None] = []
    for leaf in new:
        pool = pools[key := (leaf.role, leaf.param, type_name(leaf.value))]
        turn = min(turns[key], len(pool) - 1) if leaf.role.endswith(".count") else turns[key]
        found.append(pool[turn] if 0 <= turn < len(pool) else None)
        turns[key] += 1
    return found


def sources(old: list[Leaf], new: list[Leaf]) -> list[Leaf | None]:
    """The old leaves that another optimiser takes over. Its own settings are not among them."""
    pairs = zip(new, matched(old, new), strict=True)
    return [None if leaf.role.endswith(".hyperparams") else source for leaf, source in pairs]


def schedule_counts(found: list[Leaf]) -> list[int]:
    """The positions of the counts that say where a schedule stands."""
    counts = (i for i, x in enumerate(found) if x.role.endswith(".count") and "Schedule" in x.role)
    return [index for index in counts if index not in moment_counts(found)]


def inherited(old: Any, new: Any, treedef: Any, updates: Any, is_same_rule: bool) -> Any:
    """A new optimiser's state, with the moments and counts of the old one."""
    before, after = leaves(old, treedef), leaves(new, treedef)
    taken, late = sources(before, after), schedule_counts(after)
    used = {source.path for source in taken if source}
    dropped = {x.role for x in before if x.path not in used and x.param is not None}
    if dropped:
        warn(f"the new optimiser has no place for {', '.join(sorted(dropped))}, which is dropped")
    elif not is_same_rule and any(source and source.param is not None for source in taken):
        warn(
            "the new optimiser follows another rule, but takes the old one's moments; "
            "reset() clears them, and so does a new setup"
        )
    # The optimiser inside `MultiSteps` takes only some of the updates.
    inner = next((x.value for x in before if x.role == "MultiStepsState.gradient_step"), updates)
    ahead = {i: inner if "inner_opt_state" in after[i].path else updates for i in late}
    values = [
        source.value if source else leaf.value + ahead[index] if index in ahead else leaf.value
        for index, (leaf, source) in enumerate(zip(after, taken, strict=True))
    ]
    return with_values(new, values)


def rules(optimizer: Any) -> list[str]:
    """The names of optax's update rules in an optimiser, as a label that a saved run keeps.

    It only serves warnings, by telling apart rules with one class of state, as Adam and Adamax.
    """
    names, seen, level = set(), set(), [optimizer.update]
    while level:
        if id(item := level.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, FunctionType) and item.__module__.startswith("optax"):
            names.add(item.__qualname__.partition(".")[0])
            level += captured(item)
        elif isinstance(item, tuple | list | dict):
            level += item.values() if isinstance(item, dict) else item
    stateless = {"scale_by_learning_rate", "scale_by_schedule", "scale_by_trust_ratio"}
    return sorted(name for name in names - stateless if name.startswith("scale_by_"))


def same_rules(optimizer: Any, other: Any) -> bool:
    return rules(optimizer) == rules(other)
