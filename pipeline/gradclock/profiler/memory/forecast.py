"""Following a timed loop further, to see what it will add to its peak of memory."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np

from gradclock.profiler import words
from gradclock.profiler.charges import Site
from gradclock.profiler.memory import unkept, untouched, uses
from gradclock.profiler.memory.census import ITEM, Path, name_of
from gradclock.profiler.memory.courses import Courses
from gradclock.profiler.memory.growth import Fate, Growth
from gradclock.profiler.memory.unkept import Level
from gradclock.profiler.memory.watch import SPACING, MemoryWatch
from gradclock.profiler.stepper import Stepper
from gradclock.results.memory import NO_VARIABLE, Addition, Outlook
from gradclock.runner.loops import limits, peaks
from gradclock.runner.loops.steps import Steps
from gradclock.torch_ext.frames import Line

_IN_WORKERS = "the memory of the loader's workers"
_LEAST_STEPS, _EPOCHS = 20, 5
_SHORTEST, _LONGEST = 2, 20  # times the setting `seconds`


class Forecast:
    """`named` gives what a factory holds. Following a loop spoils it."""

    def __init__(
        self, steps: Steps, named: Callable[[], Iterable[tuple[str, Any]]], seconds: float
    ) -> None:
        self.steps, self.device, self.seconds = steps, steps.device, seconds
        self.watch = MemoryWatch(Stepper(steps, Site("", 0, "")))
        self.watch.named = named
        self.levels, self.at_epochs = list[Level](), list[Level]()
        self.first_peak, self.rise = self.device.peak_bytes(), 0
        self.meter = unkept.Meter(steps)
        self.untouched: dict[int, Counter[str]] = {}  # by step
        self.in_branches: dict[str, Line] = {}  # the containers that only some steps add to
        self.kept_there = defaultdict[Path, set[float]](set)  # their sizes, in each count
        self.early = 0  # the counts before an epoch had ended. A timed peak is from after that.

    def _count(self, step: float, in_use: np.ndarray) -> Level:
        passes, kind, kept = self.steps.iterations, self.device.kind, 0.0
        if not self.watch.is_too_much:
            census = self.watch.census()
            kept = self.watch.counts[-1].total(kind) if census.is_whole else 0
            for path, size in census.sizes(0).items() if self.in_branches else ():
                if path[-1].removeprefix(".") in self.in_branches:
                    self.kept_there[path].add(size.nbytes)
            if kind == "cpu":
                self.untouched[self.watch.step] = untouched.by_keeper(census)
        self.early += passes.can_be_cut and len(passes.main_epochs()) < 2
        in_workers = limits.in_workers() if kind == "cpu" and passes.workers[0] else 0
        written = kept - self.untouched.get(self.watch.step, Counter()).total()
        return Level(step, in_use[0] - kept, in_use[1], in_use[2] - written, in_workers)

    def _is_enough(self, spent_s: float) -> bool:
        """It takes longer while a bound may yet show, unless the peak has doubled."""
        if self.watch.step < _LEAST_STEPS:
            return False
        may_stop = any(not each.is_sure for each in self.growing())
        is_late = spent_s > self.seconds * (_LONGEST if may_stop else _SHORTEST)
        return is_late or self.rise > self.first_peak

    def _follow_steps(self) -> None:
        self.watch.read_the_code()
        self.in_branches = uses.added_to_in_branches(self.watch.code)
        spent_s, is_enough = 0.0, False
        while not is_enough:
            while self.levels and self.watch.step <= SPACING * self.levels[-1].step:
                spent_s += self.steps.advance().seconds
            self.rise = self.device.peak_bytes() - self.first_peak
            with self.meter.our_work() as in_use:
                self.levels.append(self._count(self.watch.step, in_use))
                is_enough = self._is_enough(spent_s)

    def _follow_epochs(self) -> None:
        passes = self.steps.iterations
        passes.most_s, epoch_steps = _SHORTEST * self.seconds, passes.steps_in_an_epoch()
        for number in range(_EPOCHS * passes.can_be_cut):
            peaks.to_the_next_epoch(self.steps)
            with self.meter.our_work() as in_use:
                self.at_epochs.append(self._count(number * max(1, epoch_steps), in_use))

    def follow(self) -> Outlook:
        """A script that ends by itself has shown all that it adds."""
        with peaks.as_far_as_it_goes(self.steps):
            gc.collect()
            gc.freeze()  # which makes each later collection quick
            try:
                with self.steps.apart():
                    self._follow_steps()
            finally:
                gc.unfreeze()
            self._follow_epochs()
        if self.steps.ended and not self.steps.iterations.was_cut:
            rise = self.device.peak_bytes() - self.first_peak
            growing, idle = [Addition("its memory", rise, rise, True)], {}
        else:
            growing = sorted(self.growing(), key=lambda each: -each.rate)
            idle = self._not_added_to()
        return Outlook(growing, self.watch.step, self.watch.length.in_all, idle)

    def _not_added_to(self) -> dict[str, str]:
        changed = {path[-1].removeprefix(".") for path, x in self.kept_there.items() if len(x) > 1}
        return {k: words.place(line) for k, line in self.in_branches.items() if k not in changed}

    def _of_a_keeper(self, courses: Courses, each: Growth) -> Iterator[Addition]:
        keeper, part = f"`{name_of(each.path)}`", courses.in_the_peak(each)
        rate, most = round(part * each.rate.nbytes), None
        if not each.is_open:
            to_come = courses.reach(each)[0] - courses.held(each) * (each.fate == Fate.BOUNDED)
            was_all_seen = each.fate == Fate.EMPTIED and not each.ends_with_epochs
            most = round(min(part * to_come, self.rise) if was_all_seen else part * to_come)
        elif life := self.watch.length.lives.get(each.path[0]):
            most = max(0, round(rate * life - part * courses.held(each)))
        yield Addition(keeper, rate, most, each.fate != Fate.UNKNOWN)
        passes = self.steps.iterations.all
        cuts = [(p.length or 0) / p.batches for p in passes if p.is_cut and not p.is_epoch]
        if cuts and each.is_open and each.first not in self.watch.counts[: self.watch.uncut]:
            more = round(rate * (max(cuts) - 1))
            yield Addition(f"{keeper}, if a whole validation adds to it,", more, None, False)

    def _unseen(self, seen_rate: float) -> Iterator[Addition]:
        rate = max(unkept.rate_of(x, seen_rate, self.device) for x in (self.levels, self.at_epochs))
        yield Addition(NO_VARIABLE, round(rate), None, False)
        rate = unkept.steady_rate(
            [x.step for x in self.levels], [x.in_workers for x in self.levels]
        )
        passes = self.steps.iterations
        lasts = any(loader.persistent_workers for loader in passes.loaders)
        most = None if lasts else round(rate * passes.steps_in_an_epoch()) or None
        yield Addition(_IN_WORKERS, round(rate), most, False)

    def _with_few_rises(self, known: Container[str]) -> Iterator[Addition]:
        """Containers that are seldom added to, or soon full, as for the last two checkpoints."""
        counts, kind = self.watch.counts, self.device.kind
        for path, size in counts[-1].sizes.items() if counts else ():
            if path[0] in known or ITEM in path or size.items <= counts[0].of(path).items:
                continue
            if (*path, ITEM) in counts[-1].sizes and uses.is_only_added_to(path, self.watch.code):
                gain = size.on(kind) - counts[0].of(path).on(kind)
                if path not in counts[-1].bounds:
                    yield Addition(f"`{name_of(path)}`", round(gain / self.watch.step), None, False)
                    continue
            if len(path) == 1 and self.early < len(counts):
                gain = round(size.on(kind) - counts[self.early].of(path).on(kind))
                yield Addition(f"`{path[0]}`", gain, gain, True)

    def _unwritten(self) -> Iterator[Addition]:
        """Such as a replay buffer that was allocated whole."""
        if last := max(self.untouched, default=0):
            for keeper, nbytes in self.untouched[0].items():
                rate = (nbytes - self.untouched[last][keeper]) // last
                yield Addition(f"`{keeper}`", rate if rate > 0 else nbytes, nbytes, rate > 0)

    def growing(self) -> list[Addition]:
        """By the counts so far."""
        courses = Courses(self.watch, self.steps.iterations.steps_in_an_epoch())
        found: list[Addition] = []
        for each in courses.growths:
            found += self._of_a_keeper(courses, each)
        found += self._unseen(sum(each.rate for each in found))
        found += self._with_few_rises({each.path[0] for each in courses.growths})
        return [each for each in (*found, *self._unwritten()) if each.rate > 0]
