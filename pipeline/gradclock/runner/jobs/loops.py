"""Checking loops against the first of them, and timing those that train alike."""

import math
from collections.abc import Callable, Mapping

from gradclock.results import likeness
from gradclock.results.journal import Measured
from gradclock.results.outcomes import Status
from gradclock.results.records import Sample
from gradclock.runner.cases import Comparison, Sampling, Target
from gradclock.runner.code import require_unchanged
from gradclock.runner.jobs.job import Job
from gradclock.runner.progress import say
from gradclock.runner.scheduler.queue import CaseQueue
from gradclock.runner.scheduler.same_steps import SameStepTurns
from gradclock.runner.training import lockstep
from gradclock.runner.training.attempts import LEAST_UPDATES, Paces
from gradclock.runner.training.messages import Pace
from gradclock.runner.workers.requests import Failure

_CHECK_SHARE = 0.06  # of the budget
_CONFIRMING_SHARE = 0.6  # for running every step up to a difference that a skip may have caused
_TO_THE_END = 5  # times the check's seconds, that an edit by hand gets for reaching the end
BRIEF_UPDATES = 3
_FACTORY_S = 2.0  # its steps are all alike, so a few of them and an epoch's end are enough


def check_seconds(sampling: Sampling, is_script: bool) -> float:
    """That a check aims for, once its copies have started."""
    return _CHECK_SHARE * sampling.budget if is_script else _FACTORY_S


def _paces(job: Job, target: Target, is_brief: bool, is_by_hand: bool) -> Paces:
    """A user's edit is taken to the script's end even where a slow machine makes that late."""
    paces = dict(lockstep.PACES)
    if is_brief or not (target.is_script or job.plan.workloads[target.label].has_loader):
        return {Pace.EVERY_STEP: paces[Pace.EVERY_STEP]}
    share, most = paces.pop(Pace.FINISHING)
    if target.is_script:
        paces[Pace.FINISHING] = share * (_TO_THE_END if is_by_hand else 1), most
    return paces


def check(
    job: Job, comparison: Comparison, deadline: float = math.inf, is_brief: bool = False
) -> Measured:
    """A row for each case, and how each one after the first trains beside that.

    One that `is_brief` takes only the first steps. It serves to choose, and a whole one to prove.
    """
    sampling, cases = job.plan.settings.sampling, comparison.cases
    is_by_hand = not cases[-1].target.edit.names  # and not one of `tune`'s many edits
    contest = lockstep.Lockstep(
        job.zygote,
        comparison,
        sampling,
        _paces(job, cases[0].target, is_brief, is_by_hand),
        check_seconds(sampling, cases[0].target.is_script),
        deadline,
        most_s=_CONFIRMING_SHARE * sampling.budget * is_by_hand,
        room=job.room,
        least_updates=BRIEF_UPDATES if is_brief else LEAST_UPDATES,
    )
    with job.exclusive(cases):
        rows, found = contest.run()
    require_unchanged(job.plan.code)
    for planned, row in zip(cases, rows, strict=True):
        if like := found.get(row.case):
            edit = planned.target.edit  # one that rounds otherwise is timed, to be listed apart
            is_choice = edit.names and (like["only_precision"] or not edit.keeps_result)
            if like["difference"] and not is_choice:
                row.status, row.reason = Status.WRONG, likeness.outcome(like)
            elif not like["unchecked"]:
                row.rel_error = like["error"]
    return Measured(rows, likeness=found)


def race(
    job: Job,
    comparison: Comparison,
    checked: Measured,
    sampling: Sampling,
    aim: float = math.inf,
    deadline: float = math.inf,
    save: Callable[[], None] = lambda: None,
    peaks: int = 1,
    losers: Callable[[list[Sample]], Mapping[int, str]] = lambda samples: {},
) -> Measured:
    """Time the cases that were `checked`. After each repeat, that has its samples and is saved.

    The cases that `losers` then names, each with the reason, are timed no further.
    """

    def on_repeat(samples: list[Sample], wanted: int) -> None:
        checked.samples = samples
        save()
        for case, reason in losers(samples).items():
            turns.queue.failures.setdefault(case, Failure(Status.SKIPPED, reason))
        say(f"  {len({sample.worker for sample in samples})} of {wanted} repeats")

    turns = SameStepTurns(CaseQueue(comparison), sampling, job.room)
    turns.peaks_wanted, turns.growth = peaks, checked.growth
    turns.resume(checked.rows, checked.likeness, checked.samples)
    measured = job.time(turns, on_repeat, checked.samples, aim, deadline)
    measured.likeness, measured.timed = checked.likeness, turns.span(measured.samples)
    return measured
