"""Watching steps in a row, for what a usual step leaves out: rollouts, validation, saving."""

import gc
import time
from collections import defaultdict
from contextlib import suppress

from gradclock import host
from gradclock.profiler import words
from gradclock.profiler.callees import Callees
from gradclock.profiler.evidence import Callee, Trace
from gradclock.profiler.following import Following
from gradclock.profiler.mean_step import MeanStep, Watched, mean_step
from gradclock.profiler.memory.watch import MemoryWatch
from gradclock.profiler.recording import Recording
from gradclock.profiler.stepper import ENOUGH_S, Stepper, collecting_by_hand
from gradclock.profiler.tracing_cost import Tallies, TracingCost
from gradclock.runner.loops.hurrying import hurried
from gradclock.runner.loops.steps import Ended
from gradclock.torch_ext.frames import Line

_LEAST_STEPS = 8
_ENOUGH_EPOCHS, _CUT_EPOCHS, _MOST_CUT_STEPS = 12, 6, 40
_WORTH_RECORDING = 0.05  # of the time
_MOST_RECORDINGS = 4
_CUTTING_S, _LATE_S = 6.0, 9.0  # after `ENOUGH_S`: for epochs' ends, and until a step is given up


class WholeLoop:
    """With `records`, steps that do something costly and rare have their operators recorded too."""

    def __init__(self, stepper: Stepper, memory: MemoryWatch, records: bool) -> None:
        self.stepper, self.steps, self.memory = stepper, stepper.steps, memory
        self.untracked: dict[Line, float] = {}  # occasions that may take memory, and their seconds
        self.tracked: set[Line] = set()
        self.watched: list[Watched] = []  # as yet without seconds
        self.tallies: dict[int, Tallies] = {}  # by a step's number
        self.in_the_row = 0  # of those. The later ones are of epochs that were cut short.
        self.rare: list[Trace] = []
        self.recordings_left = _MOST_RECORDINGS * records
        self.recorded: set[Line] = set()
        self.seen_in: dict[Line, list[int]] = defaultdict(list)
        self.due: tuple[int, Line, float] | None = None  # a step, its occasion, and its seconds
        self.callees: dict[Line, Callee] = {}
        self.lacks_callees: Line | None = None  # an occasion that was recorded
        self.crowding, self.is_unfinished = 1.0, False
        self.cut_cost = TracingCost(0, 0)

    @property
    def starts(self) -> set[int]:
        return {each.first for each in self.steps.iterations.main_epochs()}

    def _note(self, number: int, occasions: set[Line]) -> None:
        self.watched.append(Watched(number, occasions, None))
        for occasion in occasions:
            self.seen_in[occasion].append(number)

    def _expect(self, number: int, lasted_s: float) -> None:
        """After a timed step: if it did something worth recording, when that will come again."""
        spent = defaultdict[Line | None, float](float)
        for spot, tally in self.tallies[number].items():
            spent[None if spot.site.occasion in self.recorded else spot.site.occasion] += (
                tally.seconds
            )
        usual_s, seconds = spent.pop(None, 0), sum(spent.values())
        for line in filter(None, spent.keys() - self.tracked):
            if line in self.stepper.with_models or spent[line] > usual_s:
                self.untracked[line] = lasted_s
        if occasion := max(spent, key=spent.__getitem__, default=None):
            gap = self._next_step_of(occasion) - number
            steps_apart = max(
                gap, self.steps.iterations.steps_in_an_epoch() * bool(self.in_the_row)
            )
            step, awaited, awaited_s = self.due or (0, occasion, 0)
            takes_its_place = step <= number or awaited == occasion or lasted_s > awaited_s
            if takes_its_place and seconds > _WORTH_RECORDING * steps_apart * usual_s:
                self.due = number + gap, occasion, lasted_s

    def _record(self, occasion: Line) -> None:
        recording, first = Recording(self.stepper), len(self.steps.history)
        self.recordings_left -= 1
        chosen = recording.until(lambda each: occasion in each.recorder.timeline.occasions, most=2)
        for number, each in enumerate(recording.taken, first):
            self._note(number, each.recorder.timeline.occasions)
        if occasion in (occasions := chosen.recorder.timeline.occasions):
            self.rare.append(recording.trace(chosen))
            self.recorded |= occasions
            self.lacks_callees = occasion

    def _next_step_of(self, occasion: Line) -> int:
        """If it comes again after as many steps as before."""
        before, latest = [0, 0, *self.seen_in[occasion]][-2:]
        return 2 * latest - before

    def _find_callees(self) -> None:
        stepper, number = self.stepper, len(self.steps.history)
        stepper.follow(timeline := Callees(stepper.modules, stepper.default, stepper.usual_lines))
        self._note(number, timeline.occasions)
        self.callees |= timeline.found()
        if self.lacks_callees in timeline.occasions:
            self.lacks_callees = None

    def _is_due_for_tracking(self) -> bool:
        number, memory = len(self.steps.history), self.memory
        due = [s for line, s in self.untracked.items() if self._next_step_of(line) == number]
        has_time = bool(due) and self.stepper.may_spend(3 * max(due) - _CUTTING_S)
        return has_time and 0 < len(memory.windows) <= _MOST_RECORDINGS

    def _track_memory(self) -> None:
        number, [timeline] = len(self.steps.history), self.memory.track(lead_in=False)
        self._note(number, timeline.occasions)
        self.tracked |= timeline.occasions
        self.untracked = {line: s for line, s in self.untracked.items() if line not in self.tracked}

    def _time(self) -> None:
        stepper, number = self.stepper, len(self.steps.history)
        began = time.monotonic()
        following = Following(stepper.timeline(waits=True), stepper.makers, self.steps)
        if stepper.is_disposable:
            quickest = min(step.seconds for step in self.steps.history)
            following.deadline = stepper.began + max(ENOUGH_S + _LATE_S, 20 * quickest)
        try:
            stepper.advance(following)
        finally:
            if following.late_at:
                self._give_up(following)
            if len(self.steps.history) > number or (following.late_at and not self.in_the_row):
                self._note(number, following.timeline.occasions)
                self.tallies[number] = following.timeline.tallies()
        self._expect(number, time.monotonic() - began)

    def _give_up(self, following: Following) -> None:
        seconds = sum(following.timeline.seconds().values())
        if following.late_at and seconds > 2 * min(step.seconds for step in self.steps.history):
            self.is_unfinished = True
            self.stepper.warnings.append(
                f"{words.place(following.late_at)} was still running after "
                f"{words.duration(seconds)}, when our time was up. Its share is larger than shown."
            )

    def _step(self) -> None:
        number, occasion, seconds = self.due or (-1, ("", 0), 0)
        is_due = number == len(self.steps.history) and occasion not in self.recorded
        if is_due and self.recordings_left and self.stepper.may_spend(3 * seconds - _CUTTING_S):
            self._record(occasion)
        elif self._is_due_for_tracking():
            self._track_memory()
        elif self.lacks_callees and self._next_step_of(self.lacks_callees) == len(
            self.steps.history
        ):
            self._find_callees()
        else:
            self._time()
        gc.collect(1)
        self.memory.look(
            now=self.steps.iterations.was_cut and len(self.steps.history) - 1 in self.starts
        )

    def in_a_row(self, seconds: float, most: int) -> None:
        """Steps as they come, for about so long."""
        began, queued_s = time.monotonic(), host.queued_seconds()
        try:
            with collecting_by_hand():
                while len(self.watched) < most and self.stepper.has_time():
                    spent = time.monotonic() - began
                    has_epochs = spent > seconds / 4 and len(self.starts) > _ENOUGH_EPOCHS
                    if len(self.watched) >= _LEAST_STEPS and (spent > seconds or has_epochs):
                        break
                    self._step()
        finally:
            spent, self.in_the_row = time.monotonic() - began, len(self.watched)
            self.crowding = spent / max(spent / 8, spent - host.queued_seconds() + queued_s)

    def _epochs_watched(self) -> int:
        return len(self.starts & {step.number for step in self.watched})

    def reach_epochs(self, unless: int) -> None:
        """Cut epochs short to see their ends, `unless` so many were seen. That spoils the loop."""
        iterations = self.steps.iterations
        world = self.steps.world
        if world.on_any(not iterations.can_be_cut or self._epochs_watched() >= unless):
            return
        self.steps.guard_the_network()
        self.cut_cost = TracingCost.measured()  # that guard makes each look at a frame slower
        self.due, self.seen_in, lasted = None, defaultdict(list), [0.0]
        with collecting_by_hand(), suppress(Ended):
            for _ in hurried(self.steps, _MOST_CUT_STEPS):
                has_time = self.stepper.may_spend(max(lasted[-3:]) - _CUTTING_S)
                is_in_an_epoch = iterations.all[-1].first < len(self.steps.history) - 1
                has_enough = self._epochs_watched() >= _CUT_EPOCHS or not has_time
                if world.on_any(is_in_an_epoch and has_enough):
                    break
                began = time.monotonic()
                with self.steps.apart():
                    self._step()
                lasted.append(time.monotonic() - began)

    def _usual(self, steps: list[Watched]) -> list[Tallies]:
        numbers = {step.number for step in steps if not step.occasions} - self.starts
        return [self._as_plain(self.tallies[number]) for number in numbers & self.tallies.keys()]

    def _as_plain(self, tallies: Tallies) -> Tallies:
        """The part that a plain step's time holds too."""
        waits = self.stepper.waits_for_workers
        return {
            spot: each for spot, each in tallies.items() if not (waits and spot.phase == "data")
        }

    def _timed(self, steps: list[Watched], cost: TracingCost) -> list[Watched]:
        return [s._replace(seconds=cost.taken_off(self.tallies.get(s.number, {}))) for s in steps]

    def mean_step(self, cost: TracingCost, passes: list[Tallies], plain_s: list[float]) -> MeanStep:
        """Where the row is very short, the usual steps that were timed before it count too.

        The cost is fitted to the steps from which it is taken off, as a machine's pace changes.
        """
        row, cut = self.watched[: self.in_the_row], self.watched[self.in_the_row :]
        usual = self._usual(row)
        usual += map(self._as_plain, passes if len(usual) < _LEAST_STEPS else ())
        cost = cost.fitted(usual, plain_s)
        usual = self._usual(cut)
        row = self._timed(row, cost)
        cut = self._timed(cut, self.cut_cost.fitted(usual, plain_s) if usual else cost)
        if len(row) < _LEAST_STEPS:
            first = row[0].number if row else len(self.steps.history)
            for number, each in enumerate(reversed(passes), 1):
                occasions = {spot.site.occasion for spot in each if spot.site.occasion}
                row.insert(0, Watched(first - number, occasions, cost.taken_off(each)))
        starts = self.starts & {step.number for step in self.watched}
        return mean_step(row, cut, starts, self.steps.iterations.steps_in_an_epoch())
