"""What a trial showed of a change, and whether that earns it a place in the patch."""

from dataclasses import replace
from statistics import fmean, stdev
from typing import NamedTuple

from gradclock.profiler import trials
from gradclock.profiler.requests import Proposal
from gradclock.results.findings import Change
from gradclock.results.journal import Measured
from gradclock.results.likeness import TrainingMatch
from gradclock.results.records import Row
from gradclock.results.stats import Timings

SMALL_GAIN, _NO_LOSS = 0.98, 1.03  # ratios of times, for a change to join the others
_ERRORS = 1.2  # standard errors, by which an unsure gain must stand out


def _condition(fix: Proposal, change: Change, like: TrainingMatch) -> str:
    """What must hold for the change to be safe and to pay, where that could not be shown."""
    if like["unchecked"]:
        return f"it keeps the result, which could not be checked, as {like['unchecked']}"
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

    def _gain(self) -> Row | None:
        """The row, with its ratio to the one `without`."""
        if not (self.row.ok and self.without.ok and self.row.ratio):
            return None
        ratio = Timings(self.tried.rows, self.tried.samples).ratio(self.row, self.without)
        return replace(self.row, ratio=ratio.value, ratio_low=ratio.low, ratio_high=ratio.high)

    def enter(self, change: Change) -> None:
        fix, like, row = self.fix, self.tried.likeness.get(self.row.case), self._gain()
        difference, outcome = like["difference"] if like else "", self.row.reason
        keeps_result = fix.keeps_result and not difference
        change.update(outcome=outcome or self.without.reason, keeps_result=keeps_result)
        if not (row and row.ratio and row.ratio_low and row.ratio_high and self.without.median_s):
            return
        change.update(speedup=1 / row.ratio, interval=[1 / row.ratio_high, 1 / row.ratio_low])
        change["outcome"] = "faster" if trials.may_gain(row) else "no clear gain"
        change.update(error=row.rel_error, difference=difference)
        if fix.compiles or fix.start_s:
            first_s = max(0, (row.first_call_s or 0) - (self.without.first_call_s or 0))
            change["cost_s"] = cost_s = first_s if fix.compiles else fix.start_s
            if row.ratio < 1:
                change["pays_after"] = round(cost_s / (self.without.median_s * (1 - row.ratio)))
        if like and (condition := _condition(fix, change, like)):
            change["condition"] = condition

    def joins(self, change: Change) -> bool:
        """A gain may be too small to be sure of alone. One for memory must only not be slower."""
        if not (change.speedup and change.keeps_result) or "condition" in change:
            return False
        ratio = 1 / change.speedup
        each = trials.ratios(self.tried.samples, self.row.case, self.without.case)
        is_steady = fmean(each) + _ERRORS * stdev(each) / len(each) ** 0.5 < 1
        is_steady &= fmean(each) < SMALL_GAIN
        return change.outcome == "faster" or is_steady or bool(self.fix.frees and ratio < _NO_LOSS)
