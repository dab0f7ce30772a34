"""A run in a file, and back."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fluxlike import checkpoint
from fluxlike.core.arrays import is_half
from fluxlike.core.errors import CheckpointError, warn
from fluxlike.core.paths import flatten
from fluxlike.core.tree import join
from fluxlike.metrics.tally import Tally
from fluxlike.training import optimiser_state
from fluxlike.training.carry import widened
from fluxlike.training.cursor import Cursor, FitState
from fluxlike.training.history import History
from fluxlike.training.interrupt import uninterrupted
from fluxlike.training.run import Run, kept_or_fresh
from fluxlike.training.step import Status

VERSION = 3  # of a trainer's entries; the first had no "version"


def write(path: checkpoint.Path, run: Run, fit_state: FitState) -> None:
    engine, cursor = run.engine, fit_state.cursor
    state, status = run.placement.to_host(engine.state()), engine.status()
    if status.halted:
        warn(f"step {status.steps + 1} failed, so this saves the run before it; sync() says why")
    # In a signal handler, steps may be under way that the cursor does not know of yet.
    tally = engine.settled(cursor.tally)
    position = (
        cursor.position if fit_state.epoch_start is None else status.steps - fit_state.epoch_start
    )
    rows = {
        name: [[np.concatenate(column) for column in zip(*parts, strict=True)]] if parts else []
        for name, parts in tally.rows.items()
    }
    content = {
        "model": run.form.build(state.arrays),
        "optimizer": optimiser_state.leaves_by_path(state.optimizer),
        "status": status._replace(halted=0)._asdict(),
        "cursor": vars(cursor) | {"position": position, "tally": tally.sums},
        "history": dict(fit_state.history),
        "version": VERSION,
        "rules": optimiser_state.rules(run.settings.optimizer),
        "cohorts": [tuple(cohort) for cohort in engine.step.cohorts],
        "average": run.placement.to_host(run.idle_averages)
        | dict(zip(engine.step.paths, state.average, strict=False)),
        "carry": optimiser_state.leaves_by_path(state.carry),
        "rows": rows,
        "notes": fit_state.notes,
    }
    run.placement.lead(lambda: checkpoint.write(path, content, "trainer"))


def _from_version_1(entries: dict[str, Any]) -> dict[str, Any]:
    cursor, history = dict(entries["cursor"]), entries["history"]
    recent = cursor["epoch"] - cursor.pop("since")  # the epochs since the data last changed
    cursor["since_data"] = {name: max(len(x) - recent, 0) for name, x in history.items()}
    cursor["steps"] = [entries["status"]["steps"]] * len(history.get("loss", ()))
    if len(cursor["signature"]) > 1:  # a DataLoader's, which has the number of items
        cursor["items"] = {"training": cursor["signature"][1]}
    new: dict = {"rules": None, "cohorts": [], "average": {}, "carry": {}, "rows": {}, "notes": {}}
    return entries | new | {"cursor": cursor}


def _from_version_2(entries: dict[str, Any]) -> dict[str, Any]:
    """A tally had one total and one count for each name."""
    sums = {name: [[c, 0.0, t, c]] for name, (t, c) in entries["cursor"]["tally"].items()}
    return entries | {"cursor": entries["cursor"] | {"tally": sums}}


def _outline(run: Run, saved: checkpoint.VerifiedFile) -> Any:
    """The model to load into. Under `compute_dtype`, a half array may have been widened."""
    arrays, form = flatten(run.engine.outline(), tie=False)
    types = saved.types()
    for index, (x, path) in enumerate(zip(arrays, form.paths, strict=True)):
        if (
            run.settings.compute_dtype
            and is_half(x)
            and types.get(join("model", path)) == "float32"
        ):
            arrays[index] = np.broadcast_to(np.float32(0), x.shape)
    return form.build(arrays)


def restore(path: checkpoint.Path, run: Run, fit_state: FitState) -> None:
    """Go on from a file. A bad one changes nothing. Arrays go from the host to their layout."""
    saved = checkpoint.VerifiedFile(path)
    with checkpoint.reading(path):
        if saved.kind != "trainer":
            raise CheckpointError(
                "Trainer.save did not write it. For a model, use trainer.model = load(path)"
            )
        names = [name for name in saved.entries() if name != "model"]
    entries = {name: saved.build(None, name, on_host=True) for name in names}
    with checkpoint.reading(path):
        if entries.get("version", 1) > VERSION:
            raise CheckpointError("a newer fluxlike's Trainer wrote it; upgrade fluxlike")
        entries = entries if "version" in entries else _from_version_1(entries)
        entries = entries if entries.get("version", 1) > 2 else _from_version_2(entries)
        status = Status(*Status(**entries["status"]).vector().tolist())
        tally = Tally(entries["cursor"]["tally"], entries["rows"])
        cursor = Cursor(**entries["cursor"] | {"tally": tally})
        history = History(entries["history"])
        cohorts = tuple(optimiser_state.Cohort(*cohort) for cohort in entries["cohorts"])
        notes, averages, carry = (dict(entries[name]) for name in ("notes", "average", "carry"))
    step, state, layout = run.prepare(saved.build(_outline(run, saved), "model"), status)
    optimizer = _filled(path, "optimizer", entries["optimizer"], state.optimizer)
    if carry and state.carry:
        own = optimiser_state.leaves_by_path(state.carry)
        like = optimiser_state.with_values(state.carry, [carry.get(k, x) for k, x in own.items()])
        state = state._replace(carry=_filled(path, "carry", carry, widened(state.carry, like)))
    with checkpoint.reading(path):
        average = kept_or_fresh(averages, step.paths, state.average)
        differences = _differences(entries, run, state)
    for difference in differences:
        warn(f"the run in {path} {difference}")
    with uninterrupted():
        state = state._replace(optimizer=optimizer, average=average)
        run.engine.load(dataclasses.replace(step, cohorts=cohorts), state, layout)
        run.settings = dataclasses.replace(
            run.settings, carry=widened(run.settings.carry, state.carry)
        )
        run.keep_idle_averages(averages)
        run.key = [status.key_high, status.key_low]
        new = FitState(cursor, history, notes, fitting=fit_state.fitting, restored=True)
        vars(fit_state).update(vars(new))


def _filled(path: checkpoint.Path, entry: str, saved: dict[str, Any], fresh: Any) -> Any:
    """A state with the file's arrays, which must be exactly those that it has."""
    wanted = optimiser_state.leaves_by_path(fresh)
    with checkpoint.reading(path):
        kinds = {
            n: (optimiser_state.type_name(saved.get(n)), optimiser_state.type_name(wanted.get(n)))
            for n in wanted | saved
        }
        if lines := [
            f"{entry}.{name}: the file has {found}, expected {expected}"
            for name, (found, expected) in kinds.items()
            if found != expected
        ]:
            raise checkpoint.mismatch(lines)
    return optimiser_state.with_values(fresh, [saved[name] for name in wanted])


def _differences(entries: dict[str, Any], run: Run, state: Any) -> list[str]:
    """The ways in which the saved run was set up otherwise than this one, though it fits."""
    found, fresh = [], optimiser_state.leaves_by_path(state.optimizer)
    rules = optimiser_state.rules(run.settings.optimizer)
    if entries["rules"] and rules and entries["rules"] != rules:
        found.append(
            f"used {entries['rules']}, and this optimiser {rules} takes its state as it is"
        )
    for name, value in fresh.items():
        scheduled = name.replace("hyperparams.", "hyperparams_states.") + ".count" in fresh
        if "hyperparams" in name.split(".") and not scheduled:
            ours, theirs = jax.device_get(value), entries["optimizer"][name]
            if not np.array_equal(ours, theirs):
                found.append(
                    f"has {name}={theirs}, which replaces {ours}. "
                    "To change it, assign trainer.optimizer"
                )
    for name, option in (("average", "ema="), ("carry", "carry=")):
        if entries[name] and not getattr(state, name):
            found.append(f"has a {name}, which is dropped, as this trainer has no {option}")
        elif jax.tree.leaves(getattr(state, name)) and not entries[name]:
            found.append(f"had no {option}, so that starts now")
    return found


def numbered(folder: checkpoint.Path) -> dict[int, Path]:
    """The files of a `Checkpoint` callback by their step, oldest first."""
    matches = [
        re.fullmatch(r"step-(\d+)\.safetensors", path.name) for path in Path(folder).glob("*")
    ]
    return dict(sorted((int(match[1]), Path(folder, match[0])) for match in matches if match))


def newest(folder: checkpoint.Path) -> Path:
    """The newest of those files that is whole."""
    problems = []
    for path in reversed(numbered(folder).values()):
        try:
            checkpoint.VerifiedFile(path)
        except CheckpointError as error:
            problems.append(str(error))
            continue
        if problems:
            warn(f"going on from {path}, since a newer file is damaged: {problems[0]}")
        return path
    raise CheckpointError(
        "\n  ".join([f"{folder} has no whole step-N.safetensors, as Checkpoint writes", *problems])
    )
