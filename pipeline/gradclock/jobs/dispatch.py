"""The way in for a single job of any kind, shared by the command line and the Python API."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from gradclock.config.plan import Planner
from gradclock.config.settings import Settings
from gradclock.errors import BadInput
from gradclock.jobs import revisions
from gradclock.jobs.compare import plan_single, run_compare
from gradclock.jobs.explain import run_explain, run_study
from gradclock.jobs.job import Job
from gradclock.jobs.scripts import compare_scripts, explain_script, plan_scripts
from gradclock.jobs.tune import run_tune
from gradclock.measure import locks
from gradclock.report.progress import say
from gradclock.results import files
from gradclock.results.records import Run
from gradclock.tracking import store
from gradclock.workers.processes import zygote


@contextmanager
def _importing_meanwhile(tracks: bool, draws: bool) -> Iterator[None]:
    """Planning mostly waits for torch to load. This ends before anything is timed."""
    modules = ["matplotlib.figure"] * draws + ["mlflow.store.tracking.sqlalchemy_store"] * tracks
    with store.environment() if tracks else nullcontext(), ThreadPoolExecutor(1) as pool:
        pool.map(import_module, modules)  # a failure shows where the module is used
        yield


def execute(kind: str, settings: Settings, command: str, out: Path | None) -> Run:
    """`kind` is the command. Nothing is written until all input has been checked."""
    if settings.revisions and kind != "compare":
        raise BadInput("rev= is for `gradclock compare`. Leave it out.")
    if settings.revisions and settings.debug:
        raise BadInput(
            "debug=true cannot be used with rev=. To debug your working tree, use `gradclock run`."
        )
    if settings.debug:
        return resolve_name("gradclock.debugging:run")(kind, settings, command)  # it needs torch
    with revisions.checked_out(settings) as (settings, commits):
        return _execute(kind, settings, command, out, commits)


def _execute(
    kind: str, settings: Settings, command: str, out: Path | None, commits: dict[str, str]
) -> Run:
    with locks.writing(out, command, say) if out else nullcontext(), zygote() as parent:
        if out:
            files.claim(out)
        planner, began, count = Planner(parent), time.monotonic(), 1 + (kind == "compare")
        is_script = any(w.source.argv is not None for grid in settings.grids for w in grid.workload)
        with _importing_meanwhile(settings.tracking, bool(out) and settings.report):
            if kind == "run":
                planner.require_a_device([plan := planner.plan(settings)])
            else:
                plan = (plan_scripts if is_script else plan_single)(planner, settings, kind, count)
        job = Job(plan, parent, command, out, commits=commits)
        if kind == "run":
            return run_study(job)
        if kind == "tune":
            return run_tune(job, began)
        if is_script:
            return compare_scripts(job, began) if kind == "compare" else explain_script(job)
        return (run_compare if kind == "compare" else run_explain)(job)
