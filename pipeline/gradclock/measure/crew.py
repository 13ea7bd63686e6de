"""The processes of one repeat: a worker that the cases share, or one for each."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path

from gradclock import host
from gradclock.core.cases import Sampling
from gradclock.core.outcomes import Role
from gradclock.measure.recovery import Dropped, Roster
from gradclock.workers import requests
from gradclock.workers.processes import Parent, Worker, Zygote
from gradclock.workers.requests import (
    CaseRequest,
    Export,
    Failure,
    Match,
    Preload,
    Prepare,
    Settle,
    Slot,
)


class Crew(ExitStack):
    def __init__(self, parent: Zygote, roster: Roster, sampling: Sampling, scratch: Path) -> None:
        super().__init__()
        self.parent, self.roster, self.sampling, self.scratch = parent, roster, sampling, scratch
        self.isolated, self.random = roster.comparison.isolated, random.Random()
        self.slots: list[Slot] = []
        self._workers: dict[object, Worker] = {}

    def _worker(self, slot: Slot) -> Worker:
        if (key := self.isolated and slot.key) not in self._workers:
            self._workers[key] = self.enter_context(Worker(self._parent_for(slot), self.sampling))
        return self._workers[key]

    def _parent_for(self, slot: Slot) -> Parent:
        sharing = [slot.planned] if self.isolated else self.roster.comparison.cases
        calls = {(c.source, c.case.batch_size, c.case.args) for c in sharing}
        if len(calls) == 1:
            with suppress(Failure):  # it will be that case's own
                return self.parent.for_factory(Preload.of(sharing[0]), self.sampling)
        return self.parent

    def ask(self, request: CaseRequest[requests.Reply], extra_s: float = 0) -> requests.Reply:
        worker = self._worker(request.slot)
        if self.isolated:
            worker.pause(False)
        try:
            return worker.ask(request, extra_s)
        except Failure as failure:
            raise self.roster.after(failure, request, bool(self.slots)) from None
        finally:
            if self.isolated:
                worker.pause(True)

    def _add(self, slot: Slot) -> None:
        roster, planned = self.roster, slot.planned
        verify = slot.role == Role.CASE and planned.id not in roster.rows
        leader = Slot(roster.part[0], Role.CASE)
        follows = self.isolated and planned is not leader.planned and leader in self.slots
        row = self.ask(Prepare(slot, self.sampling, self.scratch, verify, self.isolated, follows))
        if verify and follows:
            if (match := self.ask(Match(slot, float64=False))) is None:
                self.ask(Export(leader, float64=True))
                match = self.ask(Match(slot, float64=True))
            assert match is not None
            row.rel_error, row.tolerance = match.rel_error, match.tolerance
            roster.caveats = match.differences + match.gaps + match.notes
        elif verify and self.isolated:
            self.ask(Export(slot, float64=False))
        if verify:
            roster.rows[planned.id] = row
        self.slots.append(slot)

    def assemble(self) -> None:
        """Build each case of the part, and each baseline's control."""
        cases = [Slot(planned, Role.CASE) for planned in self.roster.alive()]

        def controls() -> Iterator[Slot]:  # lazily: the baseline may yet drop out
            yield from (Slot(planned, Role.CONTROL) for planned in self.roster.controlled())

        order: Iterable[Slot] = chain(cases, controls())
        if not self.isolated and all(slot.planned.id in self.roster.rows for slot in cases):
            order = list(order)
            self.random.shuffle(order)  # where a model lands in memory changes its speed a little
        for slot in order:
            with suppress(Dropped):
                self._add(slot)
        for slot in self.slots if self.isolated else self.slots[:1]:
            self.ask(Settle(slot))

    @contextmanager
    def watching_cores(self) -> Iterator[None]:
        before = {worker.pid: host.core_times(worker.pid) for worker in self._workers.values()}
        yield
        threads = max(slot.planned.case.threads for slot in self.slots)
        for pid, times in before.items():
            if threads > 1 and (host.was_crowded(pid, times) or threads > host.usable_cores()):
                self.roster.warn(
                    f"{threads} threads had to fight for cores, which can make small operations "
                    "many times slower. Stop other work, or use threads=1."
                )
