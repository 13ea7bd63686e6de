"""A loop's true pace on a device that queues its work: steps in a row, with nothing traced."""

from collections.abc import Callable
from contextlib import suppress

from gradclock.profiler.traces.activity import Pace
from gradclock.runner.clock import Laps
from gradclock.runner.loops.phases import PhaseTimer
from gradclock.runner.loops.steps import Ended, Steps

_LAPS, _LEAST_DRAINING = 4, 12  # steps
_LEAST_CHANGE = 0.02  # of a step


def measure(steps: Steps) -> Pace:
    """Without validation."""
    burst = max(1, steps.workers[0])
    steps.advance()
    laps, validating, loading = Laps(steps.device.wait, steps.device.mark), [], []
    for _ in range(max(_LAPS, burst)):
        timer = PhaseTimer(steps, waits=False)
        validating.append(steps.advance(timer).validation_s)
        loading.append(timer.seconds["data"])
        laps.end_one()
    training = [lap - less for lap, less in zip(laps.seconds(), validating, strict=True)]
    return Pace.of(training, loading, burst)


def once_drained(steps: Steps, first: Pace, has_time: Callable[[], bool]) -> Pace:
    """While we were slow, a loader may have worked ahead. It shows its pace once that is used."""
    with suppress(Ended):
        for _ in range(max(_LEAST_DRAINING, 4 * steps.workers[1])):
            if has_time():
                steps.advance()
        later = measure(steps)
        if later.loader_s > first.loader_s + _LEAST_CHANGE * first.step_s:
            return later
    return first
