"""`tune`: try each change that needs no rewrite, then measure the winners together, afresh."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gradclock import host
from gradclock.core.cases import MethodSpec, PlannedCase
from gradclock.core.findings import Candidate, Change
from gradclock.core.outcomes import Verdict
from gradclock.core.training import Likeness
from gradclock.errors import BadInput
from gradclock.jobs import provenance, scripts
from gradclock.jobs.explain import by_default
from gradclock.jobs.job import Job
from gradclock.measure.copies import OUT_OF_BUDGET, Entry
from gradclock.measure.race import LEAST_REPEATS
from gradclock.report.progress import say
from gradclock.results.records import Row, Run
from gradclock.workers.requests import Survey, SurveyLoop

LEAST_SPEEDUP = 1.05
_FOR_TRYING = 0.62  # of the budget that the survey leaves
_FOR_THE_REPORT_S = 8
_TUNED = "backward", "dataloader", "resident", "script"


def _entry(
    run: Run, planned: PlannedCase, name: str, group: int, chosen: Sequence[Candidate] = ()
) -> Entry:
    """Its row is named after its changes."""
    number = len(run.meta["methods"])
    run.meta["methods"][name] = provenance.method_record(MethodSpec(name, name))
    named = replace(planned.changed(method=name), id=number, group=group)
    return Entry(named, tuple(candidate.edit for candidate in chosen))


def _room(job: Job, found: Survey, seconds: float) -> tuple[int, str]:
    """How many changes can run beside the original and its control, and what limits that."""
    step_s, sampling = found.diagnosis.explanation["call_s"], job.plan.settings.sampling
    each_s = (found.start_s + 5 * step_s) / host.usable_cores() ** 0.5
    each_s += max(1.1 * sampling.seconds, 2 * step_s)
    by_time = int(seconds / (LEAST_REPEATS + 1) / each_s)  # one more for the check
    by_memory = int(0.8 * host.free_memory() / found.bytes_held)
    limit = OUT_OF_BUDGET if by_time <= by_memory else "There was no memory for another copy."
    return max(0, min(by_time, by_memory) - 2), limit


def _wins(row: Row) -> bool:
    return bool(
        row.ratio and row.ratio_high and row.ratio < 1 / LEAST_SPEEDUP and row.ratio_high < 1
    )


def _is_alike(like: Likeness) -> bool:
    return not (like["difference"] or like["unchecked"])


def _condition(candidate: Candidate, like: Likeness) -> str:
    """What must hold for the change to be safe, where the check could not show it."""
    if like["unchecked"]:
        return f"it keeps the result, which could not be checked, as {like['unchecked']}"
    saw_everything = like["has_ended"] and not like["has_skipped"]
    return "" if saw_everything else candidate.condition


def _change(candidate: Candidate, row: Row, original: Row, like: Likeness | None) -> Change:
    difference = like["difference"] if like else ""
    change = Change(
        name=candidate.name,
        where=candidate.where,
        code=candidate.code,
        keeps_result=candidate.keeps_result and not difference,
        recommended=False,
        speedup=None,
        interval=None,
        outcome=row.reason,
    )
    if row.ratio and row.ratio_low and row.ratio_high and original.median_s:
        change.update(speedup=1 / row.ratio, interval=[1 / row.ratio_high, 1 / row.ratio_low])
        change["outcome"] = "faster" if _wins(row) else "no clear gain"
        change.update(error=row.rel_error, difference=difference)
        if like and (condition := _condition(candidate, like)):
            change["condition"] = condition
        if candidate.name == "compile":
            cost_s = max(0, (row.first_call_s or 0) - (original.first_call_s or 0))
            change["cost_s"] = cost_s
            if _wins(row):
                change["pays_after"] = round(cost_s / (original.median_s * (1 - row.ratio)))
    return change


def _try_each(
    job: Job, run: Run, planned: PlannedCase, found: Survey, scratch: Path, end: float
) -> list[Change]:
    seconds = _FOR_TRYING * (end - time.monotonic())
    aim, (count, limit) = time.monotonic() + seconds, _room(job, found, seconds)
    entries = [_entry(run, planned, "original", 0)]
    entries += [_entry(run, planned, c.name, 0, [c]) for c in found.candidates[:count]]
    changes = []
    if len(entries) > 1:
        say(f"Trying {', '.join(c.name for c in found.candidates[:count])}")
        checked = scripts.check(job, entries, scratch, end)
        scripts.race(job, run, entries, checked, job.plan.settings.sampling, scratch, aim, end)
        for candidate, row in zip(found.candidates, run.rows[1:], strict=False):
            changes.append(_change(candidate, row, run.rows[0], checked.likeness.get(row.case)))
    untried = replace(Row.of(planned), reason=limit)
    return changes + [_change(c, untried, untried, None) for c in found.candidates[count:]]


def _winners(candidates: Sequence[Candidate], changes: Sequence[Change]) -> list[Candidate]:
    """The best of any rivals, the best first."""
    best: dict[str, Candidate] = {}
    pairs = sorted(zip(candidates, changes, strict=True), key=lambda pair: -(pair[1].speedup or 0))
    for candidate, change in pairs:
        if change.outcome == "faster" and change.keeps_result and "condition" not in change:
            best.setdefault(candidate.rivals or candidate.name, candidate)
    return list(best.values())


def _confirm(
    job: Job, run: Run, planned: PlannedCase, winners: list[Candidate], scratch: Path, end: float
) -> tuple[list[Candidate], float | None]:
    """The best change alone stands by, as changes may undo each other."""
    sets = {"combined": winners} | ({"best alone": winners[:1]} if len(winners) > 1 else {})
    entries = [_entry(run, planned, "original again", 1)]
    entries += [_entry(run, planned, name, 1, chosen) for name, chosen in sets.items()]
    say(f"Measuring afresh: {', '.join(winner.name for winner in winners)}")
    given = job.plan.settings.sampling  # it decides, so it gets more than each trial did
    longer = replace(given, seconds=3 * given.seconds, workers=given.workers + 2)
    checked = scripts.check(job, entries, scratch, end)
    scripts.race(job, run, entries, checked, longer, scratch, end, end)
    sure = [
        (name, row)
        for name, row in zip(sets, checked.rows[1:], strict=True)
        if _wins(row) and row.verdict == Verdict.FASTER and _is_alike(checked.likeness[row.case])
    ]
    if len(sure) > 1 and (sure[1][1].ratio or 1) < (sure[0][1].ratio or 1) / 1.2:
        del sure[0]
    if not sure:
        return [], None
    name, row = sure[0]
    run.meta["check"] = checked.likeness[row.case]
    return sets[name], 1 / (row.ratio or 1)


def run_tune(job: Job, began: float) -> Run:
    [planned], run, budget = job.plan.cases, job.begin("tune"), job.plan.settings.budget
    if planned.case.method not in _TUNED:
        raise BadInput(
            f"tune changes plain training, not method={planned.case.method} of "
            f"quantity={planned.case.quantity}. Use gradclock run to choose among those."
        )
    planned = planned if planned.source.argv is not None else by_default(job, planned)
    end, run.meta["methods"] = began + max(budget - _FOR_THE_REPORT_S, 0.8 * budget), {}
    with scripts.scratch_of(job) as scratch:
        found = scripts.survey(job, run, SurveyLoop(planned, scratch, for_tuning=True), end)
        changes = _try_each(job, run, planned, found, scratch, end)
        chosen, speedup = list[Candidate](), None
        if winners := _winners(found.candidates, changes):
            chosen, speedup = _confirm(job, run, planned, winners, scratch, end)
    for change, candidate in zip(changes, found.candidates, strict=True):
        change["recommended"] = candidate in chosen
    assert run.explanation is not None
    run.explanation.update({"changes": changes, "combined_speedup": speedup})
    return job.finish(run)
