"""A loop's own timings of work that it has only queued on the device."""

import sys
import time
from collections import defaultdict
from itertools import pairwise
from statistics import median
from types import FrameType
from typing import Any, NamedTuple

from gradclock.runner.loops.steps import Listener, Steps
from gradclock.torch_ext.frames import USER, Line, rank

_CLOCKS = [
    vars(time)[name + unit]
    for name in ("time", "perf_counter", "monotonic")
    for unit in ("", "_ns")
]
_TIMES_OFF = 1.5
_LEAST_SHARE = 0.05


class Misreading(NamedTuple):
    first: Line
    second: Line
    read_s: float
    true_s: float


class _Readings(Listener):
    def __init__(self, steps: Steps, waits: bool) -> None:
        self.steps, self.waits = steps, waits
        self.taken: list[tuple[Line, float]] = []

    def _note(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function in _CLOCKS and rank(frame.f_code.co_filename) == USER:
            if self.waits:
                self.steps.device.wait()
            self.taken.append(((frame.f_code.co_filename, frame.f_lineno), self.steps.now()))

    def start(self, frame: FrameType) -> None:
        sys.setprofile(self._note)

    def stop(self) -> None:
        sys.setprofile(None)


def _spans(steps: Steps, waits: bool) -> dict[tuple[Line, Line], float]:
    """From each reading of a clock to the next, which may lie in the next step."""
    spans, readings = defaultdict(list), _Readings(steps, waits)
    for _ in range(4):
        steps.advance(readings)
    for (first, began), (second, ended) in pairwise(readings.taken):
        spans[first, second].append(ended - began)
    return {lines: median(seconds) for lines, seconds in spans.items()}


def misreadings(steps: Steps) -> list[Misreading]:
    if not (read := _spans(steps, waits=False)):
        return []
    true, least = _spans(steps, waits=True), _LEAST_SHARE * steps.history[-1].seconds
    return [
        Misreading(*lines, read[lines], true[lines])
        for lines in read.keys() & true.keys()
        if true[lines] > max(_TIMES_OFF * read[lines], read[lines] + least)
    ]
