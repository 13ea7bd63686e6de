"""Which cases are still to be timed, and what a failure does to them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gradclock.results.axes import AXES
from gradclock.results.outcomes import Role, Status
from gradclock.results.records import Row
from gradclock.runner.cases import Comparison, PlannedCase
from gradclock.runner.workers.requests import CaseRequest, Failure, Prepare, Slot


class Retry(Exception):
    """The worker is spoilt. Its samples are dropped, and a fresh one takes its place."""


class Died(Retry):
    """The worker died in this case's turn."""

    def __init__(self, suspect: PlannedCase) -> None:
        self.suspect = suspect


class Dropped(Exception):
    """A case failed before it could affect any other."""


class CaseQueue:
    """The cases of a comparison, and how each stands. Too many for memory are timed in parts."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.failures = {c.id: Failure(Status.SKIPPED, c.skip) for c in comparison.cases if c.skip}
        self.rows: dict[int, Row] = {}  # of the cases that passed their first check
        self.warnings: dict[str, None] = {}
        self.caveats: list[str] = []
        self.uncontrolled: set[int] = set()
        self.part: list[PlannedCase] = []
        self._later = list(comparison.cases)
        self._repeated: set[int] = set()  # baselines that an earlier part has timed

    def warn(self, text: str) -> None:
        self.warnings[text] = None

    def alive(self, cases: Iterable[PlannedCase] | None = None) -> list[PlannedCase]:
        return [c for c in (self.part if cases is None else cases) if c.id not in self.failures]

    def baselines(self, cases: Iterable[PlannedCase] | None = None) -> list[PlannedCase]:
        first: dict[int, PlannedCase] = {}
        for planned in self.alive(cases):
            first.setdefault(planned.group, planned)
        return list(first.values())

    def controlled(self) -> list[PlannedCase]:
        return [planned for planned in self.baselines() if planned.id not in self.uncontrolled]

    def next_part(self) -> bool:
        groups = {planned.group for planned in self._later}
        timed = [c for c in self.baselines(self.comparison.cases) if c not in self._later]
        has_more = bool(self.alive(self._later))
        self.part, self._later = [c for c in timed if c.group in groups] + self._later, []
        self._repeated = {planned.id for planned in timed}
        return has_more

    def row(self, planned: PlannedCase) -> Row:
        if failure := self.failures.get(planned.id):
            told = failure.status in (Status.UNSUPPORTED, Status.SKIPPED, Status.WRONG)
            seen = self.rows.get(planned.id, planned.row())  # a script chooses its own device
            axes = {axis: seen[axis] for axis in AXES}
            row = replace(planned.row(), **axes, status=failure.status, reason=failure.reason)
            return row if told else replace(row, note=failure.details)
        return self.rows[planned.id]

    def after(self, failure: Failure, request: CaseRequest[Any], has_company: bool) -> Exception:
        """Record a failure, and return what is to happen next."""
        planned, role = request.slot
        if failure.status == Status.OUT_OF_MEMORY and has_company and self.make_room(request.slot):
            return Retry()
        self.failures[planned.id] = failure
        if failure.status == Status.CRASHED and failure.fatal and not self.comparison.isolated:
            return Died(planned)
        clean = failure.status in (Status.UNSUPPORTED, Status.SKIPPED) and planned.on_cpu
        return (
            Dropped() if clean and isinstance(request, Prepare) and role == Role.CASE else Retry()
        )

    def find_the_culprit(self, suspect: PlannedCase, try_part: Callable[[], object]) -> None:
        """Try each case alone, as a thread of one can kill the worker in another's turn."""
        if not (others := self.alive()):
            return
        part, charge = self.part, self.failures.pop(suspect.id)
        for planned in (suspect, *others):
            self.part = [planned]
            with suppress(Retry):
                try_part()
            if planned.id in self.failures:
                break
        else:
            self.failures[suspect.id] = charge
        self.part = part

    def make_room(self, slot: Slot) -> bool:
        """Put cases off to a later part, if it is their company that takes the memory."""
        baselines = self.baselines()
        others = [planned for planned in self.alive() if planned not in baselines]
        if self.comparison.isolated or (len(others) < 2 and len(baselines) < 2):
            if slot.role == Role.CONTROL:
                self.uncontrolled.add(slot.planned.id)
                self.warn(f"{slot.planned.case.workload}: no memory was left for a control.")
            return slot.role == Role.CONTROL
        if len(baselines) > 1:
            groups = {planned.group for planned in baselines[len(baselines) // 2 :]}
            moved = [c for c in self.part if c.group in groups and c.id not in self._repeated]
            self.part = [c for c in self.part if c.group not in groups]
        else:
            moved = others[len(others) // 2 :]
            self.part = [planned for planned in self.part if planned not in moved]
        self._later = sorted(moved + self._later, key=lambda planned: planned.id)
        return True
