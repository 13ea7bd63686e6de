"""The way in for a single job of any kind, shared by the command line and the Python API."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path

from gradclock.errors import BadInput
from gradclock.profiler.explain import run_explain
from gradclock.profiler.tune import run_tune
from gradclock.results import files
from gradclock.results.records import Run
from gradclock.runner import locks, revisions
from gradclock.runner.jobs.compare import run_compare
from gradclock.runner.jobs.job import Job
from gradclock.runner.plan import Settings
from gradclock.runner.progress import say
from gradclock.runner.workers.processes import zygote
from gradclock.sweeps.config.plan import Planner
from gradclock.sweeps.config.single import is_of_a_trace, plan_single, plan_trace
from gradclock.sweeps.finishing import finish
from gradclock.sweeps.studies import run_study
from gradclock.sweeps.tracking import store


@contextmanager
def _importing_meanwhile(tracks: bool, draws: bool) -> Iterator[None]:
    """Planning mostly waits for torch to load. This ends before anything is timed."""
    modules = (["matplotlib.figure"] if draws else []) + (
        ["mlflow.store.tracking.sqlalchemy_store"] if tracks else []
    )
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
    if settings.debug and not is_of_a_trace(settings):
        from gradclock.commands import debugging  # only this brings torch into the caller's process

        return debugging.run(kind, settings, command)
    with revisions.checked_out(settings) as (settings, commits):
        return _execute(kind, settings, command, out, commits)


def _execute(
    kind: str, settings: Settings, command: str, out: Path | None, commits: dict[str, str]
) -> Run:
    with locks.writing(out, command, say) if out else nullcontext(), zygote() as parent:
        if out:
            files.claim(out)
        planner, began, count = Planner(parent), time.monotonic(), 1 + (kind == "compare")
        with _importing_meanwhile(settings.tracking, bool(out) and settings.report):
            if kind == "run":
                planner.require_a_device([plan := planner.plan(settings)])
            elif kind == "explain" and is_of_a_trace(settings):
                plan = plan_trace(planner, settings)
            else:
                plan = plan_single(planner, settings, kind, count)
        job = Job(plan, parent, command, out, commits=commits)
        if kind == "run":
            return finish(job, run_study(job))
        if kind == "explain":
            return finish(job, run_explain(job))
        return finish(job, (run_tune if kind == "tune" else run_compare)(job, began))
