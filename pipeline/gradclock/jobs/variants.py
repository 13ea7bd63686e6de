"""Holding the cases that differ by `+args` against the first of them."""

from collections.abc import Iterable
from functools import partial

from gradclock.core.cases import PlannedCase
from gradclock.core.outcomes import Role
from gradclock.core.run_record import VariantRecord
from gradclock.errors import BadInput
from gradclock.jobs.job import Job
from gradclock.results.records import Run
from gradclock.workers.requests import CompareVariants


def first_arguments(cases: Iterable[PlannedCase]) -> dict[str, str]:
    """By workload."""
    return {planned.case.workload: planned.case.args for planned in reversed(list(cases))}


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
            outcomes = job.ask(model, CompareVariants(first, variants), preload=False)
        except BadInput as error:
            outcomes = [("not compared", str(error))] * len(variants)
        scope = partial(
            VariantRecord, workload=workload, quantity=quantity, against=first.case.args
        )
        records += [
            scope(args=args, outcome=outcome, evidence=evidence)
            for args, (outcome, evidence) in zip(by_args, outcomes, strict=True)
        ]
    return records
