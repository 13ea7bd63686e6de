"""One run of the check: the copies side by side, or where they do not fit, one by one."""

import math
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gradclock.results.likeness import TrainingMatch
from gradclock.results.outcomes import Role, Status
from gradclock.results.records import Row
from gradclock.runner.scheduler.pool import Copy
from gradclock.runner.scheduler.repeats import OUT_OF_BUDGET
from gradclock.runner.scheduler.room import Room
from gradclock.runner.scheduler.steps import first_row
from gradclock.runner.training import verdict
from gradclock.runner.training.messages import Difference, Led, Pace, Strictness
from gradclock.runner.training.verdict import CONFIRMING, Trail
from gradclock.runner.workers.requests import BeginCheck, Failure, Follow, Lead

LEAST_UPDATES = 8
LEAST_EPOCHS = 2
_LEAST_HURRIED = 24  # updates at a skipping pace, which suffice for its stops and two epochs' ends
_STRETCH_S = 0.5
_OVERDUE = 1.25  # times its seconds, after which one epoch's end is enough
_OTHER_RANKS = "Its number of ranks is {}, and the original's is {}. That is a change to training."
Paces = Mapping[Pace, tuple[float, int]]


def _keeps_otherwise(trail: Trail, led: Led) -> str:
    followed = trail.last
    ours, theirs = followed.kept_weights.code or "nothing", led.kept_weights.code or "nothing"
    if ours != theirs:
        return f"it keeps {ours} for later, where the original keeps {theirs}"
    if followed.other_copy and not trail.lost_at:
        return f"it keeps other values in `{followed.other_copy}`"
    return ""


class Attempt:
    """One run of all the copies, from their start. The first leads, and the last is the control."""

    def __init__(
        self, copies: list[Copy], file: Path, deadline: float, eased: str, room: Room
    ) -> None:
        self.room, self.company = room, len(copies)
        self.stops: set[int] = set()  # of the followers, where they are known beforehand
        self.least_updates, self.setback_at = LEAST_UPDATES, 0
        self.copies, self.file, self.deadline, self.eased = copies, file, deadline, eased
        self.leader, *self.followers, self.control = copies
        self.rows = {copy.planned.id: copy.planned.row() for copy in copies}
        self.trails = {copy: Trail() for copy in copies[1:]}
        self.differences: dict[Copy, Difference | None] = {}
        self.reached: dict[Copy, Led] = {}
        self.led = self.unskipped = Led()
        self.update_s = math.inf  # for all copies to make one update

    def run(self, strictness: Strictness, paces: Paces, seconds: float) -> None:
        with suppress(TimeoutError):  # what was compared until then stands
            self._begin(self.copies, strictness)
            self._go_through(paces, seconds)

    def missed_stops(self) -> set[int]:
        """Those of the followers that the leader did not know of, and may have skipped."""
        return set()

    def _row(self, copy: Copy) -> Row:
        return self.rows[copy.planned.id]

    def _begin(self, copies: Sequence[Copy], strictness: Strictness) -> None:
        """A first compilation runs alone, as its time is a result."""

        def request(copy: Copy) -> BeginCheck:
            role = None if copy is self.leader else copy.slot.role
            return BeginCheck(copy.planned, copy.sandbox, strictness, role, self.setback_at)

        plain = [copy for copy in copies if not copy.planned.target.compiles]
        started = self.room.begin(plain, request, self.company)
        for copy in (copy for copy in copies if copy.planned.target.compiles):
            now = time.monotonic()
            copy.worker.deadline = now + (self.deadline - now) * 0.4  # the rest needs time too
            [(_, begun)] = self.room.begin([copy], request, self.company)
            is_late = time.monotonic() >= copy.worker.deadline
            started.append((copy, Failure(Status.SKIPPED, OUT_OF_BUDGET) if is_late else begun))
            copy.worker.deadline = self.deadline
        for copy, begun in started:
            if isinstance(begun, Failure):
                self._fail(copy, begun)
            elif copy.slot.role == Role.CASE:
                self.rows[copy.planned.id] = first_row(copy.planned, begun)
        first = self._row(self.leader)
        for row in (row for row in map(self._row, copies) if row.ok and row.ranks != first.ranks):
            row.status, row.reason = Status.WRONG, _OTHER_RANKS.format(row.ranks, first.ranks)
        for row in (row for row in self.rows.values() if not row.ok):
            row.device, row.threads, row.batch_size = first.device, first.threads, first.batch_size

    def _fail(self, copy: Copy, failure: Failure) -> None:
        self.room.require_for(failure, self.company)
        row, told = self._row(copy), copy.failure_of_edit(failure)
        row.status, row.reason = told.status, told.reason

    def _is_open(self, copy: Copy) -> bool:
        """Whether more updates could change what is known of a follower."""
        trail = self.trails[copy]
        may_be_alike = bool(trail.only_state) or not self.differences.get(copy)
        return self._row(copy).ok and not trail.lost_at and may_be_alike

    def _lead(self, file: Path, pace: Pace, most: int, stops: tuple[int, ...]) -> Led:
        try:
            return self.leader.ask(Lead(file, pace, _STRETCH_S, most, stops))
        except Failure as failure:
            self.room.require_for(failure, self.company)
            if pace == Pace.EVERY_STEP:
                self._fail(self.leader, failure)
            raise TimeoutError from None  # it may count on the steps that were skipped

    def _follow(self, copy: Copy, file: Path) -> None:
        try:
            self.trails[copy].extend(copy.ask(Follow(file)))
        except Failure as failure:
            self._fail(copy, failure)

    def _note(self, led: Led) -> None:
        self.led = led
        if not led.skipped:
            self.unskipped = led

    def _judge(self, copy: Copy, led: Led) -> None:
        trail = self.trails[copy]
        self.differences[copy] = verdict.judge(trail, self.trails[self.control], led.rounding)
        if not trail.lost_at:
            self.reached[copy] = led
        elif trail.lost_at == trail.trial_at:
            self.reached[copy] = self.unskipped

    def _stretch(self, pace: Pace, most: int) -> None:
        control, following = self.control, list(filter(self._is_open, self.followers))
        stops = tuple(stop for copy in following for stop in self.trails[copy].last.stops)
        led = self._lead(self.file, pace, most, stops)
        for copy in following if self.trails[control].difference else [control, *following]:
            self._follow(copy, self.file)
        self._note(led)
        for copy in following:
            self._judge(copy, led)

    def _is_settled(self) -> bool:
        """The control goes on past a difference, as a script that races may agree by luck."""
        found = [each.place.update for each in self.differences.values() if each]
        is_confirmed = self.led.updates > max(found, default=-CONFIRMING) + CONFIRMING
        is_over = self.led.has_ended or self.led.is_blind
        return is_over or (is_confirmed and not any(map(self._is_open, self.followers)))

    def _go_through(self, paces: Paces, seconds: float) -> None:
        began = time.monotonic()
        overdue = began + _OVERDUE * seconds * max(1, *(share for share, _ in paces.values()))
        for pace, (share, most) in paces.items():
            start = self.led
            least = self.least_updates if pace == Pace.EVERY_STEP else _LEAST_HURRIED
            if pace != Pace.EVERY_STEP:  # a long validation may lie ahead
                end = min(self.deadline, time.monotonic() + 5 * seconds + 60)
                for copy in self.copies:
                    copy.worker.deadline = end
            while not self._is_settled():
                taken = self.led.updates - start.updates
                has_epochs = self.led.epochs - start.epochs >= LEAST_EPOCHS
                is_late = time.monotonic() > began + share * seconds
                if self.led.epochs and time.monotonic() > overdue:
                    return
                if taken >= most or (is_late and (taken >= least or has_epochs)):
                    break
                count = max(self.least_updates, 0 if is_late else 2 * self.led.updates)
                self._stretch(pace, min(count, most - taken))
                if pace == Pace.EVERY_STEP:
                    self.update_s = (time.monotonic() - began) / max(1, self.led.updates)

    def likeness(self) -> dict[int, TrainingMatch]:
        rows = {copy: self._row(copy) for copy in self.followers}
        return {row.case: self._likeness(copy) for copy, row in rows.items() if row.ok}

    def sure_mismatches(self) -> dict[int, TrainingMatch]:
        """Of the followers that differ, unless that is a skip's doing or the original's."""
        return {
            copy.planned.id: self._likeness(copy)
            for copy, found in self.differences.items()
            if self._surely_differs(copy, found)
        }

    def _surely_differs(self, copy: Copy, found: Difference | None) -> bool:
        """In its training, in what another rank holds, or in a file."""
        if found:
            return not (self._may_be_a_skips(copy, found) or self._straying(found))
        return bool(self._leaves_otherwise(copy))

    def _leaves_otherwise(self, copy: Copy) -> str:
        """How a file differs, or what another rank holds."""
        trail = self.trails[copy]
        if trail.last.outdated and not trail.lost_at:
            return f"{trail.last.outdated}, and another rank may read it"
        return verdict.other_file(trail, self.trails[self.control])

    def _straying(self, found: Difference) -> Difference | None:
        strays = verdict.straying(self.trails[self.control], self.led.rounding)
        return strays if strays and strays.place.update <= found.place.update + CONFIRMING else None

    def _doubt(self, copy: Copy, found: Difference) -> str:
        """Why this difference would show nothing, even if no step had been skipped."""
        if strays := self._straying(found):
            return f"the original differs from itself: {strays}"
        doubt = self.trails[copy].doubt
        return doubt.reason if doubt and doubt.place <= found.place else ""

    def _may_be_a_skips(self, copy: Copy, found: Difference) -> bool:
        return 0 < self.trails[copy].unsure_at <= found.place.update

    def _latent(self, copy: Copy) -> str:
        has_seen_all = self.led.has_ended and not self.led.skipped
        is_moot = has_seen_all or self.differences.get(copy) or self.trails[copy].lost_at
        last = self.trails[copy].last
        return "" if is_moot else last.latent or last.bounds.lone(self.led.bounds)

    def after_trial(self) -> list[Difference]:
        """The differences that were put down to the trial skip."""
        return [found for copy in self.followers if (found := self.trails[copy].after_trial)]

    def updates_to_confirm(self) -> int:
        """How many would settle what the skips have left in doubt, or 0."""
        doubtful = [
            found
            for copy, found in self.differences.items()
            if found and self._may_be_a_skips(copy, found) and not self._doubt(copy, found)
        ]
        needed = [f.place.update + f.place.skipped for f in (*doubtful, *self.after_trial())]
        if self.led.skipped and any(map(self._latent, self.followers)):
            needed.append(self.led.updates + self.led.skipped)
        return max(needed) + CONFIRMING if needed else 0

    def _unchecked(self, copy: Copy, led: Led) -> str:
        trail, found = self.trails[copy], self.differences.get(copy)
        if found and (doubt := self._doubt(copy, found)):
            return doubt
        if found and self._may_be_a_skips(copy, found):
            return f"they differ only after a skip, which may be the cause: {found}. Raise budget="
        if found and trail.has_caught_up:
            return f"{found}. The two end with the same values, but may have read others before"
        if found:
            return ""
        if self.led.is_blind:
            return "no update that uses a gradient was seen"
        if led.updates < self.least_updates and not led.has_ended:
            return "the budget ran out. Raise budget="
        if not trail.informative:
            return "the original's gradients are all zero or not finite"
        if trail.last.lone_scheduler:
            name = trail.last.lone_scheduler
            return f"only one side has {name}, which had not yet changed a rate"
        if self._latent(copy):
            return (
                f"{self._latent(copy)}, which may matter in steps that did not run. Raise budget="
            )
        if (led.stopped_at or not led.has_ended) and (kept := _keeps_otherwise(trail, led)):
            return f"{kept}, and the script's end was not reached. Raise budget="
        is_repeatable = not (trail.lost_at or self.trails[self.control].last.other_choice)
        if trail.last.other_choice and is_repeatable and led.keeps_weights:
            return f"{trail.last.other_choice}, so it may choose other weights as its best"
        if leaves_otherwise := self._leaves_otherwise(copy):
            return leaves_otherwise
        if trail.lost_at and not led.epochs:
            return "the two cannot skip ahead alike, so no epoch's end was reached"
        return ""

    def _likeness(self, copy: Copy) -> TrainingMatch:
        trail, led = self.trails[copy], self.reached.get(copy, Led())
        unchecked = self._unchecked(copy, led)
        difference = "" if unchecked else str(self.differences.get(copy) or "")
        if not unchecked:
            difference = difference or trail.last.dataset_draws.difference(led.dataset_draws)
        lone, may_be_by_hand = verdict.lone_clipping(trail.last.clipping, led.clipping)
        if lone and may_be_by_hand and not difference:
            unchecked = unchecked or f"{lone}, which never acted, and the other may clip by hand"
        else:
            difference = difference or lone
        stopped = led.stopped_at and (
            f"It was stopped at {led.stopped_at}, which uses the network or another program, lest "
            "it upload a model that is hardly trained. Nothing after that line was compared."
        )
        ratio, control = trail.last.steps / max(1, led.steps), self.trails[self.control]
        return TrainingMatch(
            difference=difference or trail.last.precision,
            only_precision=bool(trail.last.precision and not difference),
            unchecked=unchecked,
            error=trail.typical_error(),
            steps=led.steps,
            epochs=led.epochs,
            has_skipped=bool(led.skipped),
            has_ended=led.has_ended and not led.stopped_at,
            step_ratio=ratio
            if abs(trail.last.steps - led.steps) > 2 and not trail.lost_at
            else 1.0,
            periods=list(led.periods),
            all_steps=(led.steps + led.skipped * led.steps // max(1, led.updates)) * led.has_ended,
            draws_otherwise=trail.draws_otherwise
            or trail.last.dataset_draws.falls_otherwise(led.dataset_draws),
            missed_branch=verdict.missed_branch(control.last.branches, trail.last.branches),
            saves_otherwise="" if unchecked else verdict.remarks_on_files(trail, control),
            eased=f"{self.eased} {stopped}".strip(),
        )


class OneByOne(Attempt):
    """Where only one copy fits: the leader leaves its updates in files, and then each follows."""

    def run(self, strictness: Strictness, paces: Paces, seconds: float) -> None:
        self.company, self.stretches = 1, dict[Path, Led]()
        self.wanted: dict[Copy, set[int]] = {copy: set() for copy in self.trails}  # stops
        with suppress(TimeoutError):
            self._begin([self.leader], strictness)
            self._go_through(paces, seconds / len(self.copies))
        self.leader.worker.end()
        self.update_s *= len(self.copies)
        for copy in (self.control, *self.followers):
            copy.worker.deadline = self.deadline
            try:
                self._begin([copy], strictness)
                self._follow_all(copy)
            except TimeoutError:
                self.reached.pop(copy, None)
            copy.worker.end()

    def _stretch(self, pace: Pace, most: int) -> None:
        written = sum(file.stat().st_size for file in self.stretches)
        if written > shutil.disk_usage(self.file.parent).free:  # half of the disk is left
            raise TimeoutError
        file = self.file.with_suffix(f".{len(self.stretches)}")
        self.stretches[file] = self._lead(file, pace, most, tuple(self.stops))
        self._note(self.stretches[file])

    def _follow_all(self, copy: Copy) -> None:
        for file, led in self.stretches.items():
            if not self._is_open(copy) or self.trails[copy].difference:
                return
            self._follow(copy, file)
            self.wanted[copy].update(self.trails[copy].last.stops)
            if copy is not self.control:
                self._judge(copy, led)

    def missed_stops(self) -> set[int]:
        asked = {
            stop for copy in filter(self._is_open, self.followers) for stop in self.wanted[copy]
        }
        return asked - self.wanted[self.control] - self.stops if self.led.skipped else set()
