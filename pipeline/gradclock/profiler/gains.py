"""What a trial showed of a change, and whether that earns it a place in the patch."""

import math
from collections import defaultdict
from statistics import fmean, stdev
from typing import NamedTuple

from gradclock.profiler import trials
from gradclock.profiler.requests import Proposal
from gradclock.results.findings import Change
from gradclock.results.journal import Measured
from gradclock.results.likeness import TrainingMatch
from gradclock.results.records import Row
from gradclock.results.stats import Estimate, Timings, mean_interval

SMALL_GAIN, _NO_LOSS = 0.98, 1.03  # ratios of times, for a change to join the others
_ERRORS = 1.2  # standard errors, by which an unsure gain must stand out


def if_unchecked(like: TrainingMatch) -> str:
    reason = like["unchecked"]
    return reason and f"it keeps the result, which could not be checked, as {reason}"


def _condition(fix: Proposal, change: Change, like: TrainingMatch) -> str:
    """What must hold for the change to be safe and to pay, where that could not be shown."""
    if like["unchecked"]:
        return if_unchecked(like)
    if 0 < (steps := like.get("all_steps", 0)) < change.get("pays_after", 0):
        return f"it trains for far longer than these {steps:,} steps"
    saw_everything = like["has_ended"] and not like["has_skipped"]
    return "" if saw_everything and not fix.compiles else fix.condition  # no check runs a copy


class Trial(NamedTuple):
    """The `row` has the fix, and `without` is the same but for that."""

    fix: Proposal
    row: Row
    without: Row
    tried: Measured

    def _by_phase(self) -> list[float]:
        """Its ratio in each repeat, going by the share of a step that its phase takes.

        Processes differ in speed by more than many a gain, and that leaves the shares alone.
        """
        rest = defaultdict[int, dict[int, float]](dict)  # by worker and case
        for (worker, case), phases in trials.phases(self.tried.samples).items():
            rest[worker][case] = 1 - phases.get(self.fix.phase, 0) / sum(phases.values())
        ours, theirs = self.row.case, self.without.case
        both = (each for each in rest.values() if each.get(ours) and each.get(theirs))
        return [each[theirs] / each[ours] for each in both]

    def _gain(self) -> Estimate | None:
        """Its time over the one `without`. The phases may narrow that, where nothing is queued."""
        if not (self.row.ok and self.without.ok and self.row.ratio):
            return None
        whole = Timings(self.tried.rows, self.tried.samples).ratio(self.row, self.without)
        if self.fix.phase and self.row.device == "cpu" and len(each := self._by_phase()) > 2:
            narrow = mean_interval([*map(math.log, each)]).apply(math.exp)
            if whole.low < narrow.low and narrow.high < whole.high:
                return narrow
        return whole

    def enter(self, change: Change) -> None:
        fix, like, gain = self.fix, self.tried.likeness.get(self.row.case), self._gain()
        difference, outcome = like["difference"] if like else "", self.row.reason
        keeps_result = fix.keeps_result and not difference
        change.update(outcome=outcome or self.without.reason, keeps_result=keeps_result)
        if not (gain and self.without.median_s):
            return
        change.update(speedup=1 / gain.value, interval=[1 / gain.high, 1 / gain.low])
        is_faster = gain.value < 1 / trials.LEAST_SPEEDUP and gain.high < 1
        change["outcome"] = "faster" if is_faster else "no clear gain"
        change.update(error=self.row.rel_error, difference=difference)
        if fix.compiles or fix.start_s:
            first_s = max(0, (self.row.first_call_s or 0) - (self.without.first_call_s or 0))
            change["cost_s"] = cost_s = first_s if fix.compiles else fix.start_s
            if gain.value < 1:
                change["pays_after"] = round(cost_s / (self.without.median_s * (1 - gain.value)))
        if like and (condition := _condition(fix, change, like)):
            change["condition"] = condition

    def joins(self, change: Change) -> bool:
        """A gain may be too small to be sure of alone. One for memory must only not be slower."""
        if not (change.speedup and change.keeps_result) or "condition" in change:
            return False
        ratio = 1 / change.speedup
        each = trials.ratios(self.tried.samples, self.row.case, self.without.case)
        stands_out = fmean(each) + _ERRORS * stdev(each) / math.sqrt(len(each)) < 1
        is_steady = ratio < SMALL_GAIN and (stands_out or min(change.interval or [0]) > 1)
        return change.outcome == "faster" or is_steady or bool(self.fix.frees and ratio < _NO_LOSS)
