"""`Trainer`: a model, a loss and an optimiser as one compiled program."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fluxlike import checks
from fluxlike.core.arrays import is_inexact, narrow
from fluxlike.core.errors import TrainingError, public, warn
from fluxlike.core.layer import Layer
from fluxlike.data.feed import Batch, Feed, arguments, is_arrays
from fluxlike.data.placement import Placement
from fluxlike.seeding import raw_key
from fluxlike.training import resume
from fluxlike.training.engine import Engine
from fluxlike.training.history import History
from fluxlike.training.inference import Evaluator
from fluxlike.training.interrupt import uninterrupted
from fluxlike.training.loop import Cursor, run_epoch
from fluxlike.training.objective import Objective
from fluxlike.training.optimise import View, checked_optimizer
from fluxlike.training.progress import Progress
from fluxlike.training.step import State, Status, Step
from fluxlike.training.traced import TracedLoss
from fluxlike.transfer import concrete

T = TypeVar("T")
Callback = Callable[["Trainer", History], Any]


class Trainer:
    """Trains a copy of a model with compiled steps. The caller's model is never changed.

    Args:
        loss: `loss(model, *batch)` gives a number, or `(number, {name: metric})`. A metric is a
            number, or `(total, count)`.
        model: A layer, or any structure of layers and arrays.
        optimizer: Any optax optimiser. It gets the extras `value`, `grad` and `value_fn`.
        key: Decides dropout and shuffles. By default it comes from the stream of `seed`.
        compute_dtype: `jnp.bfloat16`, or `jnp.float16` with loss scaling, for the pass. The
            weights that are trained stay in float32.
        accumulate: Splits each batch into this many parts, to save memory.
        on_nonfinite: A step whose loss or gradient is not finite changes nothing. With `"raise"`
            a later `step`, `sync` or `fit` raises a `TrainingError` that names the cause, and
            with `"skip"` it is counted in `skipped`.
        devices: The `jax.Device`s to split each batch over. By default, the model's device.
        shard_params: Whether to split the parameters and the optimiser's state as well.

    Attributes:
        history: Every epoch that this run has finished, across calls of `fit` and restores.

    Examples:
        >>> x = np.linspace(-1, 1, 32)[:, None]
        >>> trainer = fl.Trainer(lambda m, x, y: fl.mse(m(x), y), fl.Dense(1, 1), optax.sgd(0.5))
        >>> history = trainer.fit(fl.DataLoader((x, 3 * x), 8, shuffle=True), 20, progress=False)
        >>> round(float(trainer.model.weight[0, 0]), 2)
        3.0
    """

    @public
    def __init__(
        self,
        loss: Callable[..., Any],
        model: Any,
        optimizer: optax.GradientTransformation,
        *,
        key: jax.Array | None = None,
        compute_dtype: Any = None,
        accumulate: int = 1,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        devices: Sequence[jax.Device] | None = None,
        shard_params: bool = False,
    ) -> None:
        if isinstance(loss, Layer) and not isinstance(model, Layer | tuple | list | dict):
            raise TypeError("the loss comes first: Trainer(loss, model, optimizer)")
        if on_nonfinite not in ("raise", "skip"):
            raise ValueError(f'on_nonfinite must be "raise" or "skip", got {on_nonfinite!r}')
        self._dtype = None if compute_dtype is None else jnp.dtype(compute_dtype)
        if self._dtype is not None and self._dtype.name not in ("bfloat16", "float16", "float32"):
            raise ValueError(
                f"compute_dtype must be bfloat16, float16 or float32, got {self._dtype}"
            )
        if checks.flag("shard_params", shard_params) and devices is None:
            raise ValueError("shard_params needs devices to split over: devices=jax.devices()")
        self._loss, self._optimizer = (
            TracedLoss(checks.function("the loss", loss)),
            checked_optimizer(optimizer),
        )
        self._accumulate, self._skip = (
            checks.integer("accumulate", accumulate),
            on_nonfinite == "skip",
        )
        arrays, form = concrete(model, "train", error=TypeError)
        self._placement = (
            Placement.around(arrays) if devices is None else Placement.on(devices, shard_params)
        )
        arrays, key_data = self._placement.agree((arrays, jax.device_get(raw_key(key))))
        self._key: list[int] = key_data.tolist()
        self._evaluator, self._cursor, self.history = Evaluator(self._loss), Cursor(), History()
        step, state = self._prepare(form.build(arrays), Status(*self._key))
        self._engine = Engine(step, state, self._placement)

    def _prepare(self, model: Any, status: Status) -> tuple[Step, State]:
        """The step for a model, and its state with a new optimiser state."""
        arrays, form = concrete(model, "train", error=TypeError)
        place = self._placement
        for index, array in enumerate(arrays):
            array = narrow(array, form.paths[index]) if isinstance(array, np.ndarray) else array
            if self._dtype is not None and is_inexact(array) and array.dtype.itemsize < 4:
                array = array.astype(jnp.float32)
            arrays[index] = place.put(array, place.for_state(array.shape))
        view = View.of(arrays, form)
        if any(array.dtype.itemsize < 4 for array in view.pick(arrays)):
            warn(
                "half-precision weights round small updates away. Pass compute_dtype=jnp.bfloat16, "
                "which computes in that type and keeps the weights in float32"
            )
        step = Step(
            Objective(self._loss, form, view, self._dtype, self._accumulate),
            self._optimizer,
            self._skip,
        )
        params = view.treedef.unflatten(view.pick(arrays))
        layout: Any = jax.tree.map(
            lambda x: place.for_state(x.shape), jax.eval_shape(self._optimizer.init, params)
        )
        return step, State(
            arrays, jax.jit(self._optimizer.init, out_shardings=layout)(params), status.vector()
        )

    def _adopt(self, step: Step, state: State) -> None:
        if not self._engine.reload(step, state):
            self._engine = Engine(step, state, self._placement)

    @property
    def model(self) -> Any:
        """A snapshot of the model, which later steps leave alone.

        Assigning a model, a thawed one say, keeps the step count and the optimiser's state for
        the paths that remain.
        """
        arrays, place = self._engine.copy("arrays"), self._placement
        split = place.shard_params and not place.spans_processes
        return self._engine.step.objective.form.build(arrays if split else place.gather(arrays))

    @model.setter
    @public
    def model(self, model: Any) -> None:
        self.sync()
        step, state = self._prepare(model, self._engine.status())
        kept = resume.by_path(self._engine.copy("optimizer"))
        self._adopt(step, resume.carry_over(kept, state))

    @property
    def steps(self) -> int:
        """The number of steps so far, skipped ones included. It waits for the device."""
        return self._engine.status().steps

    @property
    def skipped(self) -> int:
        """The steps that `on_nonfinite="skip"` or loss scaling left out. It waits too."""
        return self._engine.status().skipped

    @property
    def since(self) -> int:
        """The index in `history` of the first entry that the latest can be compared with."""
        return self._cursor.since

    def once(self, action: Callable[[], Any]) -> bool:
        """Run `action` in one process only, as a callback that writes a file must.

        Every process must call this. All wait, and learn whether the result was true.
        """
        return self._placement.lead(action)

    @public
    def step(self, *batch: Any) -> jax.Array:
        """Train on one batch, and give its loss without waiting: NaN if the step fails."""
        self._engine.poll()
        self._follow_outside_values()
        return self._engine.run(Batch(arguments(batch)))

    @public
    def sync(self) -> None:
        """Wait for the steps so far, and raise if one of them failed."""
        self._engine.sync()
        self._engine.steps = self.steps  # Ctrl-C in `step` can leave the host's count one behind

    @public
    def fit(
        self,
        data: Iterable[Any],
        epochs: int | None = None,
        *,
        steps: int | None = None,
        validation: Iterable[Any] | None = None,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
    ) -> History:
        """Train for `epochs` more or for `steps`, whichever ends first; by default one epoch.

        It goes on from where the last `fit` stopped, also after `restore` or Ctrl-C.

        Args:
            data: A `DataLoader`, or any iterable of batches. A tuple or list is several arguments.
            validation: Batches, or a tuple of arrays, for the loss in test mode after each epoch.
            callbacks: Each is called as `f(trainer, history)` after a finished epoch; True stops.
            progress: Whether to draw a bar in a terminal or a notebook.

        Returns:
            This call's `History`. If `steps` ends inside an epoch, that part has an entry too.
        """
        steps = None if steps is None else checks.integer("steps", steps, least=0)
        epochs = (
            (1 if steps is None else None)
            if epochs is None
            else checks.integer("epochs", epochs, least=0)
        )
        if callable(callbacks):
            raise TypeError("callbacks must be a list: callbacks=[f]")
        callbacks = [checks.function("a callback", callback) for callback in callbacks]
        feed = Feed(data, self._placement)
        held_out = (
            None
            if validation is None
            else Feed([validation] if is_arrays(validation) else validation, self._placement)
        )
        self.sync()
        self._cursor.attach(feed)
        ahead = epochs * feed.length - self._cursor.position if epochs and feed.length else None
        total = min((n for n in (steps, ahead) if n is not None), default=None)
        bar = Progress(progress and self._placement.leads, total, epochs, str(self._placement))
        history, done, finished = History(), 0, 0
        with contextlib.closing(bar):
            while finished != epochs and done != steps:
                finished += 1
                self._follow_outside_values()
                left = None if steps is None else steps - done
                count, ended = self._epoch(
                    feed, left, total or 0, functools.partial(bar.show, finished, done)
                )
                done += count
                if not count and feed.length is None:  # only now is the last epoch known to be over
                    finished -= 1
                    self._finish_epoch(
                        self._cursor.tally.means() | self._validate(held_out), history, ()
                    )
                    continue
                values = self._cursor.tally.means() | self._validate(held_out)
                history._record(values)
                bar.show(finished, done, 0, values)
                if ended and self._finish_epoch(values, history, callbacks):
                    break
                for source in filter(None, (feed, held_out)) if callbacks else ():
                    source.refresh()
        return history

    def _follow_outside_values(self) -> None:
        if name := self._loss.rebound():
            self._engine.forget_programs()
            self._evaluator.forget_programs()
            warn(
                f"the loss reads {name!r} from outside, and it has changed, so the step is "
                "compiled again. Pass it as a part of the batch instead, which a layer can be too"
            )

    def _epoch(
        self, feed: Feed, limit: int | None, planned: int, show: Callable[..., None]
    ) -> tuple[int, bool]:
        """The number of steps taken, and whether the epoch ended."""
        engine, cursor, before = self._engine, self._cursor, self._engine.steps
        ended = run_epoch(
            engine,
            feed,
            cursor,
            self._key,
            limit,
            planned,
            lambda: show(engine.steps - before, cursor.tally.means()),
        )
        if not cursor.position:
            raise TrainingError(
                "the data ran dry before the last epoch: an iterator or generator can be used only "
                "once. Pass a DataLoader or a list, or make it endless and pass steps="
                if feed.one_shot
                else "the data has no batches"
            )
        return engine.steps - before, ended

    def _validate(self, feed: Feed | None) -> dict[str, float]:
        if feed is None:
            return {}
        # One fixed key, apart from the steps' own, makes epochs comparable.
        key_data = ~np.array(self._key, np.uint32)
        loss, metrics = self._evaluator(
            self._engine.step.objective.form,
            self._engine.copy("arrays"),
            feed,
            self._placement,
            key_data,
        )
        return {f"val_{name}": value for name, value in (loss | metrics).items()}

    def _finish_epoch(
        self, values: dict[str, float], history: History, callbacks: Sequence[Callback]
    ) -> bool:
        with uninterrupted():
            self.history._record(values)
            self._cursor.epoch += 1
            self._cursor.restart()
        answers = [callback(self, history) for callback in callbacks]
        return any(
            x is True or (getattr(x, "dtype", None) == np.bool_ and jax.device_get(x))
            for x in answers
        )

    @public
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `restore` needs to one file. `fluxlike.load` gives the model in it.

        In a job of several processes all must call it, and the first one writes.
        """
        resume.write(path, self._engine, self._cursor, self.history)

    @public
    def restore(self, path: str | os.PathLike[str]) -> "Trainer":
        """Go on from a file that `save` wrote, on any devices. A bad file changes nothing."""
        run = resume.read(path, self._engine.outline())
        step, state = self._prepare(run.model, run.status)
        resume.check_optimizer(path, run.optimizer, state.optimizer)
        with uninterrupted():
            self._adopt(step, resume.carry_over(run.optimizer, state))
            self._key = [run.status.key_high, run.status.key_low]
            self._cursor, self.history = run.cursor, run.history
        return self


@public
def train(
    loss: Callable[..., Any],
    model: T,
    data: Iterable[Any],
    optimizer: optax.GradientTransformation,
    epochs: int | None = None,
    *,
    steps: int | None = None,
    validation: Iterable[Any] | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    **options: Any,
) -> T:
    """Make a `Trainer` with `options`, `fit` it, and give the trained model.

    Examples:
        >>> x = np.linspace(-1, 1, 32)[:, None]
        >>> loss = lambda m, x, y: fl.mse(m(x), y)
        >>> model = fl.train(loss, fl.Dense(1, 1), [(x, x + 2)], optax.sgd(0.5), 40, progress=False)
        >>> round(float(model.bias[0]), 2)
        2.0
    """
    trainer = Trainer(loss, model, optimizer, **options)
    trainer.fit(
        data, epochs, steps=steps, validation=validation, callbacks=callbacks, progress=progress
    )
    return trainer.model
