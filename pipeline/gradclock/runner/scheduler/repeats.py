"""The scheduler. No user code runs in its process, so any failure has a known case."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from gradclock.results.journal import Measured
from gradclock.results.outcomes import Role, Status
from gradclock.results.records import Sample
from gradclock.runner.cases import Sampling
from gradclock.runner.scheduler.pool import WorkerPool
from gradclock.runner.scheduler.queue import CaseQueue, Died, Retry
from gradclock.runner.scratch import scratch_folder
from gradclock.runner.workers.processes import Zygote
from gradclock.runner.workers.requests import Failure

LEAST_REPEATS = 3
OUT_OF_BUDGET = "It did not fit in the budget. Raise budget=."


class Turns:
    """How the cases of one repeat take turns. It lasts through a comparison."""

    least_cases = 1  # with fewer left, there is nothing to time

    def __init__(self, queue: CaseQueue, sampling: Sampling) -> None:
        self.queue, self.sampling = queue, sampling

    def repeat(self, pool: WorkerPool, number: int, index: int) -> list[Sample]:
        """Time the part's cases in these fresh workers. The samples carry the `number`."""
        raise NotImplementedError

    def kept(self, samples: list[Sample]) -> list[Sample]:
        """A part's samples as they are stored, once all its repeats are known."""
        raise NotImplementedError


@dataclass
class Scheduler:
    """Times a comparison, repeat after repeat, each in fresh workers and beside a control."""

    zygote: Zygote
    turns: Turns
    on_repeat: Callable[[list[Sample], int], None]  # gets the part's samples, and the repeats due
    aim: float = math.inf  # when to end, unless that leaves too few repeats
    deadline: float = math.inf

    def run(self, earlier: Sequence[Sample] = ()) -> Measured:
        """It goes on from the `earlier` samples of an interrupted run."""
        queue, samples = self.turns.queue, []
        comparison = queue.comparison
        number = 1000 * comparison.id  # unique in the job, as a ratio pairs on it
        with scratch_folder() as scratch:
            while queue.next_part():
                samples += self.turns.kept(self._one_part(scratch, number, earlier))
                number, earlier = number + self.turns.sampling.workers, ()
        self._skip_untimed(samples)
        rows = [replace(queue.row(c), comparison=comparison.id) for c in comparison.cases]
        samples = [sample for sample in samples if sample.case not in queue.failures]
        return Measured(rows, samples, list(queue.warnings), queue.caveats)

    def _one_part(self, scratch: Path, number: int, earlier: Sequence[Sample]) -> list[Sample]:
        turns, queue, wanted = self.turns, self.turns.queue, self.turns.sampling.workers
        repeats = [list(some) for _, some in groupby(earlier, lambda sample: sample.worker)]
        planned_for = 0  # so many cases. Once one is dropped, more repeats may fit.
        while len(repeats) < wanted and len(queue.alive()) >= turns.least_cases:
            began, index, cases = time.monotonic(), len(repeats), len(queue.alive())
            try:
                repeats.append(self._one_repeat(turns, scratch, number + index, index))
            except TimeoutError:
                break
            except Died as death:
                fresh = type(turns)(queue, turns.sampling)
                queue.find_the_culprit(death.suspect, partial(self._one_repeat, fresh, scratch))
            except Retry:
                pass
            else:
                # By the time alone, and never by an interval. The first repeat may also compile.
                if cases != planned_for or index == 1:
                    fit = (self.aim - time.monotonic()) / (1.1 * (time.monotonic() - began))
                    most = turns.sampling.workers
                    wanted, planned_for = int(min(most, max(LEAST_REPEATS, index + 1 + fit))), cases
                self.on_repeat([sample for each in repeats for sample in each], wanted)
            controls = {s.case for first in repeats[:1] for s in first if s.role == Role.CONTROL}
            if any(planned.id not in controls for planned in queue.controlled()):
                repeats = []  # a new baseline needs a control in every worker
        return [sample for each in repeats for sample in each]

    def _one_repeat(
        self, turns: Turns, scratch: Path, number: int = 0, index: int = 0
    ) -> list[Sample]:
        comparison = turns.queue.comparison
        with WorkerPool(self.zygote, comparison, turns.sampling, scratch, self.deadline) as pool:
            return turns.repeat(pool, number, index)

    def _skip_untimed(self, samples: Sequence[Sample]) -> None:
        queue = self.turns.queue
        alive = queue.alive(queue.comparison.cases)
        has_rivals = len(alive) >= self.turns.least_cases
        reason = OUT_OF_BUDGET if has_rivals else "No other case was left to time it against."
        for planned in alive:
            if len({sample.worker for sample in samples if sample.case == planned.id}) < 2:
                queue.failures[planned.id] = Failure(Status.SKIPPED, reason)
