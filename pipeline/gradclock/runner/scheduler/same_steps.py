"""Turns of loops that train alike, which are all timed over the same steps."""

import math
from collections.abc import Mapping, Sequence

from gradclock.results.likeness import TrainingMatch
from gradclock.results.outcomes import Role
from gradclock.results.records import Row, Sample
from gradclock.results.run_record import Span
from gradclock.runner.cases import PlannedCase
from gradclock.runner.scheduler import beats
from gradclock.runner.scheduler.pool import Copy
from gradclock.runner.scheduler.steps import StepTurns, first_row
from gradclock.runner.workers.requests import Begun, Failure

_MOST_ROUNDS = 3  # of the longest, for a round that all cases share


class SameStepTurns(StepTurns):
    """Loops that were checked against the first. All are timed over the same steps of training."""

    least_cases = 2

    def resume(
        self, rows: Sequence[Row], likeness: Mapping[int, TrainingMatch], earlier: Sequence[Sample]
    ) -> None:
        """Take what the check found, and the blocks of an interrupted run."""
        self.likeness = likeness
        periods = sorted({period for like in likeness.values() for period in like["periods"]})
        first = [s for s in earlier if s.worker == earlier[0].worker and s.role == Role.CONTROL]
        for row in rows:
            self.queue.rows[row.case], self.periods[row.case] = row, periods
            if not row.ok:
                self.queue.failures[row.case] = Failure(row.status, row.reason)
            if blocks := [sample.calls for sample in first if sample.round >= 0]:
                self.blocks[row.case] = blocks
        for planned in self.queue.comparison.cases:
            if planned.target in self.room.rhythms:
                self.rhythms[planned.id] = self.room.rhythms[planned.target]

    def _scout(self, copy: Copy) -> None:
        super()._scout(copy)
        if copy.planned.id in self.rhythms:
            self.room.rhythms[copy.planned.target] = self.rhythms[copy.planned.id]

    def _note(self, planned: PlannedCase, begun: Begun) -> None:
        row, seen = self.queue.rows[planned.id], first_row(planned, begun)
        row.batch_size, row.samples_per_call = seen.batch_size, seen.samples_per_call
        row.first_call_s = row.first_call_s or seen.first_call_s
        if planned.id == self.queue.part[0].id:  # those that never ran take the original's batch
            for failed in (other for other in self.queue.rows.values() if not other.ok):
                failed.batch_size = row.batch_size

    def _fail(self, copy: Copy, failure: Failure) -> None:
        self.queue.failures[copy.planned.id] = copy.failure_of_edit(failure)

    def _plan_blocks(self, warm_up: Sequence[Sample]) -> None:
        first = self.queue.part[0].id
        super()._plan_blocks([sample for sample in warm_up if sample.case == first])
        if first in self.blocks:
            self.blocks = {planned.id: self.blocks[first] for planned in self.queue.part}

    def _workers(self, case: int) -> int:
        return max(begun.workers for begun in self.begun.values())

    def _fits(self, steps: int) -> bool:
        """Whether so many can be timed whole before the script ends, after its warm-up."""
        lengths = (like.get("all_steps") for like in self.likeness.values())
        return 2 * steps <= min(filter(None, lengths), default=math.inf)

    def _rounds(self, case: int) -> list[int]:
        return list(filter(self._fits, super()._rounds(case)))

    def _or_an_epoch(self, case: int, beat: int) -> int:
        """An epoch of like length wins, if the script is too short for whole runs of both."""
        near = [p for p in self.periods.get(case, ()) if p <= _MOST_ROUNDS * beat and self._fits(p)]
        epoch = max(near, default=1)
        return beat if self._fits(math.lcm(beat, epoch)) or not near else epoch

    def _beat(self, case: int) -> int:
        """One for all the cases, in the steps of the first. It is the one that suits them best."""
        rhythms = {each: rhythm for each, rhythm in self.rhythms.items() if rhythm.round}
        rounds = {math.ceil(r.round / self._step_ratio(each)) for each, r in rhythms.items()}
        each_s = [r.times.mean() * self._step_ratio(c) for c, r in self.rhythms.items()]
        most = _MOST_ROUNDS * beats.ROUND_SHARE * self.sampling.budget / max(each_s, default=1)
        rounds = {steps for steps in rounds if steps <= most}  # a quick case may find a long one
        rounds = set(filter(self._fits, (self._or_an_epoch(case, steps) for steps in rounds)))
        common = math.lcm(*rounds)
        if common <= min(most, _MOST_ROUNDS * max(rounds, default=0)) and self._fits(common):
            return common

        def doubt(steps: int) -> float:
            return sum(r.doubt(round(steps * self._step_ratio(c))) for c, r in rhythms.items())

        return min(rounds, key=doubt, default=0)

    def _step_ratio(self, case: int) -> float:
        return self.likeness[case]["step_ratio"] if case in self.likeness else 1.0

    def span(self, samples: Sequence[Sample]) -> Span:
        """The steps that each repeat timed."""
        first = self.queue.comparison.cases[0].id
        steps = sum(
            s.calls for s in samples if s.worker == samples[0].worker and s.role == Role.CONTROL
        )
        is_whole = steps == sum(self.blocks.get(first, ()))
        return Span(steps=steps, period=self.period(first) if is_whole else 0)
