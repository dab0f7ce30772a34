"""What a run needs in order to go on: in a file, or with a changed model."""

from typing import Any, NamedTuple

import jax

from fluxlike import checkpoint
from fluxlike.core.errors import CheckpointError, warn
from fluxlike.training.engine import Engine
from fluxlike.training.history import History, Tally
from fluxlike.training.loop import Cursor
from fluxlike.training.step import State, Status


class Run(NamedTuple):
    """The entries of a trainer's file."""

    model: Any
    optimizer: dict[str, Any]
    status: Status
    cursor: Cursor
    history: History


def by_path(optimizer_state: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(optimizer_state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in pairs}


def _kind(array: Any) -> str:
    return "nothing" if array is None else f"{array.dtype} {array.shape}"


def carry_over(kept: dict[str, Any], state: State) -> State:
    """A state with the optimiser's arrays taken from `kept`, wherever they fit."""
    fresh = by_path(state.optimizer)
    leaves = [kept[path] if _kind(kept.get(path)) == _kind(x) else x for path, x in fresh.items()]
    return state._replace(optimizer=jax.tree.unflatten(jax.tree.structure(state.optimizer), leaves))


def write(path: checkpoint.Path, engine: Engine, cursor: Cursor, history: History) -> None:
    state, status = engine.placement.to_host(engine.state()), engine.status()
    if status.halted:
        warn(f"step {status.steps + 1} failed, so this saves the run before it; sync() says why")
    content = {
        "model": engine.step.objective.form.build(state.arrays),
        "optimizer": by_path(state.optimizer),
        "status": status._replace(halted=0)._asdict(),
        "cursor": {**vars(cursor), "tally": cursor.tally.sums},
        "history": dict(history),
    }
    engine.placement.lead(lambda: checkpoint.write(path, content, "trainer"))


def read(path: checkpoint.Path, like: Any) -> Run:
    saved = checkpoint.Checkpoint(path)
    with checkpoint.reading(path):
        if saved.kind != "trainer":
            raise CheckpointError(
                "Trainer.save did not write it. For a model, use trainer.model = load(path)"
            )
    model = saved.build(like, "model")
    optimizer, counters, place, history = (saved.build(None, name) for name in Run._fields[1:])
    with checkpoint.reading(path):
        status = Status(*Status(**counters).vector().tolist())
        cursor = Cursor(**place | {"tally": Tally(place["tally"])})
        return Run(model, optimizer, status, cursor, History(history))


def check_optimizer(path: checkpoint.Path, saved: dict[str, Any], state: Any) -> None:
    """Refuse a file whose optimiser has other arrays than `state`."""
    wanted = by_path(state)
    with checkpoint.reading(path):
        kinds = {name: (_kind(saved.get(name)), _kind(wanted.get(name))) for name in wanted | saved}
        if lines := [
            f"optimizer.{name}: the file has {found}, expected {expected}"
            for name, (found, expected) in kinds.items()
            if found != expected
        ]:
            raise checkpoint.mismatch(lines)
