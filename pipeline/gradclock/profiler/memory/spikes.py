"""The lines at which the process's own peak rises, as while it loads data or after its loop."""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from gradclock.profiler.memory import uses
from gradclock.profiler.upcoming import users_frames
from gradclock.runner.loops.steps import Steps
from gradclock.runner.workers import serving
from gradclock.torch_ext.frames import Line

_PERIOD_S, _MANY_LOOKS = 0.025, 4


class Spikes:
    """A thread looks now and then. What rises while we record operators may be our own."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.is_ours = steps, False
        self.rises: list[tuple[list[Line], int]] = []  # each with the user's lines, innermost first
        self.highest = 0  # that a line of the loop's raised it to

    def latest(self, nbytes: int) -> Counter[Line]:
        """The rises that made up the last so many bytes of the peak.

        Where a loop raises it bit by bit, our looks tell little of the line, so its code must.
        """
        lines, adding = Counter[Line](), [uses.line_that_adds(stack) for stack, _ in self.rises]
        looks = Counter(adding)
        for (stack, rise), adds in zip(self.rises[::-1], adding[::-1], strict=True):
            if lines.total() < nbytes:
                lines[adds if adds and looks[adds] >= _MANY_LOOKS else stack[0]] += rise
        return lines

    def _watch(self, is_over: threading.Event) -> None:
        device, peak = self.steps.device, self.steps.device.peak_bytes()
        while not is_over.wait(_PERIOD_S):
            frames = users_frames(sys._current_frames()[self.steps.thread])
            stack = [(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
            del frames  # which hold the loop's variables
            before, peak = peak, self.steps.device.peak_bytes()
            if device is not self.steps.device:
                device, self.rises, self.highest = self.steps.device, [], 0
            elif peak > before and stack and not self.is_ours:
                self.rises.append((stack, peak - before))
                self.highest = peak

    def _start(self) -> None:
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=[self._is_over])
        self._thread.start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._start()
        serving.line.after_fork.append(self._start)
        try:
            yield
        finally:
            serving.line.after_fork.remove(self._start)
            self._is_over.set()
            self._thread.join()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_ours = True
        try:
            yield
        finally:
            self.is_ours = False
