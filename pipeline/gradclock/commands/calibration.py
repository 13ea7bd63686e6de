"""`gradclock check`: timing work whose true ratios are known."""

import math
from pathlib import Path
from typing import Any

from gradclock.commands.dispatch import execute
from gradclock.errors import counted
from gradclock.report import units
from gradclock.results.outcomes import Verdict
from gradclock.results.records import Run
from gradclock.results.stats import SAME_WITHIN, Ratio, Timings
from gradclock.runner.cases import Target
from gradclock.sweeps.config import settings

WORK = Target("calibration", "gradclock.sweeps.models.calibration", "repeated")
LARGER = 1.1


def run_check(config: dict[str, Any], command: str) -> Run:
    """Three cases: ten gradients a call, the same again, and eleven."""
    grid = {"workload": WORK, "method": "repeat"}
    grids = [grid | {"args": args} for args in ({}, {"repeats": 10}, {"repeats": 11})]
    own = {"study": {"name": "check", "grids": grids}, "tracking": False}
    checked = settings.read(config | own | {"device": config["device"] or "cpu"})
    return execute("run", checked, command, Path(config["out"]) if config["out"] else None)


def ratios(run: Run) -> tuple[Ratio, Ratio]:
    """Of the identical work, and of the larger, to the baseline."""
    timings = Timings(run.rows, run.samples)
    baseline, same, larger = run.rows[:3]
    return timings.ratio(same, baseline), timings.ratio(larger, baseline)


def describe_check(run: Run) -> str:
    if failed := [row for row in run.rows if not row.ok]:
        return f"The check could not run: {failed[0].reason}"
    same, larger = ratios(run)
    doubt = [math.log(r.value / r.sure_low) + r.noise for r in (same, larger)]
    smallest = max(math.expm1(max(doubt)), abs(same.value - 1), SAME_WITHIN)
    trusted = (
        same.verdict in (Verdict.SAME, Verdict.UNCLEAR)
        and larger.verdict == Verdict.SLOWER
        and smallest < LARGER - 1
    )
    row = run.rows[0]
    lines = [
        f"On {row.device} with {counted(row.threads, 'thread')}:",
        f"  identical work    {units.ratio(same)}: {same.verdict}",
        f"  10% more work     {units.ratio(larger)}: {larger.verdict}",
        f"The smallest difference that this machine resolves is about {smallest:.0%}.",
        "It can be trusted with a difference of 10%."
        if trusted
        else "Quieten it, or try threads=1, more seconds= or workers=.",
        *(f"Warning: {warning}" for warning in run.meta["warnings"]),
    ]
    return "\n".join(lines)
