"""The schedule of turns: how long a case's blocks are, how many it gets, and in which order."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gradclock.core.cases import Sampling
from gradclock.core.outcomes import Role
from gradclock.measure import periodic
from gradclock.measure.crew import Crew
from gradclock.results.records import SUSTAINED, UNSCREENED, WORKS_AHEAD, Sample
from gradclock.workers.requests import Calibrate, Series, Slot, Turn

BLOCK_S = 0.002  # short, so that most blocks escape any one disturbance
WARM_BELOW_S = 0.02  # a shorter call feels the caches that its neighbour left cold
RETAKE_BELOW_S = 0.008
SLOW_S = 0.05
MOST_ROUNDS = 200
BURSTS = 12  # a loader's workers deliver together, and this is whole bursts of 2, 3, 4 or 6
DETAILED_ROUNDS = 2  # this many of a worker's rounds also time phases and conversions


class _Pace(NamedTuple):
    slot: Slot
    seconds: float  # of a call
    calls: int  # in a block
    warms: bool  # whether each turn starts with an untimed call
    tries: int  # a long block would be preempted every time
    rounds: int

    def sample(self, phase: str, worker: int, turn: int, seconds: float) -> Sample:
        kept = max(float(f"{seconds:.6g}"), 1e-9)  # never zero, since ratios take logarithms
        return Sample(
            0, self.slot.planned.id, phase, worker, turn, self.calls, kept, self.slot.role
        )


class Schedule:
    """It lasts through a comparison, and learns from one crew for the next."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling, self.random = sampling, random.Random()
        self.fastest: dict[int, float] = {}  # each case's quickest calibration so far
        self.uneven: dict[int, int] = {}  # cases uneven in each worker so far: their series' blocks

    def run(self, crew: Crew, number: int, first: bool) -> list[Sample]:
        paces = self._calibrate(crew)
        with crew.watching_cores():
            samples = list(self._take_turns(crew, paces, number))
        return samples + list(self._sustain(crew, paces, number, first))

    def _calibrate(self, crew: Crew) -> list[_Pace]:
        for slot in crew.slots:
            known = self.fastest.get(slot.planned.id)
            if known is None or known <= SLOW_S:  # a slow call is warmed up enough by its first
                seconds = crew.ask(Calibrate(slot, 2 * BLOCK_S))
                self.fastest[slot.planned.id] = min(seconds, known or seconds)
        share, paces = self.sampling.seconds / self.sampling.workers, []
        times = [self.fastest[slot.planned.id] for slot in crew.slots]
        for slot, seconds in zip(crew.slots, times, strict=True):
            # Cases of like speed make equally many calls, lest the block's length decide.
            like = min(other for other in times if other > seconds / 1.5)
            calls = max(1, round(max(BLOCK_S, share / MOST_ROUNDS) / like))
            rounds = min(MOST_ROUNDS, max(3, round(share / (calls * like))))
            tries = 4 if like < RETAKE_BELOW_S else 1
            paces.append(_Pace(slot, seconds, calls, like < WARM_BELOW_S, tries, rounds))
        return paces

    def _take_turns(self, crew: Crew, paces: list[_Pace], number: int) -> Iterator[Sample]:
        # Slow cases sit most rounds out. The few that all cases share are spread over the whole.
        ranks = list(range(max(pace.rounds for pace in paces)))
        self.random.shuffle(ranks)
        for turn, rank in enumerate(ranks):
            playing = [pace for pace in paces if rank < pace.rounds]
            self.random.shuffle(playing)
            for pace in playing:
                detail = rank < DETAILED_ROUNDS and pace.slot.role == Role.CASE
                request = Turn(pace.slot, pace.calls, pace.warms, pace.tries, detail)
                times = crew.ask(request, extra_s=2 * (pace.calls + 1) * pace.seconds)
                yield from (pace.sample(phase, number, turn, s) for phase, s in times.items())

    def _series(self, crew: Crew, pace: _Pace, blocks: int) -> list[float]:
        extra_s = 2 * blocks * pace.calls * pace.seconds
        return crew.ask(Series(pace.slot, pace.calls, blocks), extra_s)

    def _series_length(self, pace: _Pace) -> int:
        fit = self.sampling.seconds / (pace.calls * pace.seconds)
        return max(int(fit / 3), min(periodic.LEAST_BLOCKS, int(10 * fit)), 1)

    def _screen(self, crew: Crew, pace: _Pace) -> list[float]:
        """The first worker's series, made longer if it shows too few peaks to average over."""
        blocks, row = self._series_length(pace), crew.roster.rows[pace.slot.planned.id]
        if blocks < periodic.LEAST_BLOCKS and UNSCREENED not in row.note:
            row.note = f"{row.note} {UNSCREENED}".strip()
        times = self._series(crew, pace, blocks) if blocks > 3 else [1.0]
        if periodic.is_uneven(times) and len(periodic.peaks(times)) < 3:
            times = self._series(crew, pace, 3 * blocks)
        return times

    def _sustain(
        self, crew: Crew, paces: list[_Pace], number: int, first: bool
    ) -> Iterator[Sample]:
        """Time a group's calls in a row, for as long as one of its cases proves uneven.

        So too if one has a loader that works ahead: a turn would find its batch waiting.
        """
        series, groups, ahead, even = {}, set(), set(), set[object]()
        for pace in sorted(paces, key=lambda pace: pace.slot.planned.id):
            planned, role = pace.slot
            code = planned.source.location, planned.method.target
            # Our methods add no such cost, so a model that is even under one is so under all.
            is_ours = planned.method.target.startswith("gradclock.") and not planned.method.compiles
            model = replace(planned.case, method="") if is_ours else planned.id
            if role != Role.CASE:
                continue
            if WORKS_AHEAD in crew.roster.rows[planned.id].note:
                ahead.add(planned.group)
            elif all(name.startswith("gradclock.") for name in code) or model in even:
                continue
            elif (blocks := self.uneven.pop(planned.id, 0)) or first:
                times = self._screen(crew, pace) if first else self._series(crew, pace, blocks)
                if periodic.is_uneven(times):
                    self.uneven[planned.id] = len(times)
                    series[pace.slot.key] = periodic.whole_periods(times)
                    groups.add(planned.group)
                elif first and len(times) >= periodic.LEAST_BLOCKS:
                    even.add(model)
        for pace in (pace for pace in paces if pace.slot.planned.group in groups | ahead):
            if (key := pace.slot.key) not in series:
                blocks = self.uneven.get(pace.slot.planned.id, 0)  # a control does as its baseline
                is_even = pace.slot.planned.group in ahead - groups
                length = max(pace.rounds, BURSTS) if is_even else self._series_length(pace)
                taken = self._series(crew, pace, blocks or length)
                series[key] = periodic.whole_periods(taken) if blocks else taken
            yield from (pace.sample(SUSTAINED, number, *block) for block in enumerate(series[key]))
