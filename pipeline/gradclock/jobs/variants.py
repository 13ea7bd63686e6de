"""Holding the cases that differ by `+args` against the first of them."""

from collections.abc import Iterable
from dataclasses import replace

from gradclock.errors import BadInput
from gradclock.jobs.job import Job
from gradclock.measure.processes import ask_once
from gradclock.results.records import Run
from gradclock.specs import Entry


def first_arguments(entries: Iterable[Entry]) -> dict[str, str]:
    """By workload."""
    return {entry.case.workload: entry.case.args for entry in reversed(list(entries))}


def compare_variants(job: Job, run: Run) -> list[dict[str, str]]:
    """Each variant once, at the smallest batch at which it ran."""
    firsts = job.first_args or first_arguments(job.plan.entries)
    ran = {row.case for row in run.rows if row.ok and row.role != "yardstick"}
    scopes: dict[tuple[str, str], dict[str, Entry]] = {}
    for entry in sorted(job.plan.entries, key=lambda entry: entry.case.batch_size):
        case = entry.case
        if entry.id in ran and case.args != firsts[case.workload]:
            scopes.setdefault((case.workload, case.quantity), {}).setdefault(case.args, entry)
    records = []
    for (workload, quantity), by_args in scopes.items():
        model = next(iter(by_args.values()))
        first, *variants = (
            replace(model, case=replace(model.case, args=args, layout="as_built"))
            for args in (firsts[workload], *by_args)
        )
        request = "gradclock.measure.variants:outcomes", first, variants
        try:
            with job.exclusive([model]):
                outcomes = ask_once(job.zygote, job.plan.settings.sampling, workload, *request)
        except BadInput as error:
            outcomes = [("not compared", str(error))] * len(variants)
        scope = {"workload": workload, "quantity": quantity, "against": first.case.args}
        records += [
            scope | {"args": args, "outcome": outcome, "evidence": evidence}
            for args, (outcome, evidence) in zip(by_args, outcomes, strict=True)
        ]
    return records
