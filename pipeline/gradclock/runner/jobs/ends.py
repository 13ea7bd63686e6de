"""Running both sides of a comparison to their ends, as that is where memory may peak."""

from collections.abc import Sequence

from gradclock.errors import BadInput
from gradclock.results.records import Row
from gradclock.runner.cases import PlannedCase
from gradclock.runner.jobs.job import Job
from gradclock.runner.progress import say
from gradclock.runner.scratch import scratch_folder
from gradclock.runner.training.messages import Pace, Rushed
from gradclock.runner.workers.processes import OutOfMemory
from gradclock.runner.workers.requests import RushToEnd

OUT_OF_MEMORY = "it ran out of memory"
_SHARE = 0.3  # of the budget, for one run
_REPEATS = 3  # at most. The least peak counts, as an allocator's slack varies.
_SLACK = 0.4  # by which one run's peak may be too high


def _rush(job: Job, planned: PlannedCase, seconds: float, pace: Pace) -> Rushed:
    with scratch_folder() as scratch:
        try:
            return job.ask(planned, RushToEnd(planned, scratch / "rush", seconds, pace), False)
        except OutOfMemory:
            return Rushed(0, OUT_OF_MEMORY)
        except BadInput as error:
            return Rushed(0, str(error).splitlines()[0])


def _slowest_pace(rows: Sequence[Row], ends: Sequence[Rushed], seconds: float) -> Pace:
    """The one that skips least and should still fit, going by runs that skipped all they could."""
    if any(end.needs_every_step for end in ends):
        return Pace.EVERY_STEP
    if any(end.shortfall for end in ends) or not any(end.skipped for end in ends):
        return Pace.FINISHING
    steps_s = max(end.skipped * (row.median_s or 0) for row, end in zip(rows, ends, strict=True))
    epochs_s = max(end.seconds + end.skipped_epochs_s for end in ends)
    if epochs_s + steps_s < seconds:
        return Pace.EVERY_STEP
    has_skipped_epochs = any(end.skipped_epochs_s for end in ends)
    return Pace.SKIPPING if has_skipped_epochs and epochs_s < seconds else Pace.FINISHING


def _is_close(rows: Sequence[Row], ends: Sequence[Rushed], most: float) -> bool:
    """Whether the slack in these peaks could decide the gate."""
    timed = [row.peak_bytes or 0 for row in rows]
    before, after = peaks = [max(each, end.nbytes) for each, end in zip(timed, ends, strict=True)]
    if peaks == timed or any(end.shortfall for end in ends):
        return False
    return most / 2 < abs(after / before - 1) < most + _SLACK


def reach(job: Job, rows: Sequence[Row], most: float) -> list[Rushed]:
    """For each side."""
    seconds, pace = _SHARE * job.plan.settings.sampling.budget, Pace.FINISHING

    def both(pace: Pace) -> list[Rushed]:
        return [_rush(job, planned, seconds, pace) for planned in job.plan.cases]

    say("Running each to its end, for its peak of memory")
    ends = both(pace)
    if (slower := _slowest_pace(rows, ends, seconds)) != pace:
        fuller = both(slower)
        if not fuller[0].shortfall and fuller[1].shortfall in ("", OUT_OF_MEMORY):
            ends, pace = fuller, slower
    for _ in range(_REPEATS - 1):
        if _is_close(rows, ends, most):
            pairs = zip(ends, both(pace), strict=True)
            ends = [min(pair, key=lambda end: (bool(end.shortfall), end.nbytes)) for pair in pairs]
    return ends
