"""`compare`: do two targets compute the same, and is the second faster?"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from gradclock.errors import BadInput
from gradclock.results import likeness
from gradclock.results.memory import Outlook
from gradclock.results.records import Run
from gradclock.results.stats import Timings
from gradclock.runner.cases import Target
from gradclock.runner.checkouts import moved
from gradclock.runner.jobs import ends, loops, memory_gate
from gradclock.runner.jobs.job import Job, extend
from gradclock.runner.plan import Plan
from gradclock.runner.progress import say

_GATED_PEAKS = 3


def _origins(plan: Plan) -> dict[str, list[str]]:
    """Each side's files, as seen from here."""
    here = Path.cwd()

    def shown(file: str, target: Target) -> str:
        path = Path(moved(file, *reversed(target.tree)) if target.tree else file)
        return str(path.relative_to(here) if path.is_relative_to(here) else path)

    targets = [planned.target for planned in plan.cases]
    return {s.label: [shown(file, s) for file in plan.workloads[s.label].imports] for s in targets}


def passes(run: Run, limit: float) -> bool:
    before, after = run.rows
    timings = Timings(run.rows, run.samples)
    return before.ok and after.ok and not timings.ratio(after, before).exceeds(1 + limit)


def _measure_scripts(job: Job, run: Run, began: float) -> Mapping[int, Outlook]:
    """Returns what grows in each case, if that was followed."""
    [comparison], journal = job.plan.comparisons, job.open_journal(run)
    sampling = job.plan.settings.sampling
    if checked := journal.read(0) if journal else None:
        done = len({sample.worker for sample in checked.samples})
        say(f"Resuming: the check and {done} of the repeats are already done.")
    else:
        say("Checking that they train alike")
        checked = loops.check(job, comparison)
    save = partial(journal.write, 0, checked) if journal else lambda: None
    save()
    if not checked.likeness:  # the check could not begin
        raise BadInput(f"{checked.rows[1].workload} cannot be compared. {checked.rows[1].reason}")
    [run.meta["check"]] = checked.likeness.values()
    say(likeness.outcome(run.meta["check"]))
    aim = began + sampling.budget
    peaks = 1 if job.plan.settings.max_memory is None else _GATED_PEAKS
    measured = loops.race(job, comparison, checked, sampling, aim, save=save, peaks=peaks)
    run.meta["timed"] = measured.timed
    extend(run, measured)
    return checked.growth


def run_compare(job: Job, began: float) -> Run:
    """Check and time both sides. The budget counts from `began`."""
    run, limit = job.begin("compare"), job.plan.settings.max_slowdown
    run.meta.update({"max_slowdown": limit, "imports": {}})
    if job.plan.cases[0].target.is_script:
        growth = _measure_scripts(job, run, began)
    else:
        run.meta["imports"] = _origins(job.plan)
        job.measure(run)
        growth = {row.case: Outlook([], 0, 0) for row in run.rows}
    run.meta["passed"] = passes(run, limit)
    if (most := job.plan.settings.max_memory) is not None:
        is_open = run.meta["passed"] and job.plan.cases[0].target.is_script
        memory_gate.hold(run, growth, most, ends.reach(job, run.rows, most) if is_open else ())
    if run.meta["passed"] and "check" in run.meta and run.meta["check"]["unchecked"]:
        run.meta.update({"passed": False, "unchecked": True})
    return run
