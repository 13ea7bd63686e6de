"""`explain`: a diagnosis in a worker, then an experiment for each fix that needs no edit."""

import shlex
from contextlib import suppress
from dataclasses import replace

from gradclock.config import catalogue
from gradclock.core.cases import Comparison, PlannedCase
from gradclock.core.charges import Suspect, Trial, settle
from gradclock.core.findings import Explanation
from gradclock.core.outcomes import Role, Verdict
from gradclock.errors import BadInput
from gradclock.jobs.job import Job
from gradclock.jobs.provenance import method_record
from gradclock.jobs.variants import compare_variants
from gradclock.report.progress import Progress, say
from gradclock.results.journal import Measured
from gradclock.results.records import Row, Run
from gradclock.workers.requests import Diagnose, FindLoopInVmap

LEAST_SPEEDUP = 1.1
_FOLLOWED = ("backward", "loop", "vmap", "double_backward", "dataloader", "resident")


def _with_method(planned: PlannedCase, name: str) -> PlannedCase:
    return replace(planned.changed(method=name), method=catalogue.methods()[name])


def _experiments(job: Job, planned: PlannedCase, suspects: list[Suspect]) -> Measured:
    """The model as it is takes turns with a copy for each fix, whose gradient must match."""
    cases = [replace(planned, id=0, group=0, role=Role.CASE)]
    for finding, trial, *_ in suspects:
        fix, method, _ = trial or Trial()
        fixed = _with_method(cases[0], method or planned.case.method)
        fixed = fixed.changed(workload=f"{planned.source.label} + {finding.cause} fix")
        cases.append(replace(fixed, id=len(cases), source=replace(planned.source, fix=fix)))
    comparison = Comparison(0, tuple(cases), isolated=True)
    with Progress("trying fixes", [comparison], job.plan.settings.sampling) as progress:
        progress.begin(comparison)
        return job.compare(comparison, progress)


def _proof(planned: PlannedCase) -> str:
    label = planned.source.label
    if planned.source.pickled:
        return f"gradclock.compare({label}, fixed)"
    before = label if ":" in label else f"{planned.source.location}:{planned.source.attribute}"
    words = [before, f"{before.rpartition(':')[0]}:fixed"]
    words += [f"quantity={planned.case.quantity}"] * (planned.case.quantity != "gradient")
    words += [f"method={planned.case.method}"] * (planned.case.method in ("vmap", "resident"))
    return shlex.join(["gradclock", "compare", *words])


def _confirm(suspect: Suspect, row: Row, original: Row) -> str:
    """Enter the trial's speed-up in its finding, or return what it showed instead."""
    finding, advice = suspect.finding, suspect.trial.advice if suspect.trial else ""
    if not (original.ok and row.ok and row.ratio):
        return f"{advice} {row.reason or original.reason}".strip()
    if row.verdict != Verdict.FASTER or row.ratio > 1 / LEAST_SPEEDUP:
        return f"{advice} It took {row.ratio:.2f}× the time ({row.verdict}).".strip()
    finding.update(confirmed_speedup=1 / row.ratio, fix=advice or finding.fix)
    finding["share"] = max(1 - row.ratio, finding.share if suspect.charges else 0)
    return ""


def explanation(job: Job, planned: PlannedCase) -> tuple[Explanation, Measured]:
    explained, suspects, rest, warnings = job.ask(planned, Diagnose(planned))
    tried = [suspect for suspect in suspects if suspect.trial]
    measured = _experiments(job, planned, tried) if tried else Measured()
    measured.warnings += warnings
    for suspect, row in zip(tried, measured.rows[1:], strict=True):
        if outcome := _confirm(suspect, row, measured.rows[0]):
            explained["dropped"].append({"cause": suspect.finding.cause, "outcome": outcome})
    explained["findings"], explained["kinds"] = settle(suspects, rest)
    for finding in explained["findings"]:
        if not finding.confirmed_speedup:
            finding["fix"] += f" Put that in a factory `fixed`, and run: {_proof(planned)}"
    return explained, measured


def by_default(job: Job, planned: PlannedCase) -> PlannedCase:
    """`vmap` takes the loop's place if it hides a loop of its own. Our loader is never blamed."""
    has_loader = job.plan.workloads[planned.source.label].has_loader
    if planned.case.method == "dataloader" and not (planned.named or has_loader):
        return _with_method(planned, "resident")
    has_vmap = planned.case.quantity in catalogue.methods()["vmap"].quantities
    if planned.case.method == "loop" and has_vmap and not planned.named:
        with suppress(BadInput):  # vmap may refuse the model
            if job.ask(planned, FindLoopInVmap(mapped := _with_method(planned, "vmap"))):
                return mapped
    return planned


def run_explain(job: Job) -> Run:
    [planned] = job.plan.cases
    if planned.named and planned.case.method not in _FOLLOWED:
        raise BadInput(
            f"explain cannot follow method={planned.case.method}. Leave it out, or choose one of "
            f"{', '.join(_FOLLOWED)}."
        )
    run, planned = job.begin("explain"), by_default(job, planned)
    run.explanation, measured = explanation(job, planned)
    shipped = catalogue.methods()
    for name in {row.method for row in measured.rows} - run.meta["methods"].keys():
        run.meta["methods"][name] = method_record(shipped[name])
    run.rows, run.samples, run.meta["warnings"] = measured.rows, measured.samples, measured.warnings
    return job.finish(run)


def run_study(job: Job) -> Run:
    """Any plain job, with the explanation of one workload if its study asks for that."""
    run = job.measure(job.begin("run"))
    if variants := compare_variants(job, run):
        run.meta["variants"] = variants
    wanted = job.plan.settings.explain
    cases = [c for c in job.plan.cases if c.case.workload == wanted and not c.skip]
    for planned in cases[:1]:
        if planned.case.method not in _FOLLOWED:
            planned = _with_method(
                planned, job.plan.inventory.quantities[planned.case.quantity].baseline
            )
        say(f"Explaining {wanted}")
        try:
            run.explanation, measured = explanation(job, planned)
            run.meta["warnings"] += [f"Explaining {wanted}: {text}" for text in measured.warnings]
        except BadInput as error:
            run.meta["warnings"].append(f"{wanted} could not be explained: {error}")
    return job.finish(run)
