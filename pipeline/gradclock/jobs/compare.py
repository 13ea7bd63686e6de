"""Two factories: is the gradient the same, and is the second faster?"""

from dataclasses import replace
from pathlib import Path

from gradclock.config.plan import Plan, Planner
from gradclock.config.settings import Grid, Settings
from gradclock.core.cases import Comparison, Source
from gradclock.errors import BadInput
from gradclock.jobs.job import Job
from gradclock.results.records import Run
from gradclock.results.stats import Timings
from gradclock.workloads.trees import moved


def sides(settings: Settings, count: int) -> Grid:
    """With a workload that was named twice there twice, under labels that differ."""
    grid = settings.grids[0]
    given = settings.config["workload"]
    if count == 2 and len(grid.workload) == 1 and isinstance(given, list) and len(given) == 2:
        grid = replace(grid, workload=grid.workload * 2)
    if count == len(grid.workload) == 2 and len({w.source.label for w in grid.workload}) == 1:
        first, second = grid.workload
        again = replace(second.source, label=f"{second.source.label} (second)")
        grid = replace(grid, workload=(first, replace(second, source=again)))
    return grid


def plan_single(planner: Planner, settings: Settings, command: str, count: int) -> Plan:
    """One case for each of `count` workloads, which share nothing but their turns."""
    grid = sides(settings, count)
    if settings.study or len(grid.workload) != count:
        example = " ".join(
            f"model.py:{name}" for name in (["build"], ["before", "after"])[count - 1]
        )
        raise BadInput(
            f"{command} takes {count} factor{'y' if count == 1 else 'ies'}, as in: "
            f"gradclock {command} {example}"
        )
    for axis, values in list(grid.axes().items())[1:]:
        if len(values) > 1 or "all" in values:
            raise BadInput(f"{command} takes one value of {axis}. For several, use gradclock run.")
    if not (named := bool(grid.method)):
        quantity = (*grid.quantity, grid.workload[0].quantity or "gradient")[0]
        grid = replace(grid, method=(planner.default_method(quantity).name,))
    plan = planner.plan(replace(settings, grids=(grid,)), isolated=True)
    planner.require_a_device([plan])
    if len(plan.cases) != count:
        raise BadInput(
            f"method={grid.method[0]} exists on one side only. Choose one that both have."
        )
    cases = tuple(replace(planned, named=named) for planned in plan.cases)
    return replace(plan, comparisons=(Comparison(0, cases, isolated=True),))


def _origins(plan: Plan) -> dict[str, list[str]]:
    """Each side's files, as seen from here."""
    here = Path.cwd()

    def shown(file: str, source: Source) -> str:
        path = Path(moved(file, *reversed(source.tree)) if source.tree else file)
        return str(path.relative_to(here) if path.is_relative_to(here) else path)

    sources = [planned.source for planned in plan.cases]
    return {s.label: [shown(file, s) for file in plan.workloads[s.label].imports] for s in sources}


def passes(run: Run, limit: float) -> bool:
    before, after = run.rows
    timings = Timings(run.rows, run.samples)
    return before.ok and after.ok and not timings.ratio(after, before).exceeds(1 + limit)


def run_compare(job: Job) -> Run:
    limit = job.plan.settings.max_slowdown
    run = job.begin("compare")
    run.meta.update({"max_slowdown": limit, "imports": _origins(job.plan)})
    job.measure(run)
    run.meta["passed"] = passes(run, limit)
    return job.finish(run)
