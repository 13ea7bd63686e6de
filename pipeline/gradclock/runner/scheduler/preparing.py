"""Building and checking a factory's cases in the workers of one repeat."""

import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from gradclock.results.outcomes import Role
from gradclock.runner.scheduler.pool import WorkerPool
from gradclock.runner.scheduler.queue import CaseQueue, Dropped
from gradclock.runner.workers.requests import (
    CaseRequest,
    Export,
    Failure,
    Match,
    Prepare,
    Reply,
    Settle,
    Slot,
)


class PreparedCases:
    """`slots` are the cases and controls that `prepare` has made ready for their turns."""

    def __init__(self, pool: WorkerPool, queue: CaseQueue) -> None:
        self.pool, self.queue, self.isolated = pool, queue, queue.comparison.isolated
        self.slots: list[Slot] = []

    def ask(self, request: CaseRequest[Reply], extra_s: float = 0) -> Reply:
        """A failure is entered in the queue, which says what to raise."""
        try:
            return self.pool.copy(request.slot).ask(request, extra_s)
        except Failure as failure:
            raise self.queue.after(failure, request, bool(self.slots)) from None

    def _add(self, slot: Slot) -> None:
        queue, planned = self.queue, slot.planned
        verify = slot.role == Role.CASE and planned.id not in queue.rows
        leader = Slot(queue.part[0], Role.CASE)
        follows = self.isolated and planned is not leader.planned and leader in self.slots
        row = self.ask(
            Prepare(slot, self.pool.sampling, self.pool.folder, verify, self.isolated, follows)
        )
        if verify and follows:
            if (match := self.ask(Match(slot, float64=False))) is None:
                self.ask(Export(leader, float64=True))
                match = self.ask(Match(slot, float64=True))
            assert match is not None
            row.rel_error, row.tolerance = match.rel_error, match.tolerance
            queue.caveats = match.differences + match.gaps + match.notes
        elif verify and self.isolated:
            self.ask(Export(slot, float64=False))
        if verify:
            queue.rows[planned.id] = row
        self.slots.append(slot)

    def prepare(self) -> None:
        """Build each case of the part, and each baseline's control."""
        cases = [Slot(planned, Role.CASE) for planned in self.queue.alive()]

        def controls() -> Iterator[Slot]:  # lazily: the baseline may yet drop out
            yield from (Slot(planned, Role.CONTROL) for planned in self.queue.controlled())

        order: Iterable[Slot] = chain(cases, controls())
        if not self.isolated and all(slot.planned.id in self.queue.rows for slot in cases):
            order = list(order)
            random.Random().shuffle(
                order
            )  # where a model lands in memory changes its speed a little
        for slot in order:
            with suppress(Dropped):
                self._add(slot)
        for slot in self.slots if self.isolated else self.slots[:1]:
            self.ask(Settle(slot))
