"""A loop's true pace on a device that queues its work: steps in a row, with nothing traced."""

import math
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean, median
from typing import NamedTuple

from gradclock.runner.clock import LEAST_LAPS, Laps
from gradclock.runner.loops.phases import PhaseTimer
from gradclock.runner.loops.steps import Ended, Steps

_LEAST_DRAINING = 12  # steps
_LEAST_CHANGE = 0.02  # of a step


class Pace(NamedTuple):
    step_s: float
    loader_s: float  # the host's time for a step's batches


def measure(steps: Steps, least: int) -> Pace:
    """Of a usual step, without validation. A loader's workers hand batches over in bursts."""
    workers = max(1, steps.workers[0])
    laps, taken = Laps(steps.device.wait, steps.device.mark), []
    for _ in range(workers * math.ceil(least / workers)):
        timer = PhaseTimer(steps, waits=False)
        taken.append((steps.advance(timer), timer.seconds["data"]))
        laps.end_one()
    paces = [
        (steps.is_usual(step), Pace(seconds - step.validation_s, loader_s))
        for (step, loader_s), seconds in zip(taken, laps.seconds(), strict=True)
    ]
    usual = [pace for is_usual, pace in paces if is_usual] or [pace for _, pace in paces]
    middle = fmean if workers > 1 else median
    return Pace(middle(pace.step_s for pace in usual), middle(pace.loader_s for pace in usual))


def once_drained(steps: Steps, first: Pace, has_time: Callable[[], bool]) -> Pace:
    """While we were slow, a loader may have worked ahead. It shows its pace once that is used."""
    with suppress(Ended):
        for _ in range(max(_LEAST_DRAINING, 4 * steps.workers[1])):
            if has_time():
                steps.advance()
        later = measure(steps, LEAST_LAPS)
        if later.loader_s > first.loader_s + _LEAST_CHANGE * first.step_s:
            return later
    return first
