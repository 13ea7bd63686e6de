"""`debug=true`: each case is built and checked in this process, where pdb and prints work."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from gradclock import devices
from gradclock.commands import handlers
from gradclock.errors import BadInput
from gradclock.results.outcomes import Role, Status
from gradclock.results.records import DEBUG, UNTIMED, Row, Run
from gradclock.runner.cases import PlannedCase, Sampling
from gradclock.runner.factories.importing import user_modules
from gradclock.runner.factories.timed import TimedCase
from gradclock.runner.jobs import provenance
from gradclock.runner.plan import Settings
from gradclock.runner.progress import say
from gradclock.runner.scratch import scratch_folder
from gradclock.runner.workers.requests import Preload, Prepare, Reply, Request, Slot
from gradclock.sweeps.config.plan import Planner
from gradclock.sweeps.config.single import plan_single
from gradclock.torch_ext.frames import origin
from gradclock.torch_ext.switches import Switches


class _Here(Planner):
    def ask(
        self, sampling: Sampling, about: str, request: Request[Reply], load: Preload | None = None
    ) -> Reply:
        try:
            return cast(Reply, handlers.handle(request))
        except BadInput as error:
            raised = origin(error)
        raise raised  # the user's own, with its traceback


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    switches, variables = Switches.read(), dict(os.environ)
    path, modules = list(sys.path), dict(sys.modules)
    sys.path.append(os.getcwd())
    try:
        with devices.keeping_random_state([devices.named("cpu")]):
            yield
    finally:
        switches.apply()
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        sys.path[:] = path
        for name in user_modules().keys() - modules.keys():  # it may be edited before the next call
            del sys.modules[name]
        sys.modules.update(modules)


def _checked(planned: PlannedCase, sampling: Sampling, scratch: Path) -> Row:
    """A crash is raised, for a debugger to catch. Any other outcome is the row's."""
    row = replace(planned.row(), status=Status.SKIPPED, reason=planned.skip or UNTIMED)
    if planned.skip:
        return row
    say(f"Running {planned.case.method} on {planned.case.workload}")
    try:
        timed = TimedCase(Prepare(Slot(planned, Role.CASE), sampling, scratch, True, False, False))
        timed.prepare(verify=True)
        timed.finish(verify=True)
    except Exception as error:
        failure = handlers.failure_of(error, planned)
        if failure.status == Status.CRASHED:
            raise
        return replace(row, status=failure.status, reason=failure.reason)
    return row


def run(kind: str, settings: Settings, command: str) -> Run:
    for target in (listed.target for grid in settings.grids for listed in grid.workload):
        if target.is_script:
            raise BadInput(
                f"debug=true is for a factory. For a script, run: python -m pdb {target}"
            )
    with _leaving_no_trace(), scratch_folder() as scratch:
        planner = _Here(cast(Any, None))
        if kind == "run":
            planner.require_a_device([plan := planner.plan(settings)])
        else:
            plan = plan_single(planner, settings, kind, 1 + (kind == "compare"))
        rows = [_checked(planned, settings.sampling, scratch) for planned in plan.cases]
    meta = provenance.describe(plan, DEBUG, 0, command)
    meta["complete"] = True
    return Run(meta, rows)
