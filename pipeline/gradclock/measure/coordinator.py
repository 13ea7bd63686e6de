"""Timing a comparison, crew after crew. No user code runs here, so any failure has a known case."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gradclock.core.cases import Comparison, Sampling
from gradclock.core.outcomes import Role
from gradclock.measure.crew import Crew
from gradclock.measure.recovery import Again, Died, Roster
from gradclock.measure.schedule import Schedule
from gradclock.results.journal import Measured
from gradclock.results.records import SUSTAINED, WORKS_AHEAD, Sample
from gradclock.scratch import scratch_folder
from gradclock.workers.processes import Zygote
from gradclock.workers.requests import Finish


class Coordinator:
    def __init__(
        self,
        parent: Zygote,
        comparison: Comparison,
        sampling: Sampling,
        advance: Callable[[], None],
    ) -> None:
        self.parent, self.comparison, self.sampling = parent, comparison, sampling
        self.advance, self.roster, self.schedule = advance, Roster(comparison), Schedule(sampling)

    def run(self) -> Measured:
        roster, samples = self.roster, []
        number = 1000 * self.comparison.id  # unique in the job, as a ratio pairs on it
        with scratch_folder() as scratch:
            self.scratch = scratch
            while roster.next_part():
                samples += self._one_part(number)
                number += self.sampling.workers
        rows = [
            replace(roster.row(c), comparison=self.comparison.id) for c in self.comparison.cases
        ]
        samples = [sample for sample in samples if sample.case not in roster.failures]
        return Measured(rows, samples, list(roster.warnings), roster.caveats)

    def _one_part(self, number: int) -> list[Sample]:
        roster, repeats = self.roster, list[list[Sample]]()
        while len(repeats) < self.sampling.workers and roster.alive():
            try:
                repeats.append(self._one_repeat(self.schedule, number + len(repeats), len(repeats)))
                self.advance()
            except Died as death:
                alone = partial(self._one_repeat, Schedule(self.sampling), 0, 0)
                roster.find_the_culprit(death.suspect, alone)
            except Again:
                pass
            controls = {s.case for first in repeats[:1] for s in first if s.role == Role.CONTROL}
            if any(planned.id not in controls for planned in roster.controlled()):
                repeats = []  # a new baseline needs a control in every worker
        uneven = [planned for planned in roster.alive() if planned.id in self.schedule.uneven]
        for case in (planned.case for planned in uneven):
            roster.warn(
                f"{case.workload}: {case.method} pays a cost only every few calls, so the times "
                "beside it are means over calls in a row, as a training run would pay them."
            )
        ahead = [c for c in roster.alive() if WORKS_AHEAD in roster.rows[c.id].note]
        beside = {c.id for c in roster.part if c.group in {p.group for p in uneven + ahead}}
        return [s for each in repeats for s in each if s.phase != SUSTAINED or s.case in beside]

    def _one_repeat(self, schedule: Schedule, number: int, index: int) -> list[Sample]:
        with Crew(self.parent, self.roster, self.sampling, self.scratch) as crew:
            crew.assemble()
            samples = schedule.run(crew, number, first=index == 0) if crew.slots else []
            for slot in (slot for slot in crew.slots if slot.role == Role.CASE):
                if crew.ask(Finish(slot, verify=index in (0, self.sampling.workers - 1))):
                    self.roster.warn(
                        f"{slot.planned.case.workload}: {slot.planned.case.method} recompiled as "
                        "it was timed, so its time includes compiling. Try `gradclock explain`."
                    )
        return samples
