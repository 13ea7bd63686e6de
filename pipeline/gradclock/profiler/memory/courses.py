"""What each variable that grows will come to."""

import math

from gradclock.profiler.memory import growth, uses
from gradclock.profiler.memory.growth import WORKERS, Fate, Growth
from gradclock.profiler.memory.watch import MemoryWatch
from gradclock.results.records import HORIZON

_LEAST_IN_WORKERS = 100_000_000  # less may be their start


class Courses:
    """`epoch_steps` is 0 if it is not known, and `all_steps` infinite."""

    def __init__(self, watch: MemoryWatch, epoch_steps: float, all_steps: float = math.inf) -> None:
        self.watch, self.epoch_steps, self.all_steps = watch, epoch_steps, all_steps
        self.steps = watch.counts[watch.uncut - 1].step if watch.uncut else 0
        if all_steps < math.inf:
            self.steps = int(all_steps)
        found = [uses.as_the_code_has_it(each, watch.code) for each in self._growths()]
        self.growths = [
            g for g in found if g.has_more_items or g.fate == Fate.ENDLESS or g.path == WORKERS
        ]

    def _growths(self) -> list[Growth]:
        """What grows only at an epoch's end may show only once epochs are cut short."""
        counts, cut = self.watch.counts[: self.watch.uncut], self.watch.counts[self.watch.uncut :]
        found = growth.growths(counts, cut) if counts else []
        whole = round(self.epoch_steps)
        epochs = [count._replace(step=number * whole) for number, count in enumerate(cut)]
        known = {each.path[0] for each in found}
        found += [
            g for g in (growth.growths(epochs) if cut and whole else ()) if g.path[0] not in known
        ]
        return [g for g in found if g.path != WORKERS or self.grown(g) > _LEAST_IN_WORKERS]

    def held(self, each: Growth, step: int = 0) -> float:
        """At the last count up to that step, or else before it began to grow."""
        counts = [count for count in self.watch.counts if count.step <= step] or [each.first]
        return counts[-1].of(each.path).nbytes

    def grown(self, each: Growth, since: int = 0) -> float:
        """From that step to the most that it held in the steps that ran."""
        uncounted = max(0, self.steps - self.watch.counts[-1].step) * each.is_open
        held = max(self.held(each, since - back) for back in range(3))  # a step may have emptied it
        return max(0, each.most - held) + each.rate.nbytes * uncounted

    def in_the_peak(self, each: Growth) -> float:
        """The part of its growth that is on the loop's device."""
        if each.path == WORKERS:
            return 0
        return each.rate.on(self.watch.steps.device.kind) / (each.rate.nbytes or 1)

    def life(self, each: Growth) -> int:
        """The steps for which its variable lasts, or 0 if the code does not tell."""
        return self.watch.length.lives.get(each.path[0], self.watch.length.in_all)

    def horizon(self, each: Growth) -> int:
        """The steps over which it is weighed, or 0 if its own end is known."""
        is_open = each.is_open and self.all_steps == math.inf
        return self.life(each) or max(HORIZON, self.steps) if is_open else 0

    def reach(self, each: Growth) -> tuple[float, str]:
        """What it comes to, and by when."""
        if steps := self.horizon(each):
            return each.rate.nbytes * steps, f"in {'its ' * bool(self.life(each))}{steps:,} steps"
        if each.fate == Fate.BOUNDED:
            return each.bound, "once it is full"
        if each.fate != Fate.EMPTIED:
            return self.grown(each), "by the script's end"
        in_an_epoch = each.rate.nbytes * self.epoch_steps
        lasts_one = (
            each.ends_with_epochs or self.grown(each) > in_an_epoch / 2
        )  # counts miss its top
        return max(self.grown(each), in_an_epoch * lasts_one), "before it is emptied"
