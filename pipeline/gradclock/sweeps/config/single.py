"""Plans with one case for each target, as `explain`, `tune` and `compare` have."""

from dataclasses import replace

from gradclock.errors import BadInput
from gradclock.runner.cases import Comparison
from gradclock.runner.plan import Grid, Plan, Settings
from gradclock.sweeps.config.plan import Planner

_EXAMPLES = {  # by whether it has a script, and the number of targets
    (False, 1): ("1 factory", "model.py:build"),
    (False, 2): ("2 factories", "model.py:before model.py:after"),
    (True, 1): ("1 script, and a script's own arguments after --", "train.py -- --epochs 3"),
    (True, 2): ("2 scripts, and a script's own arguments after --", "old.py new.py -- --epochs 3"),
}


def sides(settings: Settings, count: int) -> Grid:
    """With a workload that was named twice there twice, under labels that differ."""
    grid = settings.grids[0]
    given = settings.config["workload"]
    if count == 2 and len(grid.workload) == 1 and isinstance(given, list) and len(given) == 2:
        grid = replace(grid, workload=grid.workload * 2)
    if count == len(grid.workload) == 2 and len({w.target.label for w in grid.workload}) == 1:
        first, second = grid.workload
        again = replace(second.target, label=f"{second.target.label} (second)")
        grid = replace(grid, workload=(first, replace(second, target=again)))
    return grid


def plan_single(planner: Planner, settings: Settings, command: str, count: int) -> Plan:
    """One case for each of `count` workloads, which share nothing but their turns."""
    grid = sides(settings, count)
    kinds = {listed.target.is_script for listed in grid.workload}
    if settings.study or len(grid.workload) != count or len(kinds) > 1:
        what, example = _EXAMPLES[any(kinds), count]
        raise BadInput(f"{command} takes {what}, as in: gradclock {command} {example}")
    for axis, values in list(grid.axes().items())[1:]:
        if len(values) > 1 or "all" in values:
            raise BadInput(f"{command} takes one value of {axis}. For several, use gradclock run.")
    if not (named := bool(grid.method)) and not any(kinds):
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


def is_of_a_trace(settings: Settings) -> bool:
    return [listed.target.is_trace for grid in settings.grids for listed in grid.workload] == [True]


def plan_trace(planner: Planner, settings: Settings) -> Plan:
    """It has no case, as nothing is run."""
    given = sorted(settings.grids[0].given - {"workload"}) + ["debug"] * settings.debug
    for setting in given:
        what = "What follows --" if setting == "argv" else f"{setting}="
        raise BadInput(f"{what} cannot change a trace, which has been recorded. Leave it out.")
    return Plan(settings, (), planner.inventory, {}, {})
