"""Steps that take far longer than the others, as when each tenth one logs or saves.

No loop's length tells of these. The timed steps must hold whole rounds of them all the same, and
where they cannot, the error that this leaves must be known.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from gradclock.results.records import LEAST_MEAN, MOST_MEAN, Sample
from gradclock.runner.cases import Sampling
from gradclock.runner.scheduler.queue import CaseQueue

SCOUTED = 6  # times `seconds`, for which a loop is run once to find them
_TALL, _TALLER = 2, 1.25  # times a quick step, and a tall one
_MATTERS = 0.02  # of the timed steps' time
_NO_NOISE = 0.05  # of all the scouted steps' time
_LEAST_SEEN = 3
ROUND_SHARE = 1 / 100  # of the budget, that one round may take


def tall_steps(times: Sequence[float], least_extra_s: float, factor: float = _TALL) -> np.ndarray:
    quick = np.quantile(times, 0.25)
    return np.array(times) > max(factor * quick, quick + least_extra_s)


def without_bursts(times: Sequence[float], workers: int) -> list[float]:
    """A loader's workers deliver together, so the steps of one round of them share its time."""
    size = max(1, workers)
    rounds = (times[first : first + size] for first in range(0, len(times) - size + 1, size))
    return [fmean(each) for each in rounds for _ in each] or list(times)


def _on_the_beat(tall: np.ndarray, beat: int) -> list[int]:
    """The first steps from which every one at that distance is tall."""
    firsts = np.flatnonzero(tall[:beat]).tolist()
    return [i for i in firsts if len(tall[i::beat]) >= _LEAST_SEEN and tall[i::beat].all()]


def beat_of(tall: np.ndarray) -> int:
    """After how many steps the most of the tall ones come again, or 0."""

    def explained(beat: int) -> int:
        return sum(len(tall[first::beat]) for first in _on_the_beat(tall, beat))

    best = max(range(2, len(tall) // 2 + 1), key=explained, default=0) if tall.any() else 0
    return best if best and explained(best) else 0


def _without_noise(
    times: Sequence[float], least_s: float, sure_s: float, factor: float = _TALL
) -> np.ndarray:
    """Each step's time is the usual one, unless it is tall and on a beat, or `sure_s` longer.

    The steps on a beat have a usual time of their own, and some of them may be taller still.
    """
    tall = tall_steps(times, least_s, factor)
    steady = np.where(tall_steps(times, sure_s, factor), times, np.mean(np.array(times)[~tall]))
    left = tall.copy()
    while beat := beat_of(left):
        for first in _on_the_beat(tall, beat):
            steady[first::beat] = _without_noise(times[first::beat], least_s, sure_s, _TALLER)
            left[first::beat] = False
    return steady


class Rhythm(NamedTuple):
    times: np.ndarray  # of steps in a row, without their noise
    round: int  # steps that take the same time wherever they begin, or nearly. 0 if any do.

    def means(self, steps: int) -> np.ndarray:
        """Of so many in a row, from each step on. That of a long run lies among them."""
        sums, steps = np.cumsum([0, *self.times]), min(max(1, steps), len(self.times))
        return (sums[steps:] - sums[:-steps]) / steps

    def doubt(self, steps: int) -> float:
        """How far those means are apart, as a log ratio."""
        return float(np.ptp(np.log(self.means(steps))))

    @classmethod
    def of(cls, times: Sequence[float], timed_s: float, most_s: float) -> "Rhythm":
        """The shortest round that will do, or else the best that takes at most `most_s`."""
        steady = cls(_without_noise(times, _MATTERS * timed_s, _NO_NOISE * sum(times)), 0)
        if steady.times.max() == steady.times.min():
            return steady
        longest = min(len(times) // 2, int(most_s / steady.times.mean()))
        doubts = {}
        for steps in range(2, longest + 1):
            doubts[steps] = steady.doubt(steps)
            if doubts[steps] <= _MATTERS / 2:
                break
        return steady._replace(round=min(doubts, key=doubts.__getitem__, default=0))


def scout(
    times: Sequence[float],
    longer: Callable[[Sequence[float]], Sequence[float]],
    timed_s: float,
    sampling: Sampling,
    workers: int = 0,
) -> Rhythm:
    """From steps in a row. `longer` gives more of them, for as long as their rounds are unclear.

    `timed_s` is how long the timed steps of a repeat take.
    """
    most_s = ROUND_SHARE * sampling.budget
    enough_s = min(_LEAST_SEEN * most_s, _LEAST_SEEN * SCOUTED * sampling.seconds)
    while True:
        rhythm = Rhythm.of(without_bursts(times, workers), timed_s, most_s)
        is_clear = rhythm.doubt(rhythm.round or 1) <= _MATTERS / 2
        if is_clear or sum(times) >= enough_s or len(more := longer(times)) <= len(times):
            return rhythm
        times = more


def bounds(
    queue: CaseQueue, rhythm: Rhythm, steps: int, like: Sample, calls: int = 1
) -> list[Sample]:
    """Samples that widen a case's intervals, and a warning, if so many steps are no whole rounds.

    Each of the rhythm's steps holds so many `calls`.
    """
    if rhythm.doubt(steps) <= _MATTERS:
        return []
    queue.warn(
        f"Some steps of {queue.rows[like.case].workload} take far longer than the others, and "
        "whole rounds of those could not be timed. Its interval allows for that. Raise budget= "
        "and seconds= to narrow it."
    )
    means = rhythm.means(steps) / calls
    return [
        like._replace(phase=phase, calls=steps * calls, seconds=float(f"{seconds:.6g}"))
        for phase, seconds in ((LEAST_MEAN, means.min()), (MOST_MEAN, means.max()))
    ]


def with_beat(periods: Sequence[int], beat: int) -> list[int]:
    """The lengths of a script's loops, and those after which one ends on the beat."""
    return [*periods, *(math.lcm(period, beat) for period in (1, *periods) if beat)]
