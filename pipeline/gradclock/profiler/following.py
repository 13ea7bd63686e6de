"""A timeline on one step of a loop that is already running."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from gradclock.profiler.charges import Site
from gradclock.profiler.parts import Makers
from gradclock.profiler.timeline import Timeline
from gradclock.runner.loops.roots import variable_of
from gradclock.runner.loops.steps import Backward, Listener, Steps
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import HIDDEN, USER, calling_line, rank

_CLIPPING = {clip_grad_norm_.__name__, clip_grad_value_.__name__}
_SAVING = {("torch.serialization", "save"), ("safetensors.torch", "save_file")}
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
        self.timeline, self.makers = timeline, makers
        self.is_ours = not steps.finds_ends  # then a phase goes on until the next begins
        self.latest = "forward"
        self.inside: list[str] = []
        self.homes: dict[str, Site] = {}  # by phase: the line that has torch's own time in it
        self.is_aimed = self.is_running = self.is_saving = self.ran_compiled = False
        self.saves: set[tuple[str, int]] = set()  # the lines that wrote a checkpoint
        self.loader: object = None
        self.loader_name = ""
        self.batches: list[Any] = []
        self.on_batch: Callable[[Any], None] = self.batches.append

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
        return here if is_direct else self.makers.site(subject, here)

    def enter(self, phase: str, subject: Any) -> None:
        self._end_phase()
        self.inside.append(phase)
        if isinstance(subject, Backward):
            self.is_aimed = subject.is_aimed
            for root in subject.roots:
                self.timeline.watch_backward(root)
            self.timeline.enter(self.timeline.site)
        elif phase == "closure":
            self.timeline.enter(Site(*(calling_line() or self.timeline.default[:2]), ""))
        else:
            if phase == "data" and subject is not self.loader:
                self.loader, self.loader_name = subject, variable_of(subject)
            self.homes[phase] = self._home(subject)
            self.timeline.enter(self.homes[phase])

    def leave(self, phase: str, result: Any) -> None:
        self._end_phase()
        self.latest = self.inside.pop()
        self.timeline.leave()
        if phase == "data":
            self.on_batch(result)

    def may_validate(self) -> None:
        self.validation = len(self.timeline.times)

    def validated(self) -> None:
        self.timeline.forget(self.validation)
