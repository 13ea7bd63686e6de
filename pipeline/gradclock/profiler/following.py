"""A timeline on one step of a loop that is already running."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from gradclock.profiler.charges import Site
from gradclock.profiler.parts import Makers
from gradclock.profiler.timeline import Timeline
from gradclock.results.records import COMMUNICATION
from gradclock.runner.loops.steps import Backward, Ended, Listener, Steps
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import HIDDEN, LIBRARY, USER, calling_line, rank

_CLIPPING = {clip_grad_norm_.__name__, clip_grad_value_.__name__}
_SAVING = {("torch.serialization", "save"), ("safetensors.torch", "save_file")}
_CALLS_A_LOOK = 16  # at the clock
_THIN = 3  # a library that puts no more frames between is a wrapper, and no framework


def _frames(frame: FrameType | None) -> list[FrameType]:
    """Outermost first, without torch's and ours."""
    found = []
    while frame:
        if rank(frame.f_code.co_filename) != HIDDEN:
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


class Following(Listener):
    """Outside the named phases, time is `other` until a model runs or a graph grows."""

    def __init__(self, timeline: Timeline, makers: Makers, steps: Steps) -> None:
        self.timeline, self.makers, self.steps = timeline, makers, steps
        self.deadline = math.inf  # at which it ends the loop, and notes the line
        self.late_at: tuple[str, int] | None = None
        self.is_ours = not steps.finds_ends  # then a phase goes on until the next begins
        self.latest = "forward"
        self.inside: list[str] = []
        self.homes: dict[str, Site] = {}  # by phase: the line that has torch's own time in it
        self.is_running = self.is_saving = self.ran_compiled = False
        self.saves: set[tuple[str, int]] = set()  # the lines that wrote a checkpoint
        self.loader: object = None
        self.batches: list[Any] = []
        self.on_batch: Callable[[Any], None] = lambda item: None
        self.on_update: Callable[[], None] = lambda: None
        self.on_backward: Callable[[Backward], None] = lambda backward: None
        self.fetches: dict[int, list[int]] = defaultdict(list)  # by loader: the mark before each

    def start(self, frame: FrameType) -> None:
        self.number, self.is_running = private.next_sequence_number(), True
        self.timeline.start(self._on_call, _frames(frame))

    def stop(self) -> None:
        if self.is_running:
            self.is_running = False
            self._end_phase()
            self.timeline.stop(_frames(sys._getframe()))

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self.is_saving:
            return None
        if frame.f_code.co_name in _CLIPPING and rank(frame.f_code.co_filename) == HIDDEN:
            return self._clip(frame) if self.inside[-1:] in ([], ["closure"]) else None
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _SAVING:
            return self._save(frame)
        if not self.timeline.called % _CALLS_A_LOOK and time.monotonic() > self.deadline:
            self.late_at = self.timeline.site.occasion or self.timeline.site[:2]
            self.steps.end(Ended())
        self.ran_compiled = self.ran_compiled or private.runs_compiled(frame.f_code)
        return self.timeline.on_call(frame, event, arg)

    def _save(self, frame: FrameType) -> Any:
        """All of it is charged to the line that asks for it."""

        def on_return(frame: FrameType, event: str, arg: Any) -> None:
            self.is_saving = event != "return"

        self.saves.add(self.timeline.site[:2])
        self.is_saving, frame.f_trace_lines = True, False
        return on_return

    def _clip(self, frame: FrameType) -> Any:
        def on_return(frame: FrameType, event: str, arg: Any) -> Any:
            if event == "return":
                self._end_phase()
                self.inside.pop()

        self._end_phase()
        self.inside.append("optimizer")
        frame.f_trace_lines = False
        return on_return

    def _end_phase(self) -> None:
        before, self.number = self.number, private.next_sequence_number()
        if self.inside[-1:] not in ([], ["closure"]):
            self.timeline.label(self.inside[-1])
        elif self.is_ours:
            self.timeline.label(self.latest if self.number == before else "forward")
        elif self.number == before:
            self.timeline.label("other")
        else:
            self.timeline.label_until_a_model("other")
            self.timeline.label("forward")

    def _home(self, subject: object) -> Site:
        """The user's line that calls it, or where a framework does, the line that built it."""
        here = self.timeline.site
        callers = _frames(sys._getframe())
        is_direct = any(rank(f.f_code.co_filename) == USER for f in callers[-1 - _THIN :])
        return (
            here if is_direct else self.makers.site(subject, here)._replace(occasion=here.occasion)
        )

    def _note_fetch(self, loader: object) -> None:
        self.fetches[id(loader)].append(len(self.timeline.times) - 1)
        self.timeline.with_loaders.add(self.timeline.site.occasion)
        self.loader = loader

    def cut_short(self, loader: object, taken: int, length: int) -> None:
        """All since its first batch was done with stands for the rest too."""
        if len(fetches := self.fetches[id(loader)]) > taken:
            marks = self.timeline.marks_since(fetches[1 - taken])
            self.timeline.stand_ins.append((marks, (length - 1) / (taken - 1)))

    def enter(self, phase: str, subject: Any) -> None:
        self._end_phase()
        self.inside.append(phase)
        if isinstance(subject, Backward):
            self.on_backward(subject)
            for root in subject.roots:
                self.timeline.watch_backward(root)
            self.timeline.enter(self.timeline.site, rank=max(LIBRARY, self.timeline.stack[-1].rank))
        elif phase == COMMUNICATION:
            self.timeline.enter(self.timeline.site)
        elif phase == "closure":
            site = Site(*(calling_line() or self.timeline.default[:2]), "")
            self.timeline.enter(site, is_inside=False)
        else:
            if phase == "data":
                self._note_fetch(subject)
            elif phase == "optimizer":
                self.on_update()
            self.homes[phase] = self._home(subject)
            self.timeline.enter(self.homes[phase])

    def leave(self, phase: str, result: Any) -> None:
        self._end_phase()
        self.latest = self.inside.pop()
        self.timeline.leave()
        if phase == "data":
            self.on_batch(result)

    def may_validate(self) -> None:
        self.validation = len(self.timeline.times) - 1

    def validated(self) -> None:
        self.timeline.validations.append(self.timeline.marks_since(self.validation))
