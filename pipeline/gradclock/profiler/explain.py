"""`explain`: a diagnosis in a worker. A factory starts quickly, so its fixes are tried too."""

import math
import os
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gradclock.errors import BadInput
from gradclock.profiler import trials
from gradclock.profiler.charges import Suspect
from gradclock.profiler.requests import Diagnosis, ExplainExhaustion, ExplainTrace, FindLoopInVmap
from gradclock.profiler.savings import savings
from gradclock.profiler.trials import SHIPPED, TRAINING
from gradclock.results import likeness
from gradclock.results.findings import Explanation
from gradclock.results.journal import Measured
from gradclock.results.records import Row, Run
from gradclock.runner import placeholders
from gradclock.runner.cases import PlannedCase
from gradclock.runner.jobs.job import Job
from gradclock.runner.progress import say
from gradclock.runner.scratch import scratch_folder
from gradclock.runner.workers.processes import OutOfMemory, ask_once

FOLLOWED = ("backward", "loop", "vmap", "double_backward", "dataloader", "resident")


def _how_to_test(planned: PlannedCase, can_tune: bool) -> str:
    """What a finding says where no fix has proved itself."""
    target, case = planned.target, planned.case
    if target.is_script:
        words = ["tune", target.label] if can_tune else ["compare", target.label, "edited.py"]
        if target.is_launched:
            words.append(f"ranks={case.ranks}")
        if argv := placeholders.filled(target.argv, case):
            words += ["--", *argv]
        launch = [f"{k}={v}" for k, v in os.environ.items() if k.startswith("ACCELERATE_")]
        return f"To test that, run: {shlex.join([*launch, 'gradclock', *words])}"
    before = target.label if ":" in target.label else f"{target.location}:{target.attribute}"
    words = ["gradclock", "compare", before, f"{before.rpartition(':')[0]}:fixed"]
    if case.quantity != "gradient":
        words.append(f"quantity={case.quantity}")
    if case.method in ("vmap", "resident"):
        words.append(f"method={case.method}")
    call = f"gradclock.compare({target.label}, fixed)" if target.pickled else shlex.join(words)
    return f"Put that in a factory `fixed`, and run: {call}"


def _outcome(row: Row, original: Row) -> str:
    """Of a trial that did not gain."""
    if original.ok and row.ok:
        return f"It took {row.ratio:.2f}× the time ({row.verdict})."
    return row.reason if not row.ok else original.reason


def _confirm(found: Diagnosis, suspect: Suspect, tried: Measured) -> None:
    """Enter the best speed-up of a suspect's fixes in its finding, or what each showed instead."""
    finding, suspect.was_tried = suspect.finding, True
    rows = [row for row in tried.rows if row.method in suspect.fixes]
    unsure = {
        case for case, like in tried.likeness.items() if like["unchecked"] or like["difference"]
    }
    winners = [row for row in rows if trials.gains(row) and row.case not in unsure]
    if best := min(winners, key=lambda row: row.ratio or 1, default=None):
        ratio, advice = best.ratio or 1, found.proposals[best.method].advice
        finding.update(confirmed_speedup=1 / ratio, fix=advice or finding.fix)
        finding["share"] = max(1 - ratio, finding.share if suspect.charges else 0)
    for row in (row for row in rows if not (winners and row.ok)):
        outcome = _outcome(row, tried.rows[0])
        if row.ok and row.case in unsure:
            outcome = likeness.outcome(tried.likeness[row.case])
        advice = found.proposals[row.method].advice
        found.explanation["dropped"].append(
            {"cause": finding.cause, "outcome": f"{advice} {outcome}".strip()}
        )


def explanation(job: Job, planned: PlannedCase) -> tuple[Explanation, Measured]:
    """Also the trials of the fixes that were tried."""
    found, tried = trials.diagnosis(job, planned), Measured()
    names = dict.fromkeys(name for suspect in found.suspects for name in suspect.fixes)
    fixes = [fix for name in names if (fix := found.proposals[name]).in_explain]
    fixes = [fix for fix in fixes if not fix.starts_slowly]
    cases = [] if planned.target.is_script else trials.each_alone(planned, fixes)
    if names := dict.fromkeys(each.case.method for each in cases[1:]):
        say(f"Trying {', '.join(names)}")
        sampling = job.plan.settings.sampling
        brief = replace(sampling, seconds=sampling.seconds / 2)  # for each repeat
        tried = trials.try_cases(job, cases, brief)
        for suspect in (each for each in found.suspects if names.keys() & each.fixes):
            _confirm(found, suspect, tried)
    tried.warnings += found.warnings
    explained = found.settled()
    if planned.memory and "memory" in explained and planned.case.method in TRAINING:
        explained["memory"]["savings"] = savings(job, planned, found)
    for suspect in found.suspects:
        if suspect.finding.share and not suspect.finding.confirmed_speedup:
            can_tune = any(not found.proposals[name].refusal for name in suspect.fixes)
            suspect.finding["fix"] += f" {_how_to_test(planned, can_tune)}"
    return explained, tried


def by_default(job: Job, planned: PlannedCase) -> PlannedCase:
    """`vmap` takes the loop's place if it hides a loop of its own. Our loader is never blamed."""
    if planned.named or planned.target.is_script:
        return planned
    has_loader = job.plan.workloads[planned.target.label].has_loader
    if planned.case.method == "dataloader" and not has_loader:
        return planned.with_method(SHIPPED["resident"])
    if planned.case.method == "loop" and planned.case.quantity in SHIPPED["vmap"].quantities:
        with suppress(BadInput):  # vmap may refuse the model
            if job.ask(planned, FindLoopInVmap(mapped := planned.with_method(SHIPPED["vmap"]))):
                return mapped
    return planned


def _explain_trace(job: Job) -> Run:
    run, settings = job.begin("explain"), job.plan.settings
    trace = settings.grids[0].workload[0].target
    request = ExplainTrace(Path(trace.location))
    run.explanation, run.meta["warnings"] = ask_once(
        job.zygote, settings.sampling, trace.label, request
    )
    return run


def run_explain(job: Job) -> Run:
    """Explain the job's one case, or without one its trace."""
    if not job.plan.cases:
        return _explain_trace(job)
    [planned] = job.plan.cases
    if planned.named and planned.case.method not in FOLLOWED:
        raise BadInput(
            f"explain cannot follow method={planned.case.method}. Leave it out, or choose one of "
            f"{', '.join(FOLLOWED)}."
        )
    run = job.begin("explain")
    planned = by_default(job, planned)
    try:
        run.explanation, tried = explanation(job, planned)
    except OutOfMemory:
        say("It ran out of memory. Running it again, to see what it holds by then")
        guarded = replace(planned, memory=planned.memory or math.inf)
        with scratch_folder() as scratch:
            request = ExplainExhaustion(guarded, scratch / "sandbox")
            run.explanation = job.ask(planned, request, preload=False)
        if not run.explanation:
            raise
    else:
        trials.enter(run, tried)
    return run
