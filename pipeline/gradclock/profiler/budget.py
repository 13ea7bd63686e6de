"""What each part of `tune` will take, and so how much its budget allows."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from gradclock import host
from gradclock.profiler.requests import Diagnosis, Proposal
from gradclock.runner.cases import Sampling
from gradclock.runner.jobs.loops import BRIEF_UPDATES, check_seconds
from gradclock.runner.scheduler.repeats import LEAST_REPEATS
from gradclock.runner.training.attempts import LEAST_UPDATES

_STARTS_ON_TRIAL = LEAST_REPEATS + 1  # of a copy: one more for the check
_STARTS_TO_DECIDE = _STARTS_ON_TRIAL + 1  # as three repeats leave a wide interval
_COMPILING_S, _RECOMPILING_S = 25, 5  # with empty caches, and with full ones
_COMPILING_CORES = 8  # with fewer, compiling takes longer
_CHECKING = 3  # times a plain step, for a checked one
_CROWDING = 1.3  # times what a fix adds to a start, while other copies start beside it
_STEPS, _QUEUED_STEPS = 3, 28  # the least that a copy takes in a repeat
_MOST_IN_A_ROUND = 6
_SLACK = 1.2  # on a budget that we ask for


def _start_s(fix: Proposal) -> float:
    return _CROWDING * fix.start_s + _RECOMPILING_S * fix.compiles


class Budget:
    """It runs from `began` to `end`. Explaining the loop took `look_s`."""

    def __init__(
        self,
        sampling: Sampling,
        found: Diagnosis,
        began: float,
        end: float,
        look_s: float,
        is_script: bool,
    ) -> None:
        self.sampling, self.found, self.seconds = sampling, found, sampling.budget
        self.began, self.end, self.look_s = began, end, look_s
        self.check_s = check_seconds(sampling, is_script)
        self.adopted: list[Proposal] = []

    def repeat_s(self, copies: int, fixes: Sequence[Proposal], seconds: float = 0) -> float:
        """For so many copies to start and to take their turns."""
        step_s, side_by_side = self.found.explanation["call_s"], min(copies, host.usable_cores())
        start_s, fixes = self.found.start_s + 5 * step_s, [*self.adopted, *fixes]
        if self.found.copies >= copies and not self.found.starts_in_turn:
            start_s /= side_by_side**0.6
        steps = _QUEUED_STEPS if any(fix.has_workers for fix in fixes) else _STEPS
        turns_s = max(1.2 * (seconds or self.sampling.seconds), steps * step_s)
        return copies * (start_s + turns_s) + sum(map(_start_s, fixes))

    def _updates_s(self, count: int) -> float:
        return _CHECKING * count * self.found.explanation["call_s"]

    def _round_s(self, fixes: Sequence[Proposal]) -> float:
        """With the original and its control."""
        copies = len(fixes) + 2
        check_s = max(self.check_s / 2, self._updates_s(BRIEF_UPDATES * copies))
        return check_s + _STARTS_ON_TRIAL * self.repeat_s(copies, fixes)

    def _deciding_s(self, late: Sequence[Proposal] = (), copies: int = 3) -> float:
        slowness = max(1, _COMPILING_CORES / host.usable_cores())
        compiling_s = slowness * _COMPILING_S * any(fix.compiles for fix in late)
        repeats_s = _STARTS_TO_DECIDE * self.repeat_s(copies + len(late), late)
        check_s = self.check_s + self._updates_s(LEAST_UPDATES * (copies + len(late)))
        return check_s + compiling_s + repeats_s

    def left_s(self) -> float:
        return self.end - time.monotonic()

    def late(self, fixes: Sequence[Proposal]) -> list[Proposal]:
        """Of those that start slowly, and so are timed only at the end, the ones that fit."""
        chosen: list[Proposal] = []
        copies = 3 if self.adopted else 2
        for fix in (fix for fix in fixes if fix.starts_slowly):
            if self._deciding_s([*chosen, fix], copies) <= self.left_s():
                chosen.append(fix)
        return sorted(chosen, key=lambda fix: bool(fix.condition))

    def _spare_s(self, late: Sequence[Proposal]) -> float:
        return self.left_s() - self._deciding_s(late)

    def next_round(self, fixes: Sequence[Proposal], is_first: bool) -> list[Proposal]:
        """Those that fit, in order, and one of any rivals. The first may crowd compiling out."""
        late = self.late([fix for fix in fixes if not (is_first and fix.compiles)])
        chosen, taken = list[Proposal](), {fix.rivals for fix in late if not fix.condition}
        for fix in (fix for fix in fixes if not fix.starts_slowly and fix.rivals not in taken):
            is_room = len(chosen) < _MOST_IN_A_ROUND
            if is_room and self._round_s([*chosen, fix]) <= self._spare_s(late):
                chosen.append(fix)
                taken.add(fix.rivals)
        return chosen

    def last_round(self, fixes: Sequence[Proposal]) -> list[Proposal]:
        """Those that fit once all is decided."""
        counts = range(len(fixes), 0, -1)
        return next(([*fixes[:n]] for n in counts if self._round_s(fixes[:n]) <= self.left_s()), [])

    def for_a_trial(self, fixes: Sequence[Proposal], waiting: Sequence[Proposal]) -> float:
        """The seconds within which it may have more repeats. The rest is for later rounds."""
        return max(self._round_s(fixes), self._spare_s(self.late(waiting)) / 2)

    def end_of_trials(self) -> float:
        return self.end - min(self._deciding_s(), self.left_s() / 2)

    def allows_another_look(self, waiting: Sequence[Proposal]) -> bool:
        """And a round after it."""
        return self.look_s + self._round_s(waiting[:1]) <= self._spare_s(self.late(waiting))

    def allows_a_standby(self, late: Sequence[Proposal]) -> bool:
        return self._deciding_s(late, copies=4) <= self.left_s()

    def deciding(
        self, cases: int, late: Sequence[Proposal], is_close: bool
    ) -> tuple[Sampling, float]:
        """How the winners are timed, and the seconds to keep for that.

        It decides, so it gets more than each trial did, if that fits. A gain that `is_close` to
        none gets twice the repeats, as fresh processes differ by more than longer blocks can mend.
        """
        given, left_s = self.sampling, self.left_s() - self.check_s
        sampling = given = replace(given, workers=given.workers * (1 + is_close))
        for seconds in (2 * given.seconds, 4 * given.seconds):
            if (given.workers + 1) * self.repeat_s(cases + 1, late, seconds) < left_s:
                sampling = replace(given, seconds=seconds)
        least_s = LEAST_REPEATS * self.repeat_s(cases + 1, late, sampling.seconds)
        return sampling, min(least_s, 0.7 * left_s)

    def needed_for(self, fixes: Sequence[Proposal]) -> int:
        """A budget with which these could be tried as well, to a whole minute."""
        late = [fix for fix in fixes if fix.starts_slowly]
        early = [fix for fix in fixes if not fix.starts_slowly]
        needed_s = self._round_s(early) * bool(early) + self._deciding_s(late)
        return 60 * math.ceil(_SLACK * (time.monotonic() - self.began + needed_s) / 60)
