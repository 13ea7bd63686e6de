"""The answer of `compare`."""

from gradclock.core.outcomes import Status, Verdict
from gradclock.report import units
from gradclock.report.view import Answer, View

_ONCE = "They were compared once, by the batch's gradient, as built and without randomness."


def verdict(view: View) -> Answer:
    before, after = view.rows
    origins = [
        f"{side} ran {', '.join(files)}." for side, files in view.meta["imports"].items() if files
    ]
    not_ok = [row for row in view.rows if not row.ok]
    if failed := min(not_ok, key=lambda row: row.status == Status.SKIPPED, default=None):
        opening = f"Failed: {failed.workload} is {failed.status}."
        return Answer.of(opening, [failed.reason, *origins])
    ratio, limit = view.ratio(after, before), view.meta["max_slowdown"]
    caveats = view.meta.get("caveats", [_ONCE])  # the first release stored none
    same = f"the gradient is the same{' as far as it was compared' * bool(caveats)}"
    points = [
        f"{after.workload} is {view.versus(after, before, before.workload)}.",
        f"A call takes {units.seconds(after.median_s)} against {units.seconds(before.median_s)}.",
        f"The two gradients {units.agreement(after.rel_error)}.",
        *caveats,
    ]
    if not view.meta.get("passed", True):
        opening = f"Failed: {same}, but it is surely slower by more than {100 * limit:g}%."
    elif ratio.verdict == Verdict.FASTER:
        opening = f"Passed: {same}, and it is {units.number(1 / ratio.value)}× faster."
    else:
        opening = f"Passed: {same}."
        if ratio.verdict == Verdict.SLOWER:
            points.insert(1, f"It fails only if surely slower by more than {100 * limit:g}%.")
        elif ratio.verdict != Verdict.SAME and ratio.high > 1.0005:
            points.insert(1, f"A slowdown of up to {ratio.high - 1:.1%} could not be ruled out.")
    return Answer.of(opening, points + origins, {"ratio": ratio.value})
