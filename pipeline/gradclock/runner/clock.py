"""The one clock. It waits for the device before it starts and before it stops."""

import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from gradclock.host import queued_seconds


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def now() -> float:
    return time.perf_counter()


class Laps:
    """Times steps in a row by a device's own marks, with no wait between them.

    In training, the host's work hides behind the kernels of earlier steps. So an untimed step or
    more must run just before this is made, to fill the queue.
    """

    def __init__(self, wait: Callable[[], Any], mark: Callable[[], Any]) -> None:
        self.wait, self.mark, self.marks = wait, mark, [mark()]

    def end_one(self) -> None:
        self.marks.append(self.mark())

    def seconds(self) -> list[float]:
        self.wait()
        return [first.elapsed_time(second) / 1e3 for first, second in pairwise(self.marks)]


@dataclass(frozen=True)
class Clock:
    wait: Callable[[], Any]
    now: Callable[[], float] = now
    preemptions: Callable[[], int] = _preemptions
    queued: Callable[[], float] = queued_seconds
    mark: Callable[[], Any] | None = None  # for calls that overlap, which `Laps` then times

    def _laps(self, call: Callable[[], Any], calls: int, mark: Callable[[], Any]) -> list[float]:
        call()
        laps = Laps(self.wait, mark)
        for _ in range(calls):
            call()
            laps.end_one()
        return laps.seconds()

    def block(self, call: Callable[[], Any], calls: int = 1) -> float:
        """Seconds per call. Each result is dropped at once."""
        if self.mark:
            return fmean(self._laps(call, calls, self.mark))
        self.wait()
        start = self.now()
        for _ in range(calls):
            call()
        self.wait()
        return (self.now() - start) / calls

    def unpreempted(self, take: Callable[[], float], tries: int) -> list[float]:
        """Take a block again while another process had the core during it. The last one counts.

        A long block is the likelier to be taken again, so a rare slow call needs `series`.
        """
        times = []
        for _ in range(tries):
            before = self.preemptions()
            times.append(take())
            if self.preemptions() == before:
                break
        return times

    def series(self, call: Callable[[], Any], calls: int, blocks: int) -> list[float]:
        """Blocks in a row, with no call left out, less any time spent waiting for a core."""
        if self.mark:
            laps = self._laps(call, calls * blocks, self.mark)
            return [fmean(laps[i : i + calls]) for i in range(0, len(laps), calls)]
        times = []
        for _ in range(blocks):
            before = self.queued()
            seconds = self.block(call, calls)
            lost = (self.queued() - before) / calls
            times.append(seconds - lost if lost < seconds else seconds)
        return times

    def calibrate(self, call: Callable[[], Any], block_s: float) -> float:
        """Warm up with ever longer blocks until one lasts `block_s`; return seconds per call.

        Unless blocks are long it is the best of three, as one held up would cost the case rounds.
        """
        calls = 1
        while (seconds := self.block(call, calls)) * calls < block_s:
            calls *= 2
        if seconds * calls > 10 * block_s:
            return seconds
        return min(seconds, self.block(call, calls), self.block(call, calls))

    def phases(
        self, run: Callable[[], Iterator[str]], calls: int = 1, waiting: bool = True
    ) -> dict[str, float]:
        """Seconds per call in each phase, where `run` yields a phase's name as it ends.

        Without `waiting` this is the usual mistake: a phase is charged only for queueing its work,
        and the rest lands on whatever reads a result next, here the phase `rest`.
        """
        spent: dict[str, float] = defaultdict(float)
        for _ in range(calls):
            self.wait()
            last = self.now()
            for phase in run():
                if waiting:
                    self.wait()
                spent[phase] += (now := self.now()) - last
                last = now
            if not waiting:
                self.wait()
                spent["rest"] += self.now() - last
        return {phase: seconds / calls for phase, seconds in spent.items()}
