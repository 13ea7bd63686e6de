"""The original's side of the check: it records its updates, and decides where all skip ahead."""

import pickle
import time
from collections.abc import Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch

from gradclock.runner.loops.steps import Ended, Steps, Stopped
from gradclock.runner.training import kept, skipping
from gradclock.runner.training.loops import BETWEEN_SKIPS, Skip
from gradclock.runner.training.messages import Led, Pace, Strictness
from gradclock.runner.training.recording import Ending, Recorder, Stretch, Update, Use, Weight
from gradclock.runner.training.saved.unread import summarize
from gradclock.runner.training.state import SAMPLED, Values, shaped_like, values_of

_MOST_BYTES = 128 << 20  # of one stretch of updates, unless a single one is larger
_TRIAL = 5  # rounds in the first skip
_SETTLED = 8  # updates, until which an optimizer's state may look like an average


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


def _filled(count: int) -> Values:
    """Small values for a weight that starts at zero, which would hide the layers before it."""
    generator = torch.Generator().manual_seed(count)
    return values_of(torch.empty(count, device="cpu").uniform_(-0.02, 0.02, generator=generator))


class Leader(Recorder):
    """After `setback_at` updates, if that is not 0, each starts again from the first weights."""

    def __init__(self, steps: Steps, strictness: Strictness, setback_at: int) -> None:
        super().__init__(steps, strictness)
        self.setback_at, self.first_values = setback_at, dict[str, Values]()
        self.updates: list[Update] = []
        self.trained: set[str] = set()
        self.pace, self.end, self.most, self.nbytes = Pace.EVERY_STEP, 0.0, 0, 0
        self.least = 0  # the count of updates before which a stretch is not late
        self.loops_finished = 0
        self.asked: Sequence[int] = ()  # the followers' stops
        self.has_tried = False  # the trial skip
        self.first_holders: dict[int, str] = {}  # of each tensor's values, by their hash

    def _is_full(self) -> bool:
        is_late = time.monotonic() > self.end and self.count >= self.least
        is_done = (is_late or len(self.updates) >= self.most) and not self.loops.is_about_to_skip
        return self.steps.world.on_any(is_done or self.nbytes > _MOST_BYTES)

    def _skip(self) -> Skip | None:
        """To finish, skip whole epochs too. The first long skip is shortened, as a trial."""
        if self.pace == Pace.EVERY_STEP:
            return None
        skip = skipping.order_next(self.loops, self.pace == Pace.FINISHING, self.asked)
        if skip and not (skip.is_outer or self.has_tried) and skip.count > _TRIAL + BETWEEN_SKIPS:
            skip.count, skip.is_trial, self.has_tried = _TRIAL, True, True
        return skip

    def _watched(self, left_out: set[str]) -> dict[str, Values]:
        left_out = left_out | self.state.unwatched
        tensors = self.state.tensors.items()
        return {name: values_of(t, SAMPLED) for name, t in tensors if name not in left_out}

    def _holder(self, name: str, values: Values) -> str:
        """The first tensor that was seen with the values that this one has."""
        return self.first_holders.setdefault(hash(values.tobytes()), name)

    def _note_weights(self, trained: set[str]) -> None:
        for name in trained & self.state.tensors.keys():
            self._holder(name, values_of(self.state.tensors[name], SAMPLED))

    def _copies(self, watched: dict[str, Values], trained: set[str]) -> dict[str, bool]:
        """A mere copy, as of the best weights so far, matters only by what is done with it."""
        self._note_weights(trained)
        copies = (name for name in watched if self._holder(name, watched[name]) != name)
        return {name: kept.is_put_aside(self.state.variables[name]) for name in copies}

    def _is_lasting(self, name: str) -> bool:
        is_known = self.count > _SETTLED or self.state.variables[name].is_registered
        return is_known and self.state.is_lasting(name)

    def leave(self, phase: str, result: Any) -> None:
        """No update meets a model's last weights if another model follows, as in k folds."""
        super().leave(phase, result)
        if phase == "optimizer":
            self._note_weights(self.trained)

    def _ending(self) -> Ending:
        self.state.refresh_at_the_end()
        tensors = self.state.tensors
        weights = {name: values_of(tensors[name]) for name in self.trained & tensors.keys()}
        place = self._place(is_end=True)
        held = self.restores.held(self.state, self.trained)
        unread = summarize(self.saves)
        outputs = held, self.readouts.by_code(), self.draws.counts.elements, unread
        return Ending(place, weights, self._watched(self.trained), self.loops.counts, *outputs)

    def begin_update(self, update: Update, uses: list[Use]) -> None:
        if self._is_full():
            self.wait()
        finished = len(self.loops.finished)
        is_new_epoch = finished > self.loops_finished and _is_power_of_two(self.loops.epochs)
        update.has_searched = _is_power_of_two(self.count) or is_new_epoch
        if self.loops.epochs == 1 and is_new_epoch:  # its effects take some updates to show
            self.least = self.count + BETWEEN_SKIPS
        self.loops_finished = finished
        self.look(update, uses, update.has_searched)
        trained = self.trained | {self.state.name_of(use.tensor) or "" for use in uses}
        update.watched = self._watched(trained)
        update.copies = self._copies(update.watched, trained)
        update.optional = frozenset(
            [*update.copies, *filterfalse(self._is_lasting, update.watched)]
        )
        update.skip = self._skip()
        self.updates.append(update)
        self.nbytes += sum(values.nbytes for values in update.watched.values())

    def _replacement(self, name: str, values: Values) -> Values | None:
        is_zero = name not in self.trained and not values.any()
        start = _filled(len(values)) if is_zero else values
        if self.setback_at:
            first = self.first_values.setdefault(name, start)
            if self.loops.updates > self.setback_at and len(first) == len(values):
                return first
        return start if is_zero else None

    def use(self, uses: dict[str, Use]) -> None:
        for name, (tensor, gradient, scale, settings) in uses.items():
            values = values_of(tensor)
            replacement = self._replacement(name, values)
            self.trained.add(name)
            self.updates[-1].weights[name] = Weight(
                values, values_of(gradient) / scale, settings, replacement
            )
            if replacement is not None:
                tensor.data.copy_(shaped_like(tensor, replacement))
            self.nbytes += 2 * values.nbytes

    def lead(self, file: Path, pace: Pace, seconds: float, most: int, stops: Sequence[int]) -> Led:
        """Record at most `most` updates, for about `seconds`, and leave them in `file`."""
        self.pace, self.end, self.most = pace, time.monotonic() + seconds, most
        self.updates, self.nbytes, self.least = [], 0, self.count + 1
        self.asked = stops
        has_ended = is_blind = False
        try:
            is_blind = not self.run()
        except Ended:
            has_ended = True
            self.saves.wait_for_writers()
        files, kept_weights = self.saves.changes(), kept.weights()
        stretch = Stretch(self.updates, self._ending() if has_ended else None, files, kept_weights)
        with self._own(file).open("wb") as stream:
            pickle.dump(stretch, stream, pickle.HIGHEST_PROTOCOL)
        return Led(
            updates=self.count,
            steps=len(self.steps.history),
            epochs=self.loops.epochs,
            skipped=self.loops.skipped,
            periods=tuple(sorted(self.loops.periods)),
            has_ended=has_ended,
            stopped_at=self.steps.ended.place if isinstance(self.steps.ended, Stopped) else "",
            is_blind=is_blind,
            rounding=self.precision.rounding,
            clipping=self.clips.seen,
            bounds=self.bounds,
            has_saved=self.saves.has_saved,
            kept_weights=kept_weights,
            dataset_draws=self.batch_seeder.notes.read(),
        )
