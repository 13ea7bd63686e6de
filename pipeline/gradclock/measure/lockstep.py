"""Running the check that loops train alike: the original leads, and the others follow in turn."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gradclock.core.cases import Sampling
from gradclock.core.outcomes import Role, Status
from gradclock.core.training import Difference, Led, Likeness, Pace, Strictness
from gradclock.errors import BadInput
from gradclock.measure.copies import (
    OUT_OF_BUDGET,
    Copy,
    Entry,
    begin_together,
    copies_of,
    note_failure,
)
from gradclock.results.records import Row
from gradclock.verify.training import verdict
from gradclock.verify.training.verdict import CONFIRMING, Trail
from gradclock.workers.processes import Zygote
from gradclock.workers.requests import BeginCheck, Begun, Failure, Follow, Lead

LEAST_UPDATES = 8
LEAST_EPOCHS = 2
# For each pace: the share of the time by which it ends, and the most updates that it takes.
PACES = {Pace.EVERY_STEP: (0.4, 1100), Pace.SKIPPING: (0.75, 400), Pace.FINISHING: (1.0, 200)}
_LEAST_HURRIED = 24  # updates at a skipping pace, which suffice for its stops and two epochs' ends
_STRETCH_S = 0.5
_OVERDUE = 1.25  # times its seconds, after which one epoch's end is enough


class _Refused(Exception):
    """A script failed as the check had altered it, and may still run if it is altered less."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass
class Lockstep:
    """The first entry is the original. `run` fills in `rows`, and `likeness` for each other one."""

    parent: Zygote
    entries: Sequence[Entry]
    sampling: Sampling
    scratch: Path
    seconds: float  # to aim for, after the start
    deadline: float = math.inf
    most_s: float = 0.0  # for a second run without skipping, where skipping leaves a doubt

    def run(self) -> tuple[list[Row], dict[int, Likeness]]:
        self.paces = PACES
        self.needed = math.inf  # updates, to reach such a doubt
        self.pace_s = math.inf  # for each of them
        rows, likeness = self._run()
        if self.needed * self.pace_s < self.most_s:
            self.seconds = self.most_s
            self.paces = {Pace.EVERY_STEP: (1.0, int(self.needed))}
            second = self._run()
            if (
                self.led.has_ended
                or self.led.updates >= self.needed
                or any(self.differences.values())
            ):
                return second
        return rows, likeness

    def _run(self) -> tuple[list[Row], dict[int, Likeness]]:
        failure = None
        for strictness in Strictness:
            self.rows = {entry.planned.id: Row.of(entry.planned) for entry in self.entries}
            try:
                with copies_of(
                    self.entries, self.parent, self.sampling, self.scratch, self.deadline
                ) as copies:
                    likeness = self._check(copies, strictness)
                return list(self.rows.values()), likeness
            except _Refused as refused:
                if (failure := refused.failure).fatal and failure.status != Status.OUT_OF_MEMORY:
                    break
        assert failure is not None
        raise BadInput(failure.in_full())

    def _row(self, copy: Copy) -> Row:
        return self.rows[copy.entry.planned.id]

    def _fail(self, copy: Copy, failure: Failure) -> None:
        if time.monotonic() >= copy.worker.deadline:
            raise TimeoutError
        if not copy.entry.edits:
            raise _Refused(failure)
        note_failure(self._row(copy), failure)

    def _begin(self, copies: list[Copy], strictness: Strictness) -> None:
        """A first compilation runs alone, as its time is a result."""

        def request(copy: Copy) -> BeginCheck:
            role = None if copy is copies[0] else copy.role
            return BeginCheck(copy.entry.planned, copy.entry.edits, copy.sandbox, strictness, role)

        plain = [copy for copy in copies if not copy.entry.compiles]
        started = list(zip(plain, begin_together(plain, request), strict=True))
        for copy in (copy for copy in copies if copy.entry.compiles):
            now = time.monotonic()
            copy.worker.deadline = now + (self.deadline - now) * 0.4  # the rest needs time too
            [begun] = begin_together([copy], request)
            is_late = time.monotonic() >= copy.worker.deadline
            started.append((copy, Failure(Status.SKIPPED, OUT_OF_BUDGET) if is_late else begun))
            copy.worker.deadline = self.deadline
        for copy, begun in started:
            if isinstance(begun, Failure):
                self._fail(copy, begun)
            elif copy.role == Role.CASE:
                self._describe(self._row(copy), begun)
        first = self._row(copies[0])
        for row in (row for row in self.rows.values() if not row.ok):
            row.device, row.threads, row.batch_size = first.device, first.threads, first.batch_size

    @staticmethod
    def _describe(row: Row, begun: Begun) -> None:
        row.device, row.threads, row.first_call_s = begun.device, begun.threads, begun.first_s
        row.batch_size, row.samples_per_call = (
            begun.samples or row.batch_size,
            begun.samples or None,
        )

    def _is_open(self, copy: Copy) -> bool:
        """Whether more updates could change what is known of a follower."""
        trail = self.trails[copy]
        return self._row(copy).ok and not trail.lost_at and not self.differences.get(copy)

    def _stretch(self, copies: list[Copy], pace: Pace, most: int) -> None:
        leader, *followers, control = copies
        file = self.scratch / "updates"
        following = [copy for copy in followers if self._is_open(copy)]
        stops = tuple(stop for copy in following for stop in self.trails[copy].last.stops)
        try:
            led = leader.ask(Lead(file, pace, _STRETCH_S, most, stops))
        except Failure as failure:
            if pace != Pace.EVERY_STEP:  # it may count on the steps that were skipped
                raise TimeoutError from None
            self._fail(leader, failure)
        for copy in [control] * (not self.trails[control].difference) + following:
            try:
                self.trails[copy].extend(copy.ask(Follow(file)))
            except Failure as failure:
                self._fail(copy, failure)
        self.led = led
        if not led.skipped:
            self.unskipped = led
        for copy in following:
            self.differences[copy] = verdict.difference(
                self.trails[copy], self.trails[control], led.rounding
            )
            if not self.trails[copy].lost_at:
                self.reached[copy] = led
            elif self.trails[copy].lost_at == self.trails[copy].trial_at:
                self.reached[copy] = self.unskipped

    def _is_settled(self, followers: list[Copy]) -> bool:
        """The control goes on past a difference, as a script that races may agree by luck."""
        found = [each.place.update for each in self.differences.values() if each]
        is_confirmed = self.led.updates > max(found, default=-CONFIRMING) + CONFIRMING
        is_over = self.led.has_ended or self.led.is_blind
        return is_over or (is_confirmed and not any(map(self._is_open, followers)))

    def _go_through(self, copies: list[Copy]) -> None:
        began = time.monotonic()
        for pace, (share, most) in self.paces.items():
            start = self.led
            least = LEAST_UPDATES if pace == Pace.EVERY_STEP else _LEAST_HURRIED
            if pace != Pace.EVERY_STEP:  # a long validation may lie ahead
                end = min(self.deadline, time.monotonic() + 5 * self.seconds + 60)
                for copy in copies:
                    copy.worker.deadline = end
            while not self._is_settled(copies[1:-1]):
                taken = self.led.updates - start.updates
                has_epochs = self.led.epochs - start.epochs >= LEAST_EPOCHS
                is_late = time.monotonic() > began + share * self.seconds
                if self.led.epochs and time.monotonic() > began + _OVERDUE * self.seconds:
                    return
                if taken >= most or (is_late and (taken >= least or has_epochs)):
                    break
                count = LEAST_UPDATES if is_late else max(LEAST_UPDATES, 2 * self.led.updates)
                self._stretch(copies, pace, min(count, most - taken))
                if pace == Pace.EVERY_STEP:
                    self.pace_s = (time.monotonic() - began) / max(1, self.led.updates)

    def _check(self, copies: list[Copy], strictness: Strictness) -> dict[int, Likeness]:
        self.trails = {copy: Trail() for copy in copies[1:]}
        self.differences: dict[Copy, Difference | None] = {}
        self.reached: dict[Copy, Led] = {}
        self.led = self.unskipped = Led()
        try:
            self._begin(copies, strictness)
            self._go_through(copies)
        except TimeoutError:
            pass  # what was compared until then stands
        followers = [copy for copy in copies[1:-1] if self._row(copy).ok]
        return {self._row(copy).case: self._likeness(copy, copies[-1]) for copy in followers}

    def _unchecked(self, copy: Copy, control: Copy, led: Led) -> str:
        trail, found = self.trails[copy], self.differences.get(copy)
        strays = verdict.straying(self.trails[control], led.rounding)
        if found and strays and strays.place.update <= found.place.update + CONFIRMING:
            return f"the original differs from itself: {strays}"
        if found and trail.doubt and trail.doubt.place <= found.place:
            return trail.doubt.reason
        if found and 0 < trail.unsure_at <= found.place.update:
            self.needed = found.place.update + found.place.skipped + CONFIRMING
            return f"they differ only after a skip, which may be the cause: {found}. Raise budget="
        if found:
            return ""
        if self.led.is_blind:
            return "no update that uses a gradient was seen"
        if led.updates < LEAST_UPDATES and not led.has_ended:
            return "the budget ran out. Raise budget="
        if not trail.informative:
            return "the original's gradients are all zero or not finite"
        if trail.last.lone_scheduler:
            name = trail.last.lone_scheduler
            return f"only one side has {name}, which had not yet changed a rate"
        if trail.lost_at and not led.epochs:
            return "the two cannot skip ahead alike, so no epoch's end was reached"
        return ""

    def _likeness(self, copy: Copy, control: Copy) -> Likeness:
        trail, led = self.trails[copy], self.reached.get(copy, Led())
        unchecked = self._unchecked(copy, control, led)
        difference = "" if unchecked else str(self.differences.get(copy) or "")
        ours, theirs = trail.last.clipping, led.clipping
        if ours.is_called != theirs.is_called and not (ours.has_acted or theirs.has_acted):
            who = "it" if ours.is_called else "the original"
            difference = difference or f"only {who} calls clip_grad_norm_"
        ratio = trail.last.steps / max(1, led.steps)
        return Likeness(
            difference=difference or trail.last.precision,
            only_precision=bool(trail.last.precision and not difference),
            unchecked=unchecked,
            error=trail.typical_error(),
            steps=led.steps,
            epochs=led.epochs,
            has_skipped=bool(led.skipped),
            has_ended=led.has_ended,
            step_ratio=ratio
            if abs(trail.last.steps - led.steps) > 2 and not trail.lost_at
            else 1.0,
            periods=list(led.periods),
        )
