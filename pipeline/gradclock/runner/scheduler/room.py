"""Whether the copies of a loop fit on their device side by side, or must each run alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gradclock.results.outcomes import Status
from gradclock.runner.cases import Target
from gradclock.runner.scheduler.beats import Rhythm
from gradclock.runner.scheduler.pool import Copy, ask_together
from gradclock.runner.scheduler.queue import Retry
from gradclock.runner.workers.requests import Begun, Failure, Request

ALONE = (
    "The copies did not fit in memory side by side, so each ran alone, in a fresh process. A drift "
    "in the machine's speed then counts more, as the intervals show."
)


class NoRoom(Retry):
    """The copies must start again, one at a time."""


@dataclass
class Room:
    """What one job has learnt."""

    has_accelerator: bool = False
    copies: float | None = None  # that fit, once one has been seen
    in_turn: bool = False  # whether they start so, as their threads would only fight for cores
    rhythms: dict[Target, Rhythm] = field(default_factory=dict)  # of the loops compared so far

    def holds(self, count: int) -> bool:
        return self.copies is None or count <= max(1, self.copies)

    def require_for(self, failure: Failure, count: int) -> None:
        """Raises `NoRoom` if the other copies may be why one of so many failed."""
        if self.has_accelerator and failure.status == Status.OUT_OF_MEMORY and count > 1:
            self.copies = min(self.copies or math.inf, count - 1)
            raise NoRoom

    def begin(
        self, copies: Sequence[Copy], request_for: Callable[[Copy], Request[Begun]], count: int
    ) -> list[tuple[Copy, Begun | Failure]]:
        """Start some of `count` copies. The job's first starts alone, and tells how many fit."""
        started: list[tuple[Copy, Begun | Failure]] = []
        if self.has_accelerator and self.copies is None and copies:
            started += ask_together(copies[:1], request_for)
            if isinstance(first := started[0][1], Begun):
                self.copies = 1 + first.room
            if not self.holds(count):
                raise NoRoom
        started += ask_together(copies[len(started) :], request_for, self.in_turn)
        for _, begun in started:
            if isinstance(begun, Failure):
                self.require_for(begun, count)
        return started
