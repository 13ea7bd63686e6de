"""Trying fixes: each is made in a copy of the target, checked against the original, and timed."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean

from gradclock.errors import counted
from gradclock.methods import catalogue
from gradclock.methods.catalogue import MethodSpec
from gradclock.profiler.patches import applying
from gradclock.profiler.patches.rewrites import Uneditable
from gradclock.profiler.requests import Diagnose, Diagnosis, Proposal
from gradclock.results.findings import DROPPED
from gradclock.results.journal import Measured
from gradclock.results.outcomes import Role, Status, Verdict
from gradclock.results.records import SCRIPT_PHASES, SUSTAINED, Row, Run, Sample
from gradclock.runner.cases import Comparison, Edit, PlannedCase, Sampling
from gradclock.runner.jobs import loops, provenance
from gradclock.runner.jobs.job import Job, extend
from gradclock.runner.scratch import scratch_folder
from gradclock.runner.workers.requests import CompareVariants

LEAST_SPEEDUP = 1.05
_LOSING = 1.2, 1.04  # ratios of times, above which a trial ends after one repeat, and after two
TRAINING = "backward", "dataloader", "resident", "script"  # the methods that a fix can change
SHIPPED = catalogue.in_order(catalogue.SHIPPED)


def diagnosis(job: Job, planned: PlannedCase, deadline: float = math.inf) -> Diagnosis:
    """Observe the target in a fresh worker."""
    with scratch_folder() as scratch:
        request = Diagnose(planned, scratch / "survey", job.plan.settings.sampling.seconds)
        found = job.ask(planned, request, deadline=deadline)
    job.room.copies, job.room.in_turn = found.copies, found.starts_in_turn
    return found


def may_gain(row: Row) -> bool:
    """Whether a trial was faster than the original by enough to matter, surely or not."""
    return (row.ratio or 1) < 1 / LEAST_SPEEDUP


def gains(row: Row) -> bool:
    return row.verdict == Verdict.FASTER and may_gain(row)


def edited(planned: PlannedCase, name: str, fixes: Sequence[Proposal]) -> PlannedCase:
    """With these fixes on top of any that it has. Raises `Uneditable`.

    Its row has the name in place of a method's.
    """
    for fix in fixes:
        if fix.refusal:
            raise Uneditable(fix.refusal)
        planned = planned.with_method(SHIPPED[fix.method]) if fix.method else planned
    before = planned.target.edit
    sources = applying.applied(dict(before.sources), (r for fix in fixes for r in fix.rewrites))
    edit = Edit(
        names=(*before.names, *(fix.name for fix in fixes)),
        sources=tuple(sorted(sources.items())),
        keeps_result=before.keeps_result and all(fix.keeps_result for fix in fixes),
        compiles=before.compiles or any(fix.compiles for fix in fixes),
        by_gradient=before.by_gradient and all(fix.by_gradient for fix in fixes),
    )
    return replace(planned.changed(method=name), target=replace(planned.target, edit=edit))


def each_alone(planned: PlannedCase, fixes: Iterable[Proposal]) -> list[PlannedCase]:
    """The original, and a case for each fix that can be made."""
    cases = [planned.changed(method="original")]
    for fix in fixes:
        with suppress(Uneditable):
            cases.append(edited(planned, fix.name, [fix]))
    return cases


def ratios(samples: Sequence[Sample], case: int, first: int) -> list[float]:
    """The case's time over that of the first and its control, in each repeat that has both."""
    times = defaultdict[tuple[int, int], list[float]](list)
    for each in samples:
        if each.phase in (SUSTAINED, "total"):
            times[each.case, each.worker].append(each.seconds)
    repeats = [worker for own, worker in times if own == case and (first, worker) in times]
    return [fmean(times[case, worker]) / fmean(times[first, worker]) for worker in repeats]


def phases(samples: Sequence[Sample]) -> dict[tuple[int, int], dict[str, float]]:
    """The seconds of a step in each phase of training, by worker and case."""
    found = defaultdict[tuple[int, int], dict[str, float]](dict)
    for each in samples:
        if each.phase in SCRIPT_PHASES:
            found[each.worker, each.case][each.phase] = each.seconds
    return found


def losers(cases: Sequence[PlannedCase], samples: list[Sample]) -> dict[int, str]:
    """Those that are clearly slower than the first in every repeat, each with the reason."""
    found = {}
    for planned in cases[1:]:
        each = ratios(samples, planned.id, cases[0].id)
        if 0 < len(each) <= len(_LOSING) and min(each) > _LOSING[len(each) - 1]:
            took = f"{fmean(each):.2f}× the time in {counted(len(each), 'repeat')}"
            found[planned.id] = f"{DROPPED} {took}."
    return found


def _check(job: Job, comparison: Comparison, deadline: float, is_brief: bool) -> Measured:
    """Loops must train alike. A factory's gradient must also match, in float64 if in doubt."""
    first, *others = cases = comparison.cases
    by_gradient = [c for c in others if c.target.edit.by_gradient]
    trains = job.plan.inventory.quantities[first.case.quantity].trains
    if trains or by_gradient != others:
        checked = loops.check(job, comparison, deadline, is_brief)
    else:
        checked = Measured([planned.row() for planned in cases])
    if by_gradient and not first.target.is_script:
        standings = job.ask(first, CompareVariants(first, by_gradient), deadline=deadline)
        for planned, standing in zip(by_gradient, standings, strict=True):
            row = checked.rows[cases.index(planned)]
            if row.ok and standing.rel_error is None:
                row.status = Status.WRONG if standing.outcome == "differs" else Status.UNSUPPORTED
                row.reason = f"Its gradient is not shown to be the same. {standing.evidence}"
            row.rel_error = standing.rel_error
    return checked


def try_cases(
    job: Job,
    cases: Sequence[PlannedCase],
    sampling: Sampling,
    after: Sequence[Row] = (),
    deadline: float = math.inf,
    timing_s: float = 0,
    peaks: int = 0,
    drop: Callable[[Sequence[PlannedCase], list[Sample]], Mapping[int, str]] = lambda *_: {},
    trial_s: float = 0,
) -> Measured:
    """Check and time the cases against the first. They are numbered to come `after` those rows.

    The check leaves `timing_s` before the deadline. In so many repeats, `peaks` are measured.
    `drop` is called after the check and after each repeat. Those that it names end there.
    With `trial_s`, the check is brief, and repeats beyond the least are made only within that time.
    """
    group = 1 + max((row.group for row in after), default=-1)
    if cases[0].case.quantity == "epoch":  # a loop is timed by its steps
        cases = [planned.changed(quantity="step") for planned in cases]
    cases = [replace(c, id=n, group=group, role=Role.CASE) for n, c in enumerate(cases, len(after))]
    comparison = Comparison(group, tuple(cases), isolated=True)
    aim = min(deadline, time.monotonic() + (trial_s or math.inf))
    checked = _check(job, comparison, deadline - timing_s, is_brief=bool(trial_s))
    losing = partial(drop, cases)
    losing([])
    return loops.race(job, comparison, checked, sampling, aim, deadline, peaks=peaks, losers=losing)


def enter(run: Run, measured: Measured) -> None:
    """Add trials to a run."""
    extend(run, measured)
    for row in measured.rows:
        run.meta["methods"][row.method] = provenance.method_record(
            MethodSpec(row.method, row.method)
        )
