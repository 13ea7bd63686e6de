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
from gradclock.core.outcomes import Role, Status
from gradclock.errors import BadInput
from gradclock.jobs.compare import passes, sides
from gradclock.jobs.job import Job
from gradclock.measure import locks
from gradclock.measure.copies import Entry
from gradclock.measure.lockstep import Lockstep
from gradclock.measure.race import Race
from gradclock.report import reach
from gradclock.report.progress import say
from gradclock.results.journal import Journal, Measured
from gradclock.results.records import Run
from gradclock.results.stats import summarise
from gradclock.scratch import scratch_folder
from gradclock.workers.processes import Worker
from gradclock.workers.requests import Failure, Survey, SurveyLoop
from gradclock.workloads.code import digests, module_files, require_unchanged, with_imports

_CHECK_SHARE = 0.06  # of the budget
_CONFIRMING_SHARE = 0.6  # for running every step up to a difference that a skip may have caused
_EPOCH_SHARE = 1 / 200  # an epoch that takes less of the budget is timed whole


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


def check(
    job: Job, entries: Sequence[Entry], scratch: Path, deadline: float = math.inf
) -> Measured:
    """A row for each entry, and how each one after the first trains beside that."""
    settings = job.plan.settings
    seconds = _CHECK_SHARE * settings.budget
    most_s = 0 if entries[-1].edits else _CONFIRMING_SHARE * settings.budget
    contest = Lockstep(job.zygote, entries, settings.sampling, scratch, seconds, deadline, most_s)
    rows, likeness = contest.run()
    require_unchanged(job.plan.code)
    for row in rows:
        row.machine, row.comparison = job.plan.inventory.machine["id"], row.group
        if like := likeness.get(row.case):
            is_choice = like["only_precision"] and entries[-1].edits  # tune times it, to list it
            if like["difference"] and not is_choice:
                row.status, row.reason = Status.WRONG, reach.outcome(like)
            elif not like["unchecked"]:
                row.rel_error = like["error"]
    return Measured(rows, likeness=likeness)


def race(
    job: Job,
    run: Run,
    entries: Sequence[Entry],
    checked: Measured,
    sampling: Sampling,
    scratch: Path,
    aim: float,
    deadline: float = math.inf,
    journal: Journal | None = None,
) -> None:
    """Time the entries that were `checked`, and enter their rows and samples in the run."""
    rows, longest_s = (
        {row.case: row for row in checked.rows},
        _EPOCH_SHARE * job.plan.settings.budget,
    )
    contest = Race(
        job.zygote,
        entries,
        rows,
        checked.likeness,
        sampling,
        scratch,
        say,
        longest_s,
        aim,
        deadline,
    )
    for samples in contest.repeats(list(checked.samples)):
        require_unchanged(job.plan.code)
        checked.samples += samples
        if journal:
            journal.write(0, checked)
    samples = contest.settle(checked.samples)
    warnings = summarise(checked.rows, samples)
    run.rows += checked.rows
    run.samples += samples
    run.meta["warnings"] = list(dict.fromkeys(run.meta["warnings"] + warnings))
    own = [s.calls for s in samples if s.worker == samples[0].worker and s.role == Role.CONTROL]
    is_whole = sum(own) == sum(contest.blocks)
    run.meta["timed"] = {"steps": sum(own), "period": contest.period if is_whole else 0}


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


def compare_scripts(job: Job, began: float) -> Run:
    run, settings = job.begin("compare"), job.plan.settings
    run.meta.update({"max_slowdown": settings.max_slowdown, "imports": {}})
    entries, journal = list(map(Entry, job.plan.cases)), job.open_journal(run)
    with scratch_of(job) as scratch:
        if checked := journal.read(0) if journal else None:
            done = len({sample.worker for sample in checked.samples})
            say(f"Resuming: the check and {done} of the repeats are already done.")
        else:
            say("Checking that they train alike")
            checked = check(job, entries, scratch)
            if journal:
                journal.write(0, checked)
        [like] = checked.likeness.values()
        say(reach.outcome(like))
        aim = began + settings.budget
        race(job, run, entries, checked, settings.sampling, scratch, aim, journal=journal)
    run.meta["check"] = like
    run.meta["passed"] = passes(run, settings.max_slowdown) and not like["unchecked"]
    if like["unchecked"] and passes(run, settings.max_slowdown):
        run.meta["unchecked"] = True
    return job.finish(run)
