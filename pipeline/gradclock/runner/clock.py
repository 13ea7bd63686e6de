"""The one clock. It waits for the device before it starts and before it stops."""

import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gradclock.host import queued_seconds


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


@dataclass(frozen=True)
class Clock:
    wait: Callable[[], Any]
    now: Callable[[], float] = time.perf_counter
    preemptions: Callable[[], int] = _preemptions
    queued: Callable[[], float] = queued_seconds

    def block(self, call: Callable[[], Any], calls: int = 1) -> float:
        """Seconds per call. Each result is dropped at once."""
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
