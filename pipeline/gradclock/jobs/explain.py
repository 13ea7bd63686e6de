"""`explain`: a diagnosis in a worker, then an experiment for each fix that needs no edit."""

import linecache
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gradclock.config import catalogue
from gradclock.errors import BadInput
from gradclock.jobs.job import Job
from gradclock.jobs.variants import compare_variants
from gradclock.measure.processes import ask_once
from gradclock.report.progress import Progress, say
from gradclock.results.journal import Measured
from gradclock.results.records import PER_SAMPLE, Run
from gradclock.specs import Comparison, Entry

LEAST_SPEEDUP = 1.1
_FOLLOWED = ("backward", "loop", "vmap", "dataloader", "resident")


def _experiments(job: Job, entry: Entry, suspects: list[dict[str, Any]]) -> Measured:
    """The model as it is takes turns with a copy for each fix, whose gradient must match."""
    sides = [replace(entry, id=0, group=0, role="case")]
    for suspect in suspects:
        label = f"{entry.source.label} + {suspect['cause']} fix"
        method = catalogue.methods()[suspect["method"]] if suspect["method"] else entry.method
        case = replace(entry.case, workload=label, method=method.name)
        source = replace(entry.source, fix=suspect["experiment"])
        sides.append(replace(sides[0], id=len(sides), case=case, source=source, method=method))
    comparison = Comparison(0, tuple(sides), sides=True)
    with Progress("trying fixes", [comparison], job.plan.settings.sampling) as progress:
        progress.begin(comparison)
        return job.compare(comparison, progress)


def _proof(entry: Entry) -> str:
    label = entry.source.label
    if entry.source.pickled:
        return f"gradclock.compare({label}, fixed)"
    before = label if ":" in label else f"{entry.source.location}:{entry.source.attribute}"
    words = [before, f"{before.rpartition(':')[0]}:fixed"]
    words += [f"quantity={entry.case.quantity}"] * (entry.case.quantity != "gradient")
    words += [f"method={entry.case.method}"] * (entry.case.method in ("vmap", "resident"))
    return shlex.join(["gradclock", "compare", *words])


def _sources(files: dict[str, tuple[str, bool]], lines: list[dict[str, Any]]) -> dict[str, Any]:
    """The user's files whole, and of a library only the lines that took time."""
    sources = {}
    for name, (path, is_users) in sorted(files.items()):
        linecache.checkcache(path)
        wanted = {line["line"] for line in lines if line["file"] == name}
        text = enumerate(linecache.getlines(path), 1)
        sources[name] = {str(n): line.rstrip() for n, line in text if is_users or n in wanted}
    return sources


def explanation(job: Job, entry: Entry) -> tuple[dict[str, Any], Measured]:
    with job.exclusive([entry]):
        request = "gradclock.diagnose.diagnosis:diagnose", entry
        seen = ask_once(job.zygote, job.plan.settings.sampling, entry.source.label, *request)
    suspects, warnings = seen.pop("suspects"), seen.pop("warnings")
    triable = [s for s in suspects if s["experiment"] or s["method"]]
    measured = _experiments(job, entry, triable) if triable else Measured()
    measured.warnings += warnings
    findings = [
        s
        | {
            "confirmed_speedup": None,
            "fix": f"{s['fix']} Put that in a factory `fixed`, and run: {_proof(entry)}",
        }
        for s in suspects
        if s not in triable
    ]
    dropped = []
    for suspect, row in zip(triable, measured.rows[1:], strict=True):
        compared = measured.rows[0].ok and row.ok
        if compared and row.verdict == "faster" and row.ratio and row.ratio <= 1 / LEAST_SPEEDUP:
            findings.append(suspect | {"confirmed_speedup": 1 / row.ratio, "share": 1 - row.ratio})
        else:
            failure = row.reason or measured.rows[0].reason
            outcome = f"{row.ratio:.2f}× the time ({row.verdict})" if compared else failure
            dropped.append({"cause": suspect["cause"], "outcome": outcome})
    findings = [{k: v for k, v in f.items() if k not in ("experiment", "method")} for f in findings]
    findings.sort(key=lambda finding: -finding["share"])
    sources = _sources(seen.pop("files"), seen["lines"] + findings)
    about = {"workload": entry.case.workload, "dropped": dropped, "sources": sources}
    about |= {"quantity": entry.case.quantity, "method": entry.case.method}
    return {"findings": findings, **seen, **about}, measured


def _by_default(job: Job, entry: Entry) -> Entry:
    """For per-sample gradients, `vmap` takes the loop's place if it hides a loop of its own."""
    if job.plan.settings.grids[0].method or entry.case.quantity not in PER_SAMPLE:
        return entry
    case = replace(entry.case, method="vmap")
    mapped = replace(entry, case=case, method=catalogue.methods()["vmap"])
    request = "gradclock.diagnose.diagnosis:loops_in_vmap", mapped
    with suppress(BadInput), job.exclusive([entry]):  # vmap may refuse the model
        if ask_once(job.zygote, job.plan.settings.sampling, entry.source.label, *request):
            return mapped
    return entry


def run_explain(job: Job) -> Run:
    [entry] = job.plan.entries
    if entry.case.method not in _FOLLOWED:
        raise BadInput(
            f"explain cannot follow method={entry.case.method}. Leave it out, or choose one of "
            f"{', '.join(_FOLLOWED)}."
        )
    job.extra["kind"] = "explain"
    run = job.begin()
    run.explanation, measured = explanation(job, _by_default(job, entry))
    run.rows, run.samples, run.meta["warnings"] = measured.rows, measured.samples, measured.warnings
    return job.finish(run)


def run_study(job: Job) -> Run:
    """Any plain job, with the explanation of one workload if its study asks for that."""
    run = job.measure()
    if variants := compare_variants(job, run):
        run.meta["variants"] = variants
    wanted = job.plan.settings.explain
    if entry := next(
        (e for e in job.plan.entries if e.case.workload == wanted and not e.skip), None
    ):
        say(f"Explaining {wanted}")
        try:
            run.explanation = explanation(job, entry)[0]
        except BadInput as error:
            run.meta["warnings"].append(f"{wanted} could not be explained: {error}")
    return job.finish(run)
