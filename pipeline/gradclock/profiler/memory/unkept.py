"""Memory that grows where no census sees it, as in native code or a library's own variables."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gradclock.devices import Device
from gradclock.profiler.memory.census import variables
from gradclock.profiler.memory.watch import MemoryWatch, frames_of
from gradclock.runner.loops import limits
from gradclock.runner.loops.steps import Steps

_RISES, _STEADY = 4, 3  # so many rises in a row, with none so many times as steep as another
_SMALL_OBJECT_BYTES = 32  # at least, for each that Python keeps outside the heap
_MISCOUNTED_BYTES = 64  # by a census, for each small object
_OWN_BYTES = 1024  # that our record of a step takes on the host, at most


class Level(NamedTuple):
    """What is in use, without what a census sees."""

    step: float
    unkept: float
    small_objects: int
    resident: float = 0  # The gaps between small blocks may grow.
    in_workers: float = 0


class Meter:
    """Reads the bytes on the device. On the CPU, also Python's small objects and resident bytes."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.device, self.own = steps, steps.device, np.zeros(3)

    def _read(self) -> np.ndarray:
        # Before Python 3.13, a frame keeps the variables that we last saw until we look again.
        list(variables(frames_of(self.steps.loop.gr_frame)))
        gc.collect()
        objects = sys.getallocatedblocks() if self.device.kind == "cpu" else 0
        in_use = limits.in_use(self.device) + _SMALL_OBJECT_BYTES * objects
        return np.array([in_use, objects, self.device.held_bytes() if objects else 0])

    @contextmanager
    def our_work(self) -> Iterator[np.ndarray]:
        """Gives what is in use, without what such work has left."""
        before = self._read()
        yield before - self.own
        self.own += self._read() - before


def steady_rate(steps: Sequence[float], sizes: Sequence[float]) -> float:
    """In a step, if the latest sizes all rise alike. Otherwise 0."""
    points = list(zip(steps, sizes, strict=True))[-_RISES - 1 :]
    rates = [(b - a) / (end - start) for (start, a), (end, b) in pairwise(points)]
    is_steady = len(rates) == _RISES and 0 < max(rates) < _STEADY * min(rates)
    return (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0]) if is_steady else 0


def rate_of(levels: Sequence[Level], seen_rate: float, device: Device) -> float:
    """0 if it may be our own, or what a census that saw `seen_rate` has miscounted."""
    steps, unkept, objects, resident, _ = zip(*levels, strict=True) if levels else [()] * 5
    doubt = min(_MISCOUNTED_BYTES * steady_rate(steps, objects), seen_rate / 2)
    rate = max(steady_rate(steps, unkept), steady_rate(steps, resident))
    return rate if rate > doubt + _OWN_BYTES * (device.kind == "cpu") else 0


def rate_in_every_step(like: MemoryWatch) -> float:
    """Over a few plain steps, or just one if that adds nothing. 0 unless it is most of the growth.

    It counts the same variables as `like` does.
    """
    steps, device = like.steps, like.steps.device
    before = limits.in_use(device)
    steps.advance()
    if like.is_too_much or limits.in_use(device) - before <= _OWN_BYTES:
        return 0
    watch, meter, levels = MemoryWatch(like.stepper), Meter(steps), list[Level]()
    watch.named = like.named
    for step in range(_RISES + 1):
        steps.advance()
        with meter.our_work() as in_use:
            if not watch.census().is_whole:
                return 0
            levels.append(Level(step, in_use[0] - watch.counts[-1].total(device.kind), in_use[1]))
        if step and levels[-1].unkept - levels[-2].unkept <= _OWN_BYTES:
            return 0
    seen_rate = (watch.counts[-1].total(device.kind) - watch.counts[0].total(device.kind)) / _RISES
    rate = rate_of(levels, max(0, seen_rate), device)
    return rate if rate > seen_rate else 0
