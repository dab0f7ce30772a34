"""The loop of `fit`: stretches of steps, with validation and callbacks between them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fluxlike.core.errors import TooFewValues, TrainingError, warn
from fluxlike.data.batches import Batch, Span
from fluxlike.data.feed import Feed
from fluxlike.inputs import checks
from fluxlike.metrics.tally import Tally
from fluxlike.runtime.progress import Progress
from fluxlike.training.cursor import FitState
from fluxlike.training.history import STEP_METRIC, History
from fluxlike.training.interrupt import gate, uninterrupted
from fluxlike.training.run import Run

ALL_SKIPPED = (
    "were skipped, as their loss or gradient was not finite, so nothing was trained. float16 skips "
    "up to 15 while it finds its loss scale"
)
_AGREE_STEPS = 16  # how often several processes ask each other whether to stop


class Length(NamedTuple):
    """The length of a `fit`, and the steps between its entries in the history."""

    epochs: int | None
    steps: int | None
    every: int | None

    @classmethod
    def checked(cls, epochs: Any, steps: Any, every: Any) -> "Length":
        steps = None if steps is None else checks.integer("steps", steps, least=0)
        epochs = None if epochs is None else checks.integer("epochs", epochs, least=0)
        every = None if every is None else checks.integer("every", every)
        return cls(1 if epochs is None and steps is None else epochs, steps, every)


class Fit:
    """One call of `Trainer.fit`.

    It trains in *stretches*, each of which ends at the end of an epoch, at a multiple of `every`
    steps, or at the last step. After a stretch it may make an *entry*: it validates, adds the means
    to the history, and runs the callbacks.
    """

    def __init__(
        self,
        trainer: Any,
        run: Run,
        fit_state: FitState,
        feed: Feed,
        held_out: Feed | None,
        callbacks: Sequence[Callable[..., Any]],
        length: Length,
    ) -> None:
        self._trainer, self._run, self._fit_state = trainer, run, fit_state
        self._feed, self._held_out = feed, held_out
        self._callbacks, self._length, self._every = callbacks, length, length.every
        self._evaluator: tuple[tuple, Callable[..., tuple]] | None = None
        self._history, self._done, self._epochs = History(), 0, 0
        self._failed = self._is_prepared = False

    def _attach(self) -> None:
        """Go on at the cursor's place if this is the same data, and start an epoch otherwise."""
        fit_state, feed, cursor = self._fit_state, self._feed, self._fit_state.cursor
        cursor.take_back(fit_state.history)
        cursor.compare_anew(feed, fit_state.history, validation=False)
        if self._held_out is not None:
            cursor.compare_anew(self._held_out, fit_state.history, validation=True)
        same = feed.signature == cursor.signature
        if feed.one_shot:
            same &= feed.is_read_by(fit_state.reader)
        elif same and cursor.position and cursor.digest is not None:
            same = feed.digest() in (cursor.digest, None)
        elif same and cursor.position and {*map(id, fit_state.origins)} - {*map(id, feed.origins)}:
            warn(
                f"this goes on at batch {cursor.position + 1}, where the last fit stopped, but in "
                "another data set of that size. If it holds other data, finish the epoch first"
            )
        if not same:
            cursor.signature, cursor.position = feed.signature, 0
            cursor.tally = self._run.new_tally()

    def __call__(self, bar: Progress) -> History:
        fit_state, run, feed = self._fit_state, self._run, self._feed
        epochs, steps, _ = self._length
        self._attach()
        if self._had_stopped():
            return self._history
        run.engine.step_cache.invalidate()
        may_skip = run.settings.skip or run.engine.step.scales_loss
        skipped = run.engine.status().skipped if may_skip else None
        ahead = epochs * feed.length - fit_state.cursor.position if epochs and feed.length else None
        self._total = min((n for n in (steps, ahead) if n is not None), default=None)
        left = (feed.length or 0) - fit_state.cursor.position
        self._short = feed.short_batch if 1 < left <= (self._total or left) else None
        run.engine.plan(self._total or 0)
        self._bar = bar
        bar.start(self._total, epochs, str(run.placement))
        fit_state.fitting, fit_state.stop_asked, fit_state.stopped = True, False, False
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks:
                if hasattr(callback, "during"):
                    stack.enter_context(callback.during(self._trainer))
            stack.callback(self._detach)
            while self._epochs != epochs and self._done != steps and not self._must_stop():
                if self._stretch(epochs, steps):
                    break
        run.engine.step_cache.check_current()
        if skipped is not None and 0 < self._done == run.engine.status().skipped - skipped:
            warn(f"all {self._done} steps {ALL_SKIPPED}")
        return self._history

    def _had_stopped(self) -> bool:
        """Whether a restored run was saved at the very entry where `EarlyStopping` ended it."""
        fit_state = self._fit_state
        restored, fit_state.restored = fit_state.restored, False
        if not restored or fit_state.cursor.steps[-1:] != [self._run.engine.steps]:
            return False
        judges = (x for x in self._callbacks if hasattr(x, "_had_stopped"))
        return any(judge._had_stopped(self._trainer) for judge in judges)

    def _detach(self) -> None:
        """Note which data an unfinished epoch is of, so that the next `fit` can recognise it."""
        fit_state = self._fit_state
        # After a failure the user may mend the data, and it is the same epoch all the same.
        known = fit_state.cursor.position and not self._failed
        fit_state.fitting, fit_state.origins = False, self._feed.origins if known else []
        fit_state.cursor.digest = self._feed.digest() if known else None

    def _must_stop(self) -> bool:
        fit_state = self._fit_state
        fit_state.stopped = fit_state.stopped or self._run.placement.anyone(fit_state.stop_asked)
        return fit_state.stopped

    def _stretch(self, epochs: int | None, steps: int | None) -> bool:
        """Train up to the next entry or the end of the epoch, and say whether a callback stops."""
        fit_state, run, feed, every = self._fit_state, self._run, self._feed, self._every
        if self._callbacks and self._done:
            run.engine.step_cache.before_step(run.engine.steps + 1)
        before, cursor = run.engine.steps, fit_state.cursor
        limits = [steps and steps - self._done, every and every - before % every]
        limit = min(filter(None, limits), default=None)
        if run.settings.carry and not cursor.position and not fit_state.carry_assigned:
            run.engine.set_carry(run.settings.carry)
        fit_state.carry_assigned = False
        self._train(limit)
        count = run.engine.steps - before
        self._done += count
        if fit_state.stopped:
            return True
        if not cursor.position:
            raise TrainingError(
                "the data ran dry before the last epoch: an iterator or generator can be used only "
                "once. Pass a DataLoader or a list, or make it endless and pass steps="
                if feed.one_shot
                else "the data has no batches"
            )
        # The epoch is over if the data ran out. An endless iterator has one epoch for each fit.
        ended = count != limit or cursor.position == feed.length
        ended |= feed.one_shot and self._done == steps and not every
        # An earlier fit took all the steps of this epoch, but could not know that it was over.
        inherited = ended and not self._done and feed.length is None
        self._epochs += ended and not inherited
        is_last = self._epochs == epochs or self._done == steps
        due = count > 0 and run.engine.steps % every == 0 if every else ended
        if not (due or is_last) or (every and cursor.steps[-1:] == [run.engine.steps]):
            self._close(ended, None)
            return False
        values = cursor.tally.results() | self._validate()
        if every:
            values = {STEP_METRIC if name == "step" else name: x for name, x in values.items()}
            values["step"] = run.engine.steps
        if inherited:
            self._close(ended, values)
            return False
        fit_state.lengths, fit_state.counts_steps = self._history._lengths(), bool(every)
        self._history._record(values)
        self._bar.show(self._epochs + (not ended), self._done, 0, lambda: values)
        if not (due or every):  # the steps ran out inside an epoch
            for callback in self._callbacks:
                if hasattr(callback, "unfinished"):
                    callback.unfinished(self._trainer, self._history)
            return False
        self._close(ended, values, provisional=not due)
        return self._call_back(values, ended)

    def _close(self, ended: bool, values: dict | None, *, provisional: bool = False) -> None:
        """Enter the values in the run's history, and start the next epoch if this one ended."""
        cursor = self._fit_state.cursor
        with uninterrupted():
            if values is not None:
                self._fit_state.history._record(values)
                cursor.steps.append(self._run.engine.steps)
                cursor.provisional = list(values) if provisional else []
                cursor.tally = cursor.tally if provisional else self._run.new_tally()
            if ended:
                cursor.epoch, cursor.position = cursor.epoch + 1, 0

    def _call_back(self, values: dict, ended: bool) -> bool:
        fit_state, history, stops = self._fit_state, self._history, False
        for callback in self._callbacks:
            lengths = history._lengths()
            answer = callback(self._trainer, history)
            stops |= answer is True or (
                getattr(answer, "dtype", None) == np.bool_ and bool(jax.device_get(answer))
            )
            added = {name: x for name, x in history._added(lengths).items() if name not in values}
            fit_state.history._record(added)
            fit_state.cursor.provisional += added if fit_state.cursor.provisional else []
        for callback in self._callbacks:
            if hasattr(callback, "_amend"):  # a logger, which may have come before another's values
                callback._amend(self._trainer, history)
        if self._callbacks and ended:  # they may have changed the data
            for source in filter(None, (self._feed, self._held_out)):
                source.refresh()
        return stops

    def _validate(self) -> dict[str, float]:
        run = self._run
        if self._held_out is None:
            return {}
        now = run.engine.step_cache, run.engine.step_cache.generation
        if self._evaluator is None or self._evaluator[0] != now:
            self._evaluator = now, run.evaluator()
        # One fixed key, apart from the steps' own, makes entries comparable.
        key_data = ~np.array(run.key, np.uint32)
        arrays = run.snapshot(averaged=run.settings.ema is not None)
        loss, metrics = self._evaluator[1](arrays, self._held_out, run.placement, key_data)
        return {f"val_{name}": value for name, value in {"loss": loss, **metrics}.items()}

    def _train(self, limit: int | None) -> None:
        """Train on the rest of an epoch, or on `limit` batches of it.

        However this returns or raises, the cursor is left at the first batch not trained on.
        """
        fit_state, engine, cursor = self._fit_state, self._run.engine, self._fit_state.cursor
        before = engine.steps

        joining = None
        if first := self._feed.batch_on_device():
            joining = self._run.with_widening_carry(engine.joining, first, self._every)
        pieces = self._feed.epoch(cursor.epoch, self._run.key, cursor.position, limit, joining)
        fit_state.epoch_start = before - cursor.position
        try:
            try:
                with contextlib.closing(pieces), gate() as shut:
                    for piece in pieces:
                        self._prepare(piece)
                        with shut:
                            self._dispatch(piece, cursor.tally)
                        engine.poll(throttle=True)
                        fit_state.reader.confirm(engine.waiting)
                        taken = engine.steps - before
                        self._bar.show(self._epochs + 1, self._done, taken, cursor.tally.means)
                        if self._stops_after(taken, limit):
                            break
            finally:
                engine.sync()
        except Exception:
            self._failed = True
            raise
        finally:
            with uninterrupted():
                cursor.position, fit_state.epoch_start = engine.steps - fit_state.epoch_start, None
                if self._feed.uses_reader:
                    fit_state.reader.give_back(cursor.position, failed=self._failed)

    def _stops_after(self, taken: int, limit: int | None) -> bool:
        """Whether to obey `stop` now. If the stretch ends here anyway, its entry comes first."""
        steps, epoch_start = self._run.engine.steps, self._fit_state.epoch_start or 0
        if taken == limit or steps - epoch_start == self._feed.length:
            return False
        if self._run.placement.spans_processes:
            return steps % _AGREE_STEPS == 0 and self._must_stop()
        return self._fit_state.stop_asked and self._must_stop()

    def _prepare(self, piece: Batch | Span) -> None:
        run, feed = self._run, self._feed
        if feed.runs_code:
            run.engine.step_cache.before_step(run.engine.steps + 1)
        is_full = piece.rows is not None and len(piece.rows) >= feed.batchsize
        if is_full and not self._is_prepared:
            self._is_prepared = True
            run.with_widening_carry(run.engine.prepare, piece, self._short)

    def _dispatch(self, piece: Batch | Span, tally: Tally) -> None:
        try:
            self._run.with_widening_carry(self._run.engine.run, piece, tally)
        except TooFewValues as error:
            if piece.rows is not None and len(piece.rows) < self._feed.batchsize:
                error.args = (
                    f"{error}. This is the loader's short last batch: "
                    "pass partial=False to drop it",
                )
            raise
