"""`sweep`: training many models at once."""

import contextlib
import inspect
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import optax

from fluxlike.compiling import conditions
from fluxlike.compiling.traced_loss import TracedLoss
from fluxlike.core.arrays import total_bytes
from fluxlike.core.errors import InputError, InputTypeError, public, warn
from fluxlike.core.layer import Layer
from fluxlike.core.tree import split
from fluxlike.core.twins import warn_of_twins
from fluxlike.data.batches import Span
from fluxlike.data.feed import Feed
from fluxlike.distributed.placement import Placement, without_mesh
from fluxlike.runtime import tuning
from fluxlike.runtime.progress import Progress
from fluxlike.runtime.seeding import raw_key
from fluxlike.runtime.transfer import concrete
from fluxlike.training.carry import WiderCarry
from fluxlike.training.cursor import FitState
from fluxlike.training.group import Group, Member
from fluxlike.training.history import History
from fluxlike.training.loop import ALL_SKIPPED, Fit, Length
from fluxlike.training.plots import plot_together
from fluxlike.training.run import Run, Settings
from fluxlike.training.setting_up import OptimiserState

_REFUSED = {
    "callbacks": "a callback acts on one trainer; read the histories afterwards",
    "devices": "its members share one device; move the models to it",
    "shard_params": "its members share one device",
}


class Sweep(list[tuple[Any, History]]):
    """What `sweep` gives: a list with `(model, history)` for each member, which can be plotted.

    Attributes:
        ema_models: With `ema=`, each member's average, which is what its validation saw.
    """

    ema_models: list[Any]

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, labels: Sequence[Any] | None = None
    ) -> Any:
        """Draw a panel for each metric, with a curve for each member. It needs the `plot` extra.

        Args:
            path: A file to save the figure in. With None, the figure is left open.
            labels: A name for each member, such as its rate. None numbers them from 0.

        Returns:
            The matplotlib figure.
        """
        if isinstance(path, list | tuple):
            raise InputTypeError("the file comes first: plot(path, labels=[...])")
        labels = range(len(self)) if labels is None else labels
        if len(labels) != len(self):
            raise InputError(f"expected a label for each of {len(self)} members, got {len(labels)}")
        return plot_together([history for _, history in self], [*map(str, labels)], path)


def _pairs(models: Any, optimizers: Any) -> list[tuple[Any, Any]]:
    if not isinstance(models, list | tuple) or not models:
        raise InputTypeError(
            f"sweep takes a list of models, got {models!r:.60}. To try several optimisers on one, "
            "pass [model] * len(optimizers)"
        )
    if hasattr(optimizers, "update") or not isinstance(optimizers, list | tuple):
        optimizers = [optimizers] * len(models)
    if len(optimizers) != len(models):
        raise InputError(
            f"there are {len(models)} models and {len(optimizers)} optimisers. Give one optimiser, "
            "or one for each model; a model may be in the list several times"
        )
    return list(zip(models, optimizers, strict=True))


def _check_options(options: dict[str, Any]) -> None:
    parameters = inspect.signature(Settings.checked).parameters.values()
    known = [x.name for x in parameters if x.kind is x.KEYWORD_ONLY]
    for name in options.keys() - known:
        reason = _REFUSED.get(name, f"of the trainer's options it takes {', '.join(known)}")
        raise InputTypeError(f"sweep does not take {name}=: {reason}")


def _members(loss: Callable[..., Any], pairs: list, key: list[int], options: dict) -> list[Member]:
    given = {id(optimizer): optimizer for _, optimizer in pairs}
    settings = {name: Settings.checked(loss, x, **options) for name, x in given.items()}
    runs: dict[tuple, Run] = {}
    members, descents = [], dict[tuple, Any]()
    for number, (model, optimizer) in enumerate(pairs):
        place = Placement.around(concrete(model, "train", error=InputTypeError, split=True)[0])
        if place.chosen:
            raise InputError(
                f"member {number} is on several devices, and a sweep runs each on one. Move it to "
                "one, or give it a Trainer"
            )
        warn_of_twins(split(model)[1])
        run = runs.setdefault((id(optimizer), place), Run(settings[id(optimizer)], place, key))
        opt = optimizer if isinstance(optimizer, OptimiserState) else None
        members.append(Member(number, run, model, opt, descents))
    return members


def _feeds(data: Any, validation: Any, place: Placement, state: FitState) -> list[Feed]:
    """The feed of the training data, and that of any validation data."""
    feeds = [Feed(data, place, state.reader)]
    if validation is not None:
        feeds.append(Feed.for_evaluation(validation, place))
    if any(feed.one_shot for feed in feeds):
        raise InputTypeError(
            "a sweep may read its data once for each group of members, and an iterator or "
            "generator can be used only once. Pass a DataLoader or a list"
        )
    return feeds


def _first_batch(feed: Feed, key: list[int]) -> tuple:
    """Stand-ins for a feed's first batch."""
    with contextlib.closing(feed.epoch(0, key, limit=1)) as pieces:
        if (piece := next(pieces, None)) is None:
            raise InputError("the data has no batches")
    batch = piece.data.types(piece.size) if isinstance(piece, Span) else piece.arguments
    return jax.tree.map(conditions.type_of, batch)


def _most_at_once(member: Member, feeds: list[Feed]) -> int:
    """How many members like this one may run as one program."""
    types, device = member.types, member.run.placement.local
    batch, *others = (_first_batch(feed, member.run.key) for feed in feeds)
    carry = types.carry
    while True:
        try:
            inputs = types.arrays, carry, batch
            trace = TracedLoss(member.step.objective.run, inputs, device, training=True).trace
            break
        except WiderCarry as found:
            carry = found.like
    has_effects = bool(trace.identity.callbacks or trace.jaxpr.effects)
    if has_effects or (member.has_code and feeds[0].runs_code):
        return 1
    growth = max(total_bytes(x) / max(total_bytes(batch), 1) for x in (batch, *others))
    return tuning.members_at_once(device, trace.jaxpr, total_bytes(types), max(growth, 1))


def _groups(members: list[Member], data: Any, validation: Any) -> list[list[Member]]:
    """Members that can run as one program, in groups of even sizes that fit the device."""
    kinds: dict[tuple, list[Member]] = {}
    for member in members:
        kinds.setdefault(member.likeness(), []).append(member)
    groups = []
    for alike in kinds.values():
        feeds = _feeds(data, validation, alike[0].run.placement, FitState())
        most = _most_at_once(alike[0], feeds) if len(alike) > 1 else 1
        size = math.ceil(len(alike) / math.ceil(len(alike) / most))
        groups += [alike[start : start + size] for start in range(0, len(alike), size)]
    return groups


def _history(whole: History, index: int, entries: int) -> History:
    """One member's first entries. Those of a group hold a list, but for the number of steps."""
    columns = {name: column[:entries] for name, column in whole.items() if entries}
    return History(
        {k: [x[index] if isinstance(x, list) else x for x in own] for k, own in columns.items()}
    )


def _train(
    members: list[Member], data: Any, validation: Any, length: Length, bar: Progress
) -> dict[int, tuple[Any, History, Any]]:
    """By its number, each member's model, history and any average."""
    group, state = Group(members), FitState()
    feed, *held_out = _feeds(data, validation, group.placement, state)
    fit = Fit(None, group, state, feed, next(iter(held_out), None), (), length)
    whole, results = fit(bar), {}
    steps = [*state.cursor.steps, *[group.engine.steps] * len(whole.get("loss", ()))]
    averages = (
        group.models(averaged=True) if group.settings.ema is not None else [None] * len(members)
    )
    rows = zip(members, group.models(), group.engine.statuses(), strict=True)
    for index, (member, model, status) in enumerate(rows):
        entries = sum(step <= status.steps for step in steps[: len(whole.get("loss", ()))])
        results[member.number] = model, _history(whole, index, entries), averages[index]
        if 0 < status.steps == status.skipped:
            warn(f"for member {member.number}, all {status.steps} steps {ALL_SKIPPED}")
    return results


@public
def sweep(
    loss: Callable[..., Any],
    models: Sequence[Any],
    data: Iterable[Any],
    optimizers: optax.GradientTransformation | Sequence[optax.GradientTransformation],
    epochs: int | None = None,
    *,
    steps: int | None = None,
    validation: Iterable[Any] | None = None,
    key: jax.Array | None = None,
    every: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Sweep:
    """Train many models on the same data, each as its own `Trainer` would with the same key.

    Small members that differ only in their arrays and their optimisers' numbers run as one program,
    as many at a time as fit in memory. One whose step is not finite stops alone, with a warning.

    Args:
        loss: `loss(model, *batch)` gives a number, or `(number, {name: metric})`.
        models: A list of them, which are never changed. One that is there twice is two members.
        data: A `DataLoader`, or any series of batches that can be read more than once.
        optimizers: One optax optimiser, or a list with one for each model.
        epochs: How many times to reach the end of the data. None is once, or with `steps` as often
            as those need.
        steps: The most batches to train on. None sets no limit.
        validation: Batches, or a tuple of arrays, for the loss in test mode after each epoch.
        key: A JAX random key for dropout and shuffles, which is every member's. None draws one from
            the stream that `seed` sets.
        every: Validate and make an entry each this many steps, and at the end. None does so each
            epoch.
        progress: Whether to draw a bar in a terminal or a notebook.
        **options: `compute_dtype`, `accumulate`, `on_nonfinite`, `ema`, `carry` and `grad_norm`, as
            for `Trainer`.

    Returns:
        A list with `(model, history)` for each member, and with a method `plot(path, labels=)`. A
            member that stopped has its last good model, and the entries from before it stopped.
            With `ema=`, the list's `ema_models` are the averages, which validation saw.

    Examples:
        >>> x, rates = np.linspace(-1, 1, 32)[:, None], [0.001, 0.5]
        >>> loss, model = lambda m, x, y: fl.mse(m(x), y), fl.Dense(1, 1, init=fl.zeros)
        >>> optimizers = [optax.sgd(rate) for rate in rates]
        >>> results = fl.sweep(loss, [model] * 2, [(x, 3 * x)], optimizers, 40, progress=False)
        >>> [round(history["loss"][-1], 1) for _, history in results]
        [3.0, 0.0]
    """
    if isinstance(loss, Layer | list):
        raise InputTypeError("the loss comes first: sweep(loss, models, data, optimizers, epochs)")
    _check_options(options)
    pairs, length = _pairs(models, optimizers), Length.checked(epochs, steps, every)
    results: dict[int, tuple[Any, History, Any]] = {}
    with without_mesh():
        members = _members(loss, pairs, jax.device_get(raw_key(key)).tolist(), options)
        groups = _groups(members, data, validation)
        with contextlib.closing(Progress(progress, rounds=len(groups))) as bar:
            for group in groups:
                results |= _train(group, data, validation, length, bar)
    found = Sweep(results[member.number][:2] for member in members)
    if options.get("ema") is not None:
        found.ema_models = [results[member.number][2] for member in members]
    return found
