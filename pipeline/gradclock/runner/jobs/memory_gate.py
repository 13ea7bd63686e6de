"""`max_memory=`: whether the second side's peak stays near the first's, now and later."""

from collections.abc import Mapping, Sequence

from gradclock.results.memory import Growing
from gradclock.results.records import HORIZON, Run

_ALIKE = 1.25  # two measures of one rate


def _in_doubt(old: Sequence[Growing], new: Sequence[Growing], steps: int) -> int:
    """What the new side may add beyond the old. What both have is taken to stop alike."""
    before, after = (
        {g.keeper: g.adds(steps) for g in side if not g.is_sure} for side in (old, new)
    )
    shared = {k for k in before.keys() & after if 1 / _ALIKE < after[k] / (before[k] or 1) < _ALIKE}
    return sum(after[k] for k in after.keys() - shared) - sum(
        before[k] for k in before.keys() - shared
    )


def hold(run: Run, growth: Mapping[int, Sequence[Growing]], most: float) -> None:
    """A gate must not open because a peak could not be measured, or is yet to come."""
    meta, (before, after) = run.meta, (row.peak_bytes for row in run.rows)
    old, new = (growth.get(row.case) for row in run.rows)
    meta["max_memory"] = most
    if old or new:
        sides = [[each for each in side or () if each.most is None] for side in (old, new)]
        meta["growth_bytes"] = [sum(each.rate for each in side) for side in sides]
    if not meta["passed"]:
        return
    if before is None or after is None or after > (1 + most) * before:
        meta.update({"passed": False, "over_memory": True})
        return
    steps = meta.get("check", {}).get("all_steps") or HORIZON
    if old is None or new is None:  # it failed while it was followed
        meta.update({"passed": False, "unchecked": True, "outgrows_in": steps})
        return
    limit = (1 + most) * (before + sum(each.adds(steps) for each in old if each.is_sure))
    peak = after + sum(each.adds(steps) for each in new if each.is_sure)
    doubt = _in_doubt(old, new, steps)
    if peak + max(0, doubt) > limit:
        is_sure = peak + min(0, doubt) > limit
        own = {each.keeper: each.adds(steps) for each in new if each.is_sure or not is_sure}
        for each in (each for each in old if each.keeper in own):
            own[each.keeper] -= each.adds(steps)
        meta.update({"passed": False, "outgrows_in": steps})
        meta["outgrows_by"] = max(own, key=own.__getitem__, default="")
        meta.update({"over_memory": True} if is_sure else {"unchecked": True})
