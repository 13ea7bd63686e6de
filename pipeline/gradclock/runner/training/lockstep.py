"""Running the check that loops train alike: the original leads, and the others follow in turn."""

import math
import time
from dataclasses import dataclass, field

from gradclock.results.likeness import TrainingMatch
from gradclock.results.outcomes import Role, Status
from gradclock.results.records import Row
from gradclock.runner.cases import Comparison, Sampling
from gradclock.runner.scheduler.pool import TargetFailed, WorkerPool
from gradclock.runner.scheduler.room import NoRoom, Room
from gradclock.runner.scratch import scratch_folder
from gradclock.runner.training.attempts import LEAST_UPDATES, Attempt, OneByOne, Paces
from gradclock.runner.training.messages import Led, Pace, Strictness
from gradclock.runner.workers.processes import Zygote
from gradclock.runner.workers.requests import Slot

# For each pace: the share of the time by which it ends, and the most updates that it takes.
PACES = {Pace.EVERY_STEP: (0.4, 1100), Pace.SKIPPING: (0.75, 400), Pace.FINISHING: (1.0, 200)}
_HURRIED = {Pace.EVERY_STEP: 16, Pace.SKIPPING: 100}  # updates, in a run with a setback
_BEFORE_A_SETBACK = 0.6  # of all updates
_SET_BACK = ". That is in a second run, in which later epochs were made worse than the best"
_EASED = {
    Strictness.WITH_AUTOCAST: "Autocast stayed on, which can hide a difference of a few percent",
    Strictness.WITHOUT_REWRITING: "Autocast stayed on and its loops were not followed",
}


@dataclass
class Lockstep:
    """The first case is the original, and the others are compared with it."""

    parent: Zygote
    comparison: Comparison
    sampling: Sampling
    paces: Paces
    seconds: float  # to aim for, after the start
    deadline: float = math.inf
    most_s: float = 0.0  # for a second run without skipping, where skipping leaves a doubt
    room: Room = field(default_factory=Room)
    least_updates: int = LEAST_UPDATES

    def run(self) -> tuple[list[Row], dict[int, TrainingMatch]]:
        """A row for each case, and a likeness for each but the first."""
        began = time.monotonic()
        attempt = self._attempt(self.paces, self.seconds)
        has_time = time.monotonic() - began < self.most_s
        needed = attempt.updates_to_confirm()
        if needed and needed * attempt.update_s < self.most_s:
            second = self._attempt({Pace.EVERY_STEP: (1.0, needed)}, self.most_s)
            has_reached = second.led.updates >= needed and not attempt.after_trial()
            if has_reached or second.led.has_ended or any(second.differences.values()):
                attempt = second
        found, led = attempt.likeness(), attempt.led
        passes = any(not (like["difference"] or like["unchecked"]) for like in found.values())
        if passes and has_time and led.has_ended and led.keeps_weights:
            for case, like in self._with_a_setback(led).items():
                found[case]["difference"] = like["difference"] and like["difference"] + _SET_BACK
                found[case]["unchecked"] = like["unchecked"] and like["unchecked"] + _SET_BACK
        return list(attempt.rows.values()), found

    def _with_a_setback(self, led: Led) -> dict[int, TrainingMatch]:
        """Where the last weights are the best, two scripts agree however they choose theirs."""
        paces = {
            pace: (share, _HURRIED.get(pace, most) if led.skipped else most)
            for pace, (share, most) in self.paces.items()
        }
        setback_at = round(_BEFORE_A_SETBACK * (led.updates + led.skipped))
        try:
            return self._attempt(paces, self.seconds, setback_at).sure_mismatches()
        except TargetFailed:  # it may insist on a good result
            return {}

    def _attempt(self, paces: Paces, seconds: float, setback_at: int = 0) -> Attempt:
        strictness, eased, cases = min(Strictness), "", self.comparison.cases
        slots = [*(Slot(planned, Role.CASE) for planned in cases), Slot(cases[0], Role.CONTROL)]
        stops: set[int] = set()
        while True:
            try:
                with (
                    scratch_folder() as scratch,
                    WorkerPool(
                        self.parent, self.comparison, self.sampling, scratch, self.deadline
                    ) as pool,
                ):
                    copies = list(map(pool.copy, slots))
                    kind = Attempt if self.room.holds(len(copies)) else OneByOne
                    attempt = kind(copies, scratch / "updates", self.deadline, eased, self.room)
                    attempt.stops, attempt.least_updates = stops, self.least_updates
                    attempt.setback_at = setback_at
                    attempt.run(strictness, paces, seconds)
                if not (missed := attempt.missed_stops()):
                    return attempt
                stops = stops | missed
            except NoRoom:
                continue
            except TargetFailed as error:  # it may still run if the check alters it less
                is_final = error.failure.fatal and error.failure.status != Status.OUT_OF_MEMORY
                if is_final or strictness == max(Strictness):
                    raise
                strictness = Strictness(strictness + 1)
                eased = f"{_EASED[strictness]}, as it failed otherwise: {error.failure.reason}"
