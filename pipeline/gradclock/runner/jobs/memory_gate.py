"""`max_memory=`: whether the second side's peak stays near the first's, now and later."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from gradclock.results.memory import Addition, Outlook
from gradclock.results.records import HORIZON, Row, Run
from gradclock.results.run_record import RunRecord
from gradclock.runner.jobs.ends import OUT_OF_MEMORY
from gradclock.runner.training.messages import Rushed
from gradclock.runner.training.verdict import missed_branch

_ALIKE = 1.25  # two measures of one rate
_SEE_ALL = "With a larger budget=, or the script's own flags for a shorter run, no step is skipped."


def _surely_added(side: Outlook, steps: int) -> int:
    return sum(each.adds(steps) for each in side.growing if each.is_sure)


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
    before, after = peaks[0] + _surely_added(old, steps), peaks[1] + _surely_added(new, steps)
    excess, doubt = after - (1 + most) * before, _in_doubt(old.growing, new.growing, steps)
    return excess + min(0, doubt), excess + max(0, doubt)


def _hold_growth(
    meta: RunRecord, peaks: Sequence[int], old: Outlook, new: Outlook, end: Rushed | None
) -> None:
    """A script that may stop early surely fails only by what it does within the horizon."""
    excess = partial(_excess, peaks, meta["max_memory"], old, new)
    steps = (end and end.all_steps) or new.all_steps or HORIZON
    sure_steps = min(steps, HORIZON) if end and end.may_end_sooner else steps
    if peaks[1] > (1 + meta["max_memory"]) * (peaks[0] + _surely_added(old, sure_steps)):
        meta.update({"passed": False, "over_memory": True})
        return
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


def _unforeseen(old: Outlook, new: Outlook, before: Rushed, after: Rushed) -> int:
    """What the skipped steps may add to the new side, going by rises that no growth explains."""
    known = [sum(g.adds(after.steps) for g in side.growing) for side in (old, new)]
    more = after.kept.again - known[1] - _ALIKE * max(0, before.kept.again - known[0])
    return round(after.kept.in_skipped * more / after.kept.again) if more > 0 else 0


def _not_weighed(run: Run, old: Outlook, new: Outlook, ends: Sequence[Rushed]) -> str:
    """A sentence on code that did not run, and may need more. Or nothing."""
    for row, end in zip(run.rows, ends, strict=False):
        if end.shortfall:
            return (
                "A late validation or a last test may need the most, and the end of "
                f"{row.workload} was not reached: {end.shortfall.rstrip('.')}."
            )
    before, after = (row.peak_bytes or 0 for row in run.rows)
    more = _unforeseen(old, new, *ends) if ends else 0
    if more and after + more > (1 + run.meta["max_memory"]) * before:
        return (
            f"Some steps of {run.rows[1].workload} keep memory for good, and more such steps may "
            f"be among those that were skipped. {_SEE_ALL}"
        )
    if name := min(new.not_added_to.keys() - old.not_added_to.keys(), default=""):
        line = new.not_added_to[name]
        return f"{line} adds to `{name}`, but not in the steps that were followed. {_SEE_ALL}"
    if ends and (line := missed_branch(ends[0].branches, ends[1].branches)):
        return f"The branch at {line} never ran, and is new or uses what was changed. {_SEE_ALL}"
    return ""


def _before_growth(row: Row, outlook: Outlook, end: Rushed) -> int:
    """Its peak up to the script's end, less what has grown on the way, which is weighed apart."""
    least, most = (_surely_added(outlook, steps) for steps in (end.steps, end.all_steps))
    return max(row.peak_bytes or 0, end.nbytes - max(least, min(end.kept.in_all, most)))


def hold(
    run: Run, outlooks: Mapping[int, Outlook], most: float, ends: Sequence[Rushed] = ()
) -> None:
    """A gate must not open because a peak could not be measured, or is yet to come."""
    meta, rows, (old, new) = run.meta, run.rows, (outlooks.get(row.case) for row in run.rows)
    meta["max_memory"], peaks = most, [row.peak_bytes or 0 for row in rows]
    if old and new and new.steps:
        sides = old.growing, new.growing
        meta["growth_bytes"] = [sum(g.rate for g in side if g.most is None) for side in sides]
    have_ended = bool(ends) and not any(end.shortfall for end in ends)
    if old and new and have_ended:
        peaks = [_before_growth(*each) for each in zip(rows, (old, new), ends, strict=True)]
        meta["skipped_steps"] = max(end.skipped for end in ends)
        for row, end in zip(rows, ends, strict=True):
            row.peak_bytes = max(row.peak_bytes or 0, end.nbytes)
    before, after = (row.peak_bytes or 0 for row in rows)
    is_over = 0 < (1 + most) * before < after
    if ends and ends[1].shortfall == OUT_OF_MEMORY and not ends[0].shortfall:
        meta.update({"passed": False, "over_memory": True, "runs_out": rows[1].workload})
    elif not meta["passed"] or meta.get("skipped_steps") == 0:
        meta.update({"passed": False, "over_memory": True} if is_over else {})
    elif not (all(peaks) and old and new):
        meta.update({"passed": False, "over_memory": True})
    else:
        _hold_growth(meta, peaks, old, new, ends[1] if have_ended else None)
        if meta["passed"] and (doubt := _not_weighed(run, old, new, ends)):
            meta.update({"passed": False, "unchecked": True, "not_weighed": doubt})
