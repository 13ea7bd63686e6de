"""The way in for a single job of any kind, shared by the command line and the Python API."""

from contextlib import nullcontext
from pathlib import Path

from gradclock.config.plan import Planner
from gradclock.config.settings import Settings
from gradclock.jobs.compare import plan_single, run_compare
from gradclock.jobs.explain import run_explain, run_study
from gradclock.jobs.job import Job
from gradclock.measure import locks
from gradclock.report.progress import say
from gradclock.results import files
from gradclock.results.records import Run
from gradclock.workers.processes import zygote


def execute(kind: str, settings: Settings, command: str, out: Path | None) -> Run:
    """`kind` is run, compare or explain. Nothing is written until all input has been checked."""
    with locks.writing(out, command, say) if out else nullcontext(), zygote() as parent:
        if out:
            files.claim(out)
        planner = Planner(parent)
        if kind == "run":
            plan = planner.plan(settings)
            planner.require_a_device([plan])
            return run_study(Job(plan, parent, command, out))
        plan = plan_single(planner, settings, kind, 2 if kind == "compare" else 1)
        return (run_compare if kind == "compare" else run_explain)(Job(plan, parent, command, out))
