"""`max_memory=`: whether the second side's peak stays near the first's, now and later."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from gradclock.results.memory import Addition, Outlook
from gradclock.results.records import HORIZON, Row, Run
from gradclock.results.run_record import RunRecord

_ALIKE = 1.25  # two measures of one rate
_IN_DOUBT, _SURE = 0.1, 0.4  # beyond the limit, for the check's peaks, which are measured only once


def _in_doubt(old: Sequence[Addition], new: Sequence[Addition], steps: int) -> int:
    """What the new side may add beyond the old. What both have is taken to stop alike."""
    before, after = (
        {g.keeper: g.adds(steps) for g in side if not g.is_sure} for side in (old, new)
    )
    shared = {k for k in before.keys() & after if 1 / _ALIKE < after[k] / (before[k] or 1) < _ALIKE}
    return sum(after[k] for k in after.keys() - shared) - sum(
        before[k] for k in before.keys() - shared
    )


def _excess(
    peaks: Sequence[int], most: float, old: Outlook, new: Outlook, steps: int
) -> tuple[float, float]:
    """The least and the most by which the new side is over its limit after so many steps."""
    before, after = (
        peak + sum(each.adds(steps) for each in side.growing if each.is_sure)
        for peak, side in zip(peaks, (old, new), strict=True)
    )
    excess, doubt = after - (1 + most) * before, _in_doubt(old.growing, new.growing, steps)
    return excess + min(0, doubt), excess + max(0, doubt)


def _hold_growth(meta: RunRecord, peaks: Sequence[int], old: Outlook, new: Outlook) -> None:
    """A script that may stop early surely fails only by what it does within the horizon."""
    check, excess = meta.get("check"), partial(_excess, peaks, meta["max_memory"], old, new)
    steps = (check and check.get("all_steps")) or new.all_steps or HORIZON
    sure_steps = min(steps, HORIZON) if check and check.get("may_end_sooner") else steps
    if is_sure := excess(sure_steps)[0] > 0:
        steps = sure_steps
    if new.steps:
        meta["growth_steps"] = [new.steps, steps]
    if excess(steps)[1] > 0:
        own = Counter({g.keeper: g.adds(steps) for g in new.growing if g.is_sure or not is_sure})
        own.subtract({each.keeper: each.adds(steps) for each in old.growing})
        meta.update({"passed": False, "outgrows_in": steps})
        meta["outgrows_by"] = max(own, key=own.__getitem__, default="")
        meta.update({"over_memory": True} if is_sure else {"unchecked": True})


def _later(meta: RunRecord, peaks: Sequence[int]) -> list[int]:
    """What each side needed in the check beyond its timed peak, more than the other did.

    The check skips ahead to branches that the timed copies never come to.
    """
    check = meta.get("check")
    more = [a - b for a, b in zip((check and check.get("peaks")) or peaks, peaks, strict=True)]
    return [each - min(more) for each in more]


def _hold_what_comes_later(
    meta: RunRecord, peaks: Sequence[int], old: Outlook, new: Outlook
) -> None:
    check = meta.get("check")
    in_the_check = (check and check.get("peaks")) or [*peaks]
    excess = _later(meta, peaks)[1] / in_the_check[0] - meta["max_memory"]
    if excess > _IN_DOUBT:
        meta.update({"passed": False, "later_peaks": in_the_check})
        meta.update({"over_memory": True} if excess > _SURE else {"unchecked": True})
    elif name := min(new.dormant.keys() - old.dormant.keys(), default=""):
        meta.update({"passed": False, "unchecked": True})
        meta["dormant"] = f"{new.dormant[name]} adds to `{name}`"
    elif line := check and check.get("untaken"):
        meta.update({"passed": False, "unchecked": True, "dormant": f"{line} may need memory"})


def _add_rare_epochs(rows: Sequence[Row], old: Outlook, new: Outlook) -> None:
    """As far as both sides came. A small rise may be the allocator's slack."""
    rises = [*zip(old.rises, new.rises, strict=False)]
    if rises and max(rises[-1]) > _IN_DOUBT * (rows[0].peak_bytes or 0):
        for row, rise in zip(rows, rises[-1], strict=True):
            row.peak_bytes = row.peak_bytes and row.peak_bytes + rise


def hold(run: Run, outlooks: Mapping[int, Outlook], most: float) -> None:
    """A gate must not open because a peak could not be measured, or is yet to come."""
    meta, (old, new) = run.meta, (outlooks.get(row.case) for row in run.rows)
    meta["max_memory"] = most
    if old and new and new.steps:
        _add_rare_epochs(run.rows, old, new)
        sides = old.growing, new.growing
        meta["growth_bytes"] = [sum(g.rate for g in side if g.most is None) for side in sides]
    before, after = peaks = [row.peak_bytes or 0 for row in run.rows]
    if (later := _later(meta, peaks)[0]) > _SURE * before > 0:  # the original's peak comes late
        run.rows[0].peak_bytes = before = peaks[0] = before + later
    if before and after > (1 + most) * before:
        meta.update({"passed": False, "over_memory": True})
    elif not meta["passed"]:
        return
    elif not (before and after and old and new):
        meta.update({"passed": False, "over_memory": True})
    else:
        _hold_growth(meta, peaks, old, new)
        if meta["passed"]:
            _hold_what_comes_later(meta, peaks, old, new)
