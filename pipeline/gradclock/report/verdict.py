"""The answer of `compare`."""

from gradclock.report import memory, units
from gradclock.report.view import Answer, View
from gradclock.results import likeness
from gradclock.results.outcomes import Status, Verdict
from gradclock.results.run_record import Span


def timed_steps(timed: Span) -> str:
    text = f"Each side was timed over the same {timed['steps']:,} steps"
    if timed["period"]:
        return f"{text}: whole epochs or rounds of {timed['period']:,}, with all that lies between."
    return f"{text}. What happens less often, as at the end of a long epoch, is not in that time."


def _evidence(view: View) -> tuple[str, list[str]]:
    """What the check showed, as a clause and as points."""
    error = view.rows[1].rel_error
    if not (like := view.meta.get("check")):
        caveats = view.meta.get("caveats", [])
        same = "the gradient is the same" + (" as far as it was compared" if caveats else "")
        span = [f"{r.workload}: {view.span(r)}" for r in view.rows if r.quantity == "step"]
        return same, [f"The two gradients {units.agreement(error)}.", *caveats, *span]
    if like["unchecked"]:
        advice = "Seed what it draws, and keep the order of its batches fixed."
        points = [
            likeness.outcome(like),
            advice if like["unchecked"].startswith("the original differs") else "",
        ]
        return "it could not be checked", [*points, timed_steps(view.meta["timed"])]
    on_files = likeness.on_files(like)
    aside = " (some saved files differ)" if on_files else ""
    return f"it trains alike as far as it was compared{aside}", [
        on_files,
        f"Weights, buffers, averages and settings were compared over {likeness.reach(like)}.",
        f"In each step the gradient is the same, with a typical error of {units.error(error)}.",
        timed_steps(view.meta["timed"]),
    ]


def _doubt_on_memory(view: View) -> str:
    """Empty if there is none."""
    if "not_weighed" in view.meta:
        return view.meta["not_weighed"]
    if not (steps := view.meta.get("outgrows_in")):
        return ""
    return (
        f"In {view.rows[1].workload}, {view.meta.get('outgrows_by') or 'memory'} may go on growing "
        f"for up to {steps:,} steps. If it has a bound, raise seconds= to see that."
    )


def _over_memory(view: View, most: str) -> str:
    before, after = (row.peak_bytes for row in view.rows)
    if steps := view.meta.get("outgrows_in"):
        keeper = view.meta.get("outgrows_by") or "its memory"
        higher = f"over {most} higher within {steps:,} steps"
        return f"{keeper} is still growing, and takes its peak {higher}"
    if side := view.meta.get("runs_out"):
        return f"{side} runs out of memory later in training"
    if before and after and after > (1 + view.meta["max_memory"]) * before:
        return f"its peak of memory grows by more than {most}"
    return "its peak of memory could not be measured"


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
    same, evidence = _evidence(view)
    unit = "step" if "check" in view.meta else "call"
    points = [
        f"{after.workload} is {view.versus(after, before, before.workload)}.",
        f"A {unit} takes {units.seconds(after.median_s)} against {units.seconds(before.median_s)}.",
        memory.compared(before, after, view.meta.get("skipped_steps")),
        *map(memory.still_growing, view.rows, view.meta.get("growth_bytes", ())),
        memory.followed(*view.meta["growth_steps"]) if "growth_steps" in view.meta else "",
        *evidence,
    ]
    most = f"{100 * view.meta.get('max_memory', 0):g}%"
    if view.meta.get("unchecked") and (doubt := _doubt_on_memory(view)):
        opening = f"Unchecked: {same}, but whether its memory stays within {most} is not known."
        points.insert(0, doubt)
    elif view.meta.get("unchecked"):
        opening = f"Unchecked: both were timed, but whether {after.workload} is right is not known."
    elif view.meta.get("over_memory"):
        opening = f"Failed: {same}, but {_over_memory(view, most)}."
    elif not view.meta.get("passed", True):
        opening = f"Failed: {same}, but it is surely slower by more than {100 * limit:g}%."
    elif ratio.verdict == Verdict.FASTER:
        opening = f"Passed: {same}, and it is {units.number(1 / ratio.value)}× faster."
    else:
        opening = f"Passed: {same}."
        if ratio.verdict == Verdict.SLOWER:
            points.insert(1, f"It fails only if surely slower by more than {100 * limit:g}%.")
        elif ratio.verdict != Verdict.SAME and ratio.high > 1.0005:
            points.insert(1, f"A slowdown of up to {ratio.high - 1:.1%} could not be ruled out.")
    metrics = {"ratio": ratio.value}
    if before.peak_bytes and after.peak_bytes:
        metrics["memory_ratio"] = after.peak_bytes / before.peak_bytes
    return Answer.of(opening, points + origins, metrics)
