"""Running both sides of a comparison to their ends, as that is where memory may peak."""

from collections.abc import Sequence

from gradclock.errors import BadInput
from gradclock.results.records import Row
from gradclock.runner.cases import PlannedCase
from gradclock.runner.jobs.job import Job
from gradclock.runner.progress import say
from gradclock.runner.scratch import scratch_folder
from gradclock.runner.workers.processes import OutOfMemory
from gradclock.runner.workers.requests import Rushed, RushToEnd

OUT_OF_MEMORY = "it ran out of memory"
_SHARE = 0.3  # of the budget, for one run
_REPEATS = 3  # at most. The least peak counts, as an allocator's slack varies.
_SLACK = 0.4  # by which one run's peak may be too high


def _rush(job: Job, planned: PlannedCase, skips: bool) -> Rushed:
    seconds = _SHARE * job.plan.settings.sampling.budget
    with scratch_folder() as scratch:
        try:
            return job.ask(planned, RushToEnd(planned, scratch / "rush", seconds, skips), False)
        except OutOfMemory:
            return Rushed(0, OUT_OF_MEMORY)
        except BadInput as error:
            return Rushed(0, str(error).splitlines()[0])


def _is_close(rows: Sequence[Row], ends: Sequence[Rushed], most: float) -> bool:
    """Whether the slack in these peaks could decide the gate."""
    timed = [row.peak_bytes or 0 for row in rows]
    before, after = peaks = [max(each, end.nbytes) for each, end in zip(timed, ends, strict=True)]
    if peaks == timed or any(end.shortfall for end in ends):
        return False
    return most / 2 < abs(after / before - 1) < most + _SLACK


def reach(job: Job, rows: Sequence[Row], most: float) -> list[Rushed]:
    """For each side. A script that fails after a skip gets a run with none."""
    say("Running each to its end, for its peak of memory")
    cases, skips = job.plan.cases, True
    ends = [_rush(job, planned, skips) for planned in cases]
    if any(end.needs_every_step for end in ends):
        skips = False
        ends = [_rush(job, planned, skips) for planned in cases]
    for _ in range(_REPEATS - 1):
        if _is_close(rows, ends, most):
            again = [_rush(job, planned, skips) for planned in cases]
            pairs = zip(ends, again, strict=True)
            ends = [min(pair, key=lambda end: (bool(end.shortfall), end.nbytes)) for pair in pairs]
    return ends
