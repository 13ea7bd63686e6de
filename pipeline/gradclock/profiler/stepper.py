"""Taking a loop's steps, plain or followed, within the time that `explain` has."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch

from gradclock.profiler.anomaly import AnomalySwitch
from gradclock.profiler.charges import Site
from gradclock.profiler.evidence import Op
from gradclock.profiler.following import Following
from gradclock.profiler.memory.spikes import Spikes
from gradclock.profiler.parts import Makers
from gradclock.profiler.readers import Readers
from gradclock.profiler.rounds import Rounds
from gradclock.profiler.timeline import NodeMakers, Timeline
from gradclock.runner.loops.phases import PhaseTimer
from gradclock.runner.loops.steps import Listener, Step, Steps
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import Line
from gradclock.torch_ext.gradient_reads import gradient_reads

Seen = TypeVar("Seen")
ENOUGH_S = 18.0
_TRIES = 4  # for a step like the others


class Stepper:
    """`default` has the time of no other line. Most probes take some multiple of `seconds`.

    With `is_disposable`, the loop runs only for our sake, so looking at it may change its results.
    """

    def __init__(
        self, steps: Steps, default: Site, seconds: float = 0.5, is_disposable: bool = False
    ) -> None:
        self.steps, self.default, self.seconds = steps, default, seconds
        self.is_disposable = is_disposable
        self.makers, self.readers, self.anomaly = Makers(), Readers(), AnomalySwitch()
        self.modules: dict[int, Site] = {}
        self.usual_lines: set[Line] | None = None  # that both of the first followed steps ran
        self.spikes = Spikes(steps)
        self.followed, self.latest = 0, NodeMakers()
        self.saves: set[Line] = set()  # the lines that wrote a checkpoint
        self.with_models: set[Line | None] = set()  # the occasions that ran a model
        self.settlements: list[Callable[[], None]] = []  # each revises a recording's verdicts
        self.warnings: list[str] = []
        self.began = time.monotonic()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around all of the loop that is to be seen, from before its models are built."""
        with (
            self.makers.watching(),
            gradient_reads(self.readers.note),
            self.anomaly.watching(),
            self.steps.watching(),
        ):
            yield

    def spent_s(self) -> float:
        return time.monotonic() - self.began

    def may_spend(self, seconds: float) -> bool:
        """Whether so much more fits in `ENOUGH_S`, or in 12 steps if those take longer."""
        quickest = min(step.seconds for step in self.steps.history[-8:])
        return self.spent_s() + seconds < max(ENOUGH_S, 12 * quickest)

    def has_time(self) -> bool:
        return self.may_spend(3 * min(step.seconds for step in self.steps.history[-2:]))

    def usual(self, take: Callable[[], tuple[Step, Seen]]) -> Seen:
        """What `take` gives for a step like the others, if one comes soon."""
        for _ in range(_TRIES):
            step, seen = take()
            if self.steps.is_usual(step) or not self.has_time():
                break
        return seen

    @property
    def waits_for_workers(self) -> bool:
        """Whether the wait for a batch has to be timed apart. A device's trace shows it."""
        return self.steps.iterations.workers[0] > 0 and not self.steps.device.queues_work

    def plain(self) -> tuple[Step, float]:
        """A step by itself, with all the device's work for it, and with no wait for workers."""
        if self.waits_for_workers:
            step = self.steps.advance(timer := PhaseTimer(self.steps))
            return step, step.seconds - step.blocked - timer.seconds["data"]
        device, now = self.steps.device, self.steps.now
        device.wait()
        step, ended = self.steps.advance(), now()
        device.wait()
        return step, step.seconds - step.blocked + (now() - ended if device.queues_work else 0)

    def timeline(self, waits: bool) -> Timeline:
        """If it `waits`, each line has the time of its own work on the device."""
        wait = self.steps.device.wait if waits and self.steps.device.queues_work else None
        return Timeline(self.modules, self.default, wait, self.usual_lines)

    def rounds(self, ops: list[Op]) -> Rounds:
        return Rounds(self.modules, self.default, ops, self.usual_lines)

    def follow(self, timeline: Timeline) -> tuple[Step, Following]:
        following = Following(timeline, self.makers, self.steps)
        return self.advance(following), following

    def advance(self, listener: Listener) -> Step:
        if isinstance(listener, Following):
            listener.timeline.earlier = self.latest
        is_recorded = any(isinstance(m, private.OperatorMode) for m in private.active_modes())
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),  # a trace sees one thread
                self.spikes.paused() if is_recorded else nullcontext(),
            ):
                return self.steps.advance(listener)
        finally:
            if isinstance(listener, Following):
                self._learn(listener)

    def _learn(self, following: Following) -> None:
        lines, self.followed = following.timeline.lines, self.followed + 1
        if self.followed <= 2:
            self.usual_lines = lines if self.usual_lines is None else lines & self.usual_lines
        self.latest = following.timeline.makers()
        self.saves |= following.saves
        self.with_models |= following.timeline.with_models


@contextmanager
def collecting_by_hand() -> Iterator[None]:
    """For followed steps in a row, lest our own garbage pass for the loop's work."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
