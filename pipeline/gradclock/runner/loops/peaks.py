"""Taking a timed loop on to its peak of memory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gradclock.errors import BadInput
from gradclock.runner.loops import limits
from gradclock.runner.loops.hurrying import hurried
from gradclock.runner.loops.steps import Ended, Finished, Steps
from gradclock.runner.workers.requests import Peaked, ReachPeak


@contextmanager
def as_far_as_it_goes(steps: Steps) -> Iterator[None]:
    """A script may end, or fail as it does not expect a short epoch."""
    try:
        with suppress(Ended):
            yield
    except BadInput as error:
        if limits.is_out_of_memory(error) or not steps.iterations.was_cut:
            raise


def to_the_next_epoch(steps: Steps) -> None:
    before = len(steps.iterations.main_epochs())
    for _ in hurried(steps):
        steps.advance()
        if len(steps.iterations.main_epochs()) > before:
            break


def _go_past_an_epoch(steps: Steps, least_steps: int, request: ReachPeak) -> None:
    end = time.monotonic() + request.most_s
    if not steps.iterations.can_be_cut:
        for number in range(max(least_steps, request.most_steps)):
            if number >= least_steps and steps.world.on_any(time.monotonic() > end):
                break
            steps.advance()
        return
    if len(steps.iterations.main_epochs()) < 2:
        to_the_next_epoch(steps)
    end = time.monotonic() + request.validating_s
    for _ in range(request.most_epochs - 1):  # a validation may come only after some
        if not steps.world.on_any(time.monotonic() > end):
            to_the_next_epoch(steps)


def reach_peak(steps: Steps, least_steps: int, request: ReachPeak) -> Peaked:
    passes, device = steps.iterations, steps.device
    in_workers = limits.in_workers() if passes.workers[0] and not device.queues_work else 0
    before, passes.most_s = device.peak_bytes() + in_workers, request.validating_s
    with as_far_as_it_goes(steps):
        _go_past_an_epoch(steps, least_steps, request)
    is_an_epoch_each = all(step.number_of("epochs") for step in steps.history)
    return Peaked(
        device.peak_bytes() + in_workers,
        before,
        limits.available(device),
        isinstance(steps.ended, Finished) or len(passes.main_epochs()) > 1 or is_an_epoch_each,
        0 if steps.ended else max(0, len(passes.main_epochs()) - 1),
    )
