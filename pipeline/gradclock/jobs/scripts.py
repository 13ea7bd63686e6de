"""`explain` and `compare` for training scripts, which run as they are."""

import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gradclock.config.plan import Plan, Planner
from gradclock.config.settings import Settings
from gradclock.core.cases import AXES, SCRIPT, Case, Comparison, MethodSpec, PlannedCase, Sampling
from gradclock.core.charges import settle
from gradclock.errors import BadInput
from gradclock.jobs.compare import passes, sides
from gradclock.jobs.job import Job
from gradclock.measure import locks
from gradclock.measure.race import Entry, Race
from gradclock.report.progress import say
from gradclock.results.records import Run
from gradclock.results.stats import summarise
from gradclock.scratch import scratch_folder
from gradclock.workers.processes import Worker
from gradclock.workers.requests import Failure, Survey, SurveyLoop
from gradclock.workloads.code import digests, module_files, require_unchanged, with_imports

COMPARED = (
    "Their losses, gradients, updates and optimizers' settings were compared for 3 steps, from the "
    "same seed. What comes later or lies beside these, such as an average of the weights, was not."
)


def plan_scripts(planner: Planner, settings: Settings, command: str, count: int) -> Plan:
    sources = [listed.source for listed in sides(settings, count).workload]
    if settings.study or len(sources) != count or any(s.argv is None for s in sources):
        example = "old.py new.py" if count == 2 else "train.py"
        raise BadInput(
            f"{command} takes {count} script{'s' * (count > 1)}, and a script's own arguments "
            f"after --, as in: gradclock {command} {example} -- --epochs 3"
        )
    for axis in (axis for axis in AXES[1:] if settings.config[axis]):
        raise BadInput(
            f"{axis}= is for a factory. A script takes its own arguments, after --, as in: "
            f"gradclock {command} train.py -- --batch-size 32"
        )
    cases = tuple(
        PlannedCase(i, Case(s.label, "step", SCRIPT), s, MethodSpec(SCRIPT), seed=settings.seed)
        for i, s in enumerate(sources)
    )
    code: dict[str, str] = {}
    for location in (source.location for source in sources):
        is_file = location.endswith(".py")
        folders = [Path(location).parent if is_file else Path.cwd()]
        code |= digests(
            with_imports([location] if is_file else module_files(location, folders), folders)
        )
    return Plan(settings, (Comparison(0, cases, isolated=True),), planner.inventory, {}, code)


@contextmanager
def scratch_of(job: Job) -> Iterator[Path]:
    """Where loops write. It comes with every device's lock, as a script picks its own."""
    gpus = {device.lock for device in job.plan.inventory.devices.values() if device.lock}
    with (
        locks.exclusive(gpus, job.command, say),
        scratch_folder() as scratch,
    ):
        yield scratch


def survey(job: Job, run: Run, request: SurveyLoop, deadline: float = math.inf) -> Survey:
    """Also enter its explanation in the run."""
    with Worker(job.zygote, job.plan.settings.sampling) as worker:
        worker.deadline = deadline
        try:
            found = worker.ask(request)
        except Failure as failure:
            raise BadInput(failure.in_full()) from None
    explained, suspects, rest, run.meta["warnings"] = found.diagnosis
    explained["findings"], explained["kinds"] = settle(suspects, rest)
    run.explanation = explained
    return found


def race(
    job: Job, run: Run, entries: Sequence[Entry], sampling: Sampling, scratch: Path, *limits: float
) -> Race:
    """Also enter its rows and samples in the run. `limits` are its aim and its deadline."""
    contest = Race(job.zygote, entries, sampling, scratch, say, *limits)
    measured = contest.run()
    require_unchanged(job.plan.code)
    for row in measured.rows:
        row.machine, row.comparison = job.plan.inventory.machine["id"], row.group
    warnings = measured.warnings + summarise(measured.rows, measured.samples)
    run.rows += measured.rows
    run.samples += measured.samples
    run.meta["warnings"] = list(dict.fromkeys(run.meta["warnings"] + warnings))
    return contest


def explain_script(job: Job) -> Run:
    [planned], run = job.plan.cases, job.begin("explain")
    with scratch_of(job) as scratch:
        survey(job, run, SurveyLoop(planned, scratch, for_tuning=False))
    assert run.explanation is not None
    label, argv = planned.source.label, planned.source.argv or ()
    theirs = ["--", *argv] * bool(argv)
    for finding in (finding for finding in run.explanation["findings"] if finding.share):
        words = ["compare", label, "edited.py"]
        if finding.kind in ("loader", "optimizer", "unused") or finding.cause == "anomaly_mode":
            words = ["tune", label]
        finding["fix"] += f" To test that, run: {shlex.join(['gradclock', *words, *theirs])}"
    return job.finish(run)


def compare_scripts(job: Job) -> Run:
    run, limit = job.begin("compare"), job.plan.settings.max_slowdown
    run.meta.update({"max_slowdown": limit, "imports": {}, "caveats": [COMPARED]})
    with scratch_of(job) as scratch:
        race(job, run, list(map(Entry, job.plan.cases)), job.plan.settings.sampling, scratch)
    run.meta["passed"] = passes(run, limit)
    return job.finish(run)
