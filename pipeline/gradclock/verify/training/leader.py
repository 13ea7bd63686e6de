"""The original's side of the check: it records its updates, and decides where all skip ahead."""

import pickle
import time
from pathlib import Path

from gradclock.core.training import Led, Pace, Strictness
from gradclock.verify.training.loops import Skip
from gradclock.verify.training.recording import Recorder, Update, Use, Weight, filled
from gradclock.verify.training.state import SAMPLED, shaped_like, values_of
from gradclock.workloads.frames import Line
from gradclock.workloads.steps import Ended, Steps

_MOST_BYTES = 128 << 20  # of one stretch of updates, unless a single one is larger
_BETWEEN_SKIPS = 3  # updates
_STOPS = 100, 500, 1000, 1024, 10_000  # where scripts tend to do what they do only now and then


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


class Leader(Recorder):
    def __init__(self, steps: Steps, strictness: Strictness) -> None:
        super().__init__(steps, strictness)
        self.updates: list[Update] = []
        self.trained: set[str] = set()
        self.pace, self.end, self.most, self.nbytes = Pace.EVERY_STEP, 0.0, 0, 0
        self.least = 0  # the count of updates before which a stretch is not late
        self.loops_finished = 0
        self.stopped_in: dict[Line | None, object] = {}  # the one run of each loop that has stops

    def _is_full(self) -> bool:
        is_late = time.monotonic() > self.end and self.count >= self.least
        return is_late or len(self.updates) >= self.most or self.nbytes > _MOST_BYTES

    def _skip(self) -> Skip | None:
        """Go to a loop's next stop or to its last update. To finish, go to the last epoch too."""
        loop = self.loops.to_skip(is_outer=False)
        outer = self.loops.to_skip(is_outer=True)
        if self.pace == Pace.FINISHING and outer and not outer.skip:
            outer.skip = Skip(True, self.loops.depth)
            return outer.skip
        if self.pace == Pace.EVERY_STEP or not loop or loop.in_a_row < _BETWEEN_SKIPS:
            return None
        loop.skip = Skip(False, self.loops.depth)
        if self.pace == Pace.SKIPPING and self.stopped_in.setdefault(loop.line, loop) is loop:
            ahead = [stop - 1 - loop.updates for stop in _STOPS if stop > loop.updates]
            loop.skip.count = min(ahead, default=loop.skip.count)
        return loop.skip

    def begin_update(self, update: Update, uses: list[Use]) -> None:
        if self._is_full():
            self.wait()
        finished = len(self.loops.finished)
        is_new_epoch = finished > self.loops_finished and _is_power_of_two(self.loops.epochs)
        update.has_searched = _is_power_of_two(self.count) or is_new_epoch
        if self.loops.epochs == 1 and is_new_epoch:  # its effects take some updates to show
            self.least = self.count + _BETWEEN_SKIPS
        self.loops_finished = finished
        self.look(update, uses, update.has_searched)
        left_out = {self.state.name_of(use.tensor) for use in uses}
        left_out.update(self.trained, self.state.unwatched)
        for name, tensor in self.state.tensors.items():
            if name not in left_out:
                update.watched[name] = values_of(tensor, SAMPLED)
        update.lone = frozenset(filter(self.state.is_lone, update.watched))
        update.skip = self._skip()
        self.updates.append(update)
        self.nbytes += sum(values.nbytes for values in update.watched.values())

    def use(self, uses: dict[str, Use]) -> None:
        for name, (tensor, gradient, scale, settings) in uses.items():
            values = values_of(tensor)
            is_zero = name not in self.trained and not values.any()
            self.trained.add(name)
            self.updates[-1].weights[name] = Weight(
                values, values_of(gradient) / scale, settings, is_zero
            )
            if is_zero:
                tensor.data.copy_(shaped_like(tensor, filled(len(values))))
            self.nbytes += 2 * values.nbytes

    def lead(self, file: Path, pace: Pace, seconds: float, most: int) -> Led:
        """Record at most `most` updates, for about `seconds`, and leave them in `file`."""
        self.pace, self.end, self.most = pace, time.monotonic() + seconds, most
        self.updates, self.nbytes, self.least = [], 0, self.count + 1
        has_ended = is_blind = False
        try:
            is_blind = not self.run()
        except Ended:
            has_ended = True
        with file.open("wb") as stream:
            pickle.dump((self.updates, has_ended), stream, pickle.HIGHEST_PROTOCOL)
        return Led(
            updates=self.count,
            steps=len(self.steps.history),
            epochs=self.loops.epochs,
            skipped=self.loops.skipped,
            periods=tuple(sorted(self.loops.periods)),
            has_ended=has_ended,
            is_blind=is_blind,
            rounding=self.precision.rounding,
            clipping=self.clipping,
        )
