"""`Trainer`: a model, a loss and an optimiser as one compiled program."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import jax
import optax

from fluxlike import checkpoint
from fluxlike.core.errors import InputError, InputTypeError, ShapeError, TrainingError, public
from fluxlike.core.layer import Layer
from fluxlike.core.names import code
from fluxlike.core.tree import split
from fluxlike.core.twins import warn_of_twins
from fluxlike.data.batches import Batch, arguments
from fluxlike.data.feed import Feed
from fluxlike.distributed.placement import Placement, without_mesh
from fluxlike.inference.evaluate import as_carry
from fluxlike.inputs import checks
from fluxlike.runtime.progress import Progress
from fluxlike.runtime.seeding import raw_key
from fluxlike.runtime.transfer import concrete
from fluxlike.training import resume
from fluxlike.training.carry import shapes_of
from fluxlike.training.cursor import FitState
from fluxlike.training.engine import Engine
from fluxlike.training.history import History
from fluxlike.training.loop import Fit, Length
from fluxlike.training.optimise import checked_optimizer
from fluxlike.training.run import Run, Settings
from fluxlike.training.setting_up import OptimiserState

T = TypeVar("T")
Callback = Callable[["Trainer", History], Any]


class Trainer:
    """Trains a copy of a model with compiled steps. The caller's model is never changed.

    Args:
        loss: `loss(model, *batch)` gives a number, or `(number, {name: metric})`. A metric is a
            number, `(total, count)` or a `Collect`.
        model: A layer, or any structure of layers and arrays.
        optimizer: Any optax optimiser, such as `optax.adam(1e-3)`. It gets the extras `value`,
            `grad` and `value_fn`. With what `setup` gives, the run starts from a copy of that
            state, and trains the part that it was set up for.
        key: A JAX random key for dropout and shuffles. None draws from the stream that `seed` sets.
        compute_dtype: The type to run the model in: `jnp.bfloat16`, or `jnp.float16` with loss
            scaling. The weights that are trained stay in float32. None uses the model's own types.
        accumulate: Splits each batch into this many parts, to save memory. Their gradients make one
            step together.
        on_nonfinite: A step whose loss or gradient is not finite changes nothing. With `"raise"` a
            later `step`, `sync` or `fit` raises a `TrainingError` that names the cause, and with
            `"skip"` it is counted in `skipped`.
        devices: The devices to split each batch over, such as `jax.devices()`. None trains where
            the model is.
        shard_params: Whether to split the parameters and the optimiser's state over `devices` as
            well. Otherwise each device holds all of them.
        ema: The decay `d` of `average = d * average + (1 - d) * weights`, taken after each good
            step. It starts from the first weights, which fade over about `5 / (1 - d)` steps, so a
            short run needs a smaller `d`. Validation and `SaveBest` use it; see `ema_model`. None
            keeps no average.
        carry: State that passes from batch to batch with no gradient, and starts from this at each
            epoch and each validation. With it, `loss(model, carry, *batch)` gives
            `(result, carry)`.
        grad_norm: Whether to add the metric `"grad_norm"`, the Euclidean norm of the whole gradient
            before the optimiser gets it.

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
        optimizer: optax.GradientTransformation | OptimiserState,
        *,
        key: jax.Array | None = None,
        compute_dtype: Any = None,
        accumulate: int = 1,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        devices: Sequence[jax.Device] | None = None,
        shard_params: bool = False,
        ema: float | None = None,
        carry: Any = None,
        grad_norm: bool = False,
    ) -> None:
        if isinstance(loss, Layer) and not isinstance(model, Layer | tuple | list | dict):
            raise InputTypeError("the loss comes first: Trainer(loss, model, optimizer)")
        if checks.flag("shard_params", shard_params) and devices is None:
            raise InputError("shard_params needs devices to split over: devices=jax.devices()")
        arrays, form = concrete(model, "train", error=InputTypeError, split=devices is None)
        warn_of_twins(split(model)[1])
        place = Placement.around(arrays) if devices is None else Placement.on(devices, shard_params)
        with without_mesh():
            settings = Settings.checked(
                loss,
                optimizer,
                compute_dtype=compute_dtype,
                accumulate=accumulate,
                on_nonfinite=on_nonfinite,
                ema=ema,
                carry=carry,
                grad_norm=grad_norm,
            )
            opt = optimizer if isinstance(optimizer, OptimiserState) else None
            arrays, key_data = place.agree((arrays, jax.device_get(raw_key(key))))
            self._run = Run(settings, place, key_data.tolist())
            self._run.start(form.build(arrays), opt)
        self._fit_state, self._optimizer = FitState(), opt._optimizer if opt else optimizer

    @without_mesh()
    def __repr__(self) -> str:
        if not hasattr(self, "_fit_state"):  # its constructor failed
            return object.__repr__(self)
        engine, history = self._engine, self.history
        sizes = [x.size for x in engine.step.objective.view.pick(engine.types.arrays)]
        last = {k: x[-1] for k, x in history.items() if x and isinstance(x[-1], float)}
        notes = [
            f"{sum(sizes):,} parameters on {engine.placement}",
            f"{self._fit_state.cursor.epoch:,} epochs, {engine.steps:,} steps",
            *(f"{name} {value:.4g}" for name, value in last.items()),
        ]
        return f"Trainer({code(self.loss)}: {'; '.join(notes)})"

    @property
    def _engine(self) -> Engine:
        return self._run.engine

    @property
    @without_mesh()
    def model(self) -> Any:
        """A snapshot of the model, which later steps leave alone.

        Assigning a model, a thawed one say, keeps the step count, and the optimiser's state for
        the paths that remain. Other arrays start as they would in a new run. So does the average of
        an array whose values have changed, unless a callback changed them.
        """
        return self._run.model()

    @model.setter
    @public
    @without_mesh()
    def model(self, model: Any) -> None:
        self.sync()
        warn_of_twins(split(model)[1])
        self._run.set_model(model, same_run=self._fit_state.fitting)
        if not self._fit_state.fitting:
            self._fit_state.cursor.since_model = {name: len(x) for name, x in self.history.items()}

    @property
    @without_mesh()
    def ema_model(self) -> Any:
        """A snapshot with the average of the trained arrays, and the live model's buffers."""
        if self._run.settings.ema is None:
            raise TrainingError("this trainer keeps no average; make it with Trainer(ema=0.999)")
        return self._run.model(averaged=True)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """Assigning one keeps the moments and counts, so a new schedule goes on at this step."""
        return self._optimizer

    @optimizer.setter
    @public
    @without_mesh()
    def optimizer(self, optimizer: optax.GradientTransformation) -> None:
        self.sync()
        self._run.change(optimizer=checked_optimizer(optimizer))
        self._optimizer = optimizer

    @property
    def loss(self) -> Callable[..., Any]:
        """Assigning one starts `EarlyStopping` and `SaveBest` afresh."""
        return self._run.settings.loss

    @loss.setter
    @public
    @without_mesh()
    def loss(self, loss: Callable[..., Any]) -> None:
        self.sync()
        self._run.change(loss=checks.function("the loss", loss))
        self._fit_state.cursor.since_data = {name: len(x) for name, x in self.history.items()}

    @property
    @without_mesh()
    def opt_state(self) -> Any:
        """A snapshot of optax's state."""
        return self._run.placement.outward(self._engine.copy("optimizer"))

    @property
    @without_mesh()
    def carry(self) -> Any:
        """The state that the next batch gets, unless an epoch starts. It can be assigned."""
        return next(iter(self._engine.copy("carry")), None)

    @carry.setter
    @public
    @without_mesh()
    def carry(self, state: Any) -> None:
        old, new = self._engine.types.carry, as_carry(state)
        if (wanted := shapes_of(old)) != (given := shapes_of(new)):
            raise ShapeError(f"expected a carry like Trainer(carry=)'s, {wanted}; got {given}")
        self.sync()
        self._run.widen_carry(new)
        types = self._engine.types.carry
        self._engine.set_carry(jax.tree.map(lambda a, b: b.astype(a.dtype), types, new))
        self._fit_state.carry_assigned = True

    @property
    @without_mesh()
    def metrics(self) -> dict[str, jax.Array]:
        """The last step's metrics, without waiting for the device. A `Collect` has none."""
        return self._engine.metrics()

    @property
    def history(self) -> History:
        """Every entry of this run, across calls of `fit` and restores."""
        return self._fit_state.history

    @property
    def history_steps(self) -> list[int]:
        """The number of steps at each entry of `history`."""
        return self._fit_state.cursor.steps

    @property
    def notes(self) -> dict[str, Any]:
        """A dict for callbacks' own numbers and strings, which is saved and restored."""
        return self._fit_state.notes

    @property
    @without_mesh()
    def steps(self) -> int:
        """The number of steps so far, skipped ones included. It waits for the device."""
        return self._engine.status().steps

    @property
    @without_mesh()
    def skipped(self) -> int:
        """The steps that `on_nonfinite="skip"` or loss scaling left out. It waits too."""
        return self._engine.status().skipped

    @property
    def stopped(self) -> bool:
        """Whether `stop` ended the last `fit`."""
        return self._fit_state.stopped

    def stop(self) -> None:
        """End the running `fit` after the current step. It is safe in a signal handler."""
        self._fit_state.stop_asked = True

    def since(self, name: str, *, this_model: bool = False) -> int:
        """Find where a metric's values become comparable with its newest one.

        Args:
            name: A name in `history`, such as `"val_loss"`.
            this_model: Whether to leave out, too, the values from before the last assignment to
                `model` outside a `fit`.

        Returns:
            The index of the first value in `history[name]` from the current loss and data.
        """
        cursor = self._fit_state.cursor
        start = cursor.since_data.get(name, 0)
        return max(start, cursor.since_model.get(name, 0)) if this_model else start

    def once(self, action: Callable[[], Any]) -> bool:
        """Run `action` in one process only, as a callback that writes a file must.

        In a job of several processes all must call this. The first runs it, and the others wait.

        Args:
            action: A function with no arguments.

        Returns:
            Whether its result was true, in every process.
        """
        return self._run.placement.lead(action)

    @public
    @without_mesh()
    def reset(self, *globs: str) -> None:
        """Give arrays the optimiser's moments and the average of a new run.

        Their values stay, and schedules go on.

        Args:
            *globs: Patterns for the arrays' paths, as in `freeze`. With none, all are reset.
        """
        self.sync()
        form = self._run.form
        paths = {form.paths[index] for index in form.covered(globs or ["**"])}
        self._run.set_model(form.build(self._run.snapshot()), paths)

    @public
    def step(self, *batch: Any) -> jax.Array:
        """Train on one batch, without waiting for the device.

        Args:
            *batch: The arguments of the loss after the model and any carry, as in `step(x, y)`.

        Returns:
            The loss before the update, as an array of shape `()`. It is NaN if the step fails.
                Reading it, as `float` does, waits for the step.
        """
        if not jax.sharding.get_abstract_mesh().empty:
            with without_mesh():
                return self._step(batch)
        return self._step(batch)

    def _step(self, batch: tuple) -> jax.Array:
        run, engine = self._run, self._run.engine
        engine.poll()
        engine.step_cache.before_step(engine.steps + 1)
        return run.with_widening_carry(engine.run, Batch(arguments(batch)))

    @public
    @without_mesh()
    def sync(self) -> None:
        """Wait for the steps so far, and raise if one failed, or ran on code that had changed."""
        try:
            # This traces while the device is still at work.
            self._engine.step_cache.check_current_if_affordable()
        finally:
            self._engine.sync()
        self._engine.steps = self.steps  # Ctrl-C in `step` can leave the host's count one behind

    @public
    @without_mesh()
    def fit(
        self,
        data: Iterable[Any],
        epochs: int | None = None,
        *,
        steps: int | None = None,
        validation: Iterable[Any] | None = None,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
        every: int | None = None,
    ) -> History:
        """Train for `epochs` more or for `steps`, whichever ends first; by default one epoch.

        It goes on from where the last `fit` stopped, also after `restore` or Ctrl-C.

        Args:
            data: A `DataLoader`, or any iterable of batches. A batch that is a tuple or list is
                several arguments of the loss.
            epochs: How many times to reach the end of the data. None is once, or with `steps` as
                often as those need.
            steps: The most batches to train on in this call. None sets no limit.
            validation: Batches, or a tuple of arrays, for the loss in test mode after each epoch.
                Its names in the history start with `val_`.
            callbacks: Each is called as `f(trainer, history)` after a finished epoch. One that
                returns True stops the training.
            progress: Whether to draw a bar in a terminal or a notebook.
            every: Validate, make an entry and call back each this many steps of the run, and at the
                end. None does so each epoch.

        Returns:
            This call's `History`. If `steps` ends inside an epoch, that part has an entry too.
        """
        length = Length.checked(epochs, steps, every)
        if callable(callbacks):
            raise InputTypeError("callbacks must be a list: callbacks=[f]")
        callbacks = [checks.function("a callback", callback) for callback in callbacks]
        place, held_out = self._run.placement, None
        feed = Feed(data, place, self._fit_state.reader)
        if validation is not None:
            held_out = Feed.for_evaluation(validation, place)
        self._engine.step_cache.check_current()
        self.sync()
        fit = Fit(self, self._run, self._fit_state, feed, held_out, callbacks, length)
        with contextlib.closing(Progress(progress and place.leads)) as bar:
            return fit(bar)

    @public
    @without_mesh()
    def save(self, path: str | os.PathLike[str], *, model_only: bool = False) -> None:
        """Write all that `restore` needs to one file. `fluxlike.load` gives the model in it.

        In a job of several processes all must call it, and the first one writes.

        Args:
            path: The file to write. If that fails, an earlier file there stays whole.
            model_only: Whether to write just the model that validation sees, as `fluxlike.save`
                would. `restore` cannot go on from such a file.
        """
        run = self._run
        if not model_only:
            resume.write(path, run, self._fit_state)
            return
        arrays = run.placement.to_host(run.snapshot(averaged=run.settings.ema is not None))
        self.once(lambda: checkpoint.save(path, run.form.build(arrays)))

    @public
    @without_mesh()
    def restore(self, path: str | os.PathLike[str]) -> "Trainer":
        """Go on from a saved run, on any devices.

        Make the trainer as before: the file has the run's state, but not its loss or optimiser.

        Args:
            path: A file that `save` wrote, or a `Checkpoint` callback's folder, from which the
                newest file that is whole is taken.

        Returns:
            This trainer, with the run's model, optimiser state, history and place in the data.

        Raises:
            CheckpointError: The file is damaged, or does not fit this trainer. Nothing has changed.
        """
        resume.restore(
            resume.newest(path) if os.path.isdir(path) else path, self._run, self._fit_state
        )
        return self


@public
def train(
    loss: Callable[..., Any],
    model: T,
    data: Iterable[Any],
    optimizer: optax.GradientTransformation | OptimiserState,
    epochs: int | None = None,
    *,
    steps: int | None = None,
    validation: Iterable[Any] | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
    every: int | None = None,
    **options: Any,
) -> T:
    """Make a `Trainer`, `fit` it, and give the trained model.

    Args:
        loss: `loss(model, *batch)` gives a number, or `(number, {name: metric})`.
        model: A layer, or any structure of layers and arrays. It is never changed.
        data: A `DataLoader`, or any iterable of batches. A batch that is a tuple or list is several
            arguments of the loss.
        optimizer: Any optax optimiser, such as `optax.adam(1e-3)`, or what `setup` gives. That is
            not changed, so each call starts from the same moments; a `Trainer` keeps its own.
        epochs: How many times to reach the end of the data. None is once, or with `steps` as often
            as those need.
        steps: The most batches to train on. None sets no limit.
        validation: Batches, or a tuple of arrays, for the loss in test mode after each epoch.
        callbacks: Each is called as `f(trainer, history)` after a finished epoch. One that returns
            True stops the training.
        progress: Whether to draw a bar in a terminal or a notebook.
        every: Validate and call back each this many steps, and at the end. None does so each epoch.
        **options: For `Trainer`, such as `key=` and `compute_dtype=`.

    Returns:
        The model after the last step. With `ema=`, that is still not the average.

    Examples:
        >>> x = np.linspace(-1, 1, 32)[:, None]
        >>> loss = lambda m, x, y: fl.mse(m(x), y)
        >>> model = fl.train(loss, fl.Dense(1, 1), [(x, x + 2)], optax.sgd(0.5), 40, progress=False)
        >>> round(float(model.bias[0]), 2)
        2.0
    """
    trainer = Trainer(loss, model, optimizer, **options)
    trainer.fit(
        data,
        epochs,
        steps=steps,
        validation=validation,
        callbacks=callbacks,
        progress=progress,
        every=every,
    )
    return trainer.model
