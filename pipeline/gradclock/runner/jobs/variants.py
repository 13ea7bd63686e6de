"""Holding the cases that differ by `+args` against the first of them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from gradclock.errors import BadInput
from gradclock.results import likeness
from gradclock.results.likeness import TrainingMatch
from gradclock.results.outcomes import Role
from gradclock.results.records import Run
from gradclock.results.run_record import VariantRecord
from gradclock.runner.cases import Comparison, PlannedCase
from gradclock.runner.jobs import loops
from gradclock.runner.jobs.job import Job
from gradclock.runner.progress import say
from gradclock.runner.workers.requests import CompareVariants, Standing


def first_arguments(cases: Iterable[PlannedCase]) -> dict[str, str]:
    """By workload."""
    return {planned.case.workload: planned.case.args for planned in reversed(list(cases))}


def _standing(like: TrainingMatch | None) -> Standing:
    if like is None:
        return Standing("not compared", "")
    if like["difference"]:
        return Standing("differs", likeness.outcome(like))
    return Standing("not compared" if like["unchecked"] else "same", likeness.outcome(like))


def _standings(job: Job, first: PlannedCase, variants: list[PlannedCase]) -> list[Standing]:
    if not first.target.is_script:
        return job.ask(first, CompareVariants(first, variants), preload=False)
    say("Checking which values train alike")
    cases = [replace(planned, id=number) for number, planned in enumerate([first, *variants])]
    found = loops.check(job, Comparison(0, tuple(cases), isolated=True)).likeness
    return [_standing(found.get(planned.id)) for planned in cases[1:]]


def compare_variants(job: Job, run: Run) -> list[VariantRecord]:
    """Each variant once, at the smallest batch at which it ran."""
    if "args" in job.plan.settings.compare_by:  # each has a baseline of its own
        return []
    firsts = job.first_args or first_arguments(job.plan.cases)
    ran = {row.case for row in run.rows if row.ok and row.role != Role.YARDSTICK}
    scopes: dict[tuple[str, str], dict[str, PlannedCase]] = {}
    for planned in sorted(job.plan.cases, key=lambda planned: planned.case.batch_size):
        case = planned.case
        if planned.id in ran and case.args != firsts[case.workload]:
            scopes.setdefault((case.workload, case.quantity), {}).setdefault(case.args, planned)
    records: list[VariantRecord] = []
    for (workload, quantity), by_args in scopes.items():
        model = next(iter(by_args.values()))
        first, *variants = (
            model.changed(args=args, layout="as_built") for args in (firsts[workload], *by_args)
        )
        try:
            outcomes = _standings(job, first, variants)
        except BadInput as error:
            outcomes = [Standing("not compared", str(error))] * len(variants)
        scope = partial(
            VariantRecord, workload=workload, quantity=quantity, against=first.case.args
        )
        records += [
            scope(args=args, outcome=outcome, evidence=evidence)
            for args, (outcome, evidence, _) in zip(by_args, outcomes, strict=True)
        ]
    return records
