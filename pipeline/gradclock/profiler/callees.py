"""What each line's time outside torch goes to: the function that it calls, and the memory."""

import sys
import time
import tracemalloc
from collections import Counter, defaultdict
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

from gradclock.profiler.allocations import tracing_python
from gradclock.profiler.charges import Site
from gradclock.profiler.evidence import Callee
from gradclock.profiler.timeline import Timeline
from gradclock.runner.workers.heap import collect_in_full
from gradclock.torch_ext.frames import PACKAGE, Line

_OURS = str(PACKAGE / "profiler")


class _Call(NamedTuple):
    line: Line
    name: str
    callee: object  # a builtin, or a frame
    began: float


def _name(frame: FrameType, function: Any) -> str:
    """Of a builtin `function`, or else of the frame's."""
    if function is None:
        if frame.f_code is collect_in_full.__code__:
            return "gc.collect"
        module = str(frame.f_globals.get("__name__")).partition(".")[0]
        return f"{module}.{frame.f_code.co_qualname}"
    if module := (function.__module__ or "").partition(".")[0]:
        return f"{module}.{function.__name__}".removeprefix("builtins.")
    return function.__qualname__  # a method


class Callees(Timeline):
    """Python and NumPy tell `tracemalloc` of their memory. Torch's is not among it."""

    def __init__(self, modules: dict[int, Site], default: Site, usual: set[Line] | None) -> None:
        super().__init__(modules, default, usual=usual)
        self.filled, self.held = Counter[Line](), 0
        self.spent: dict[Line, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self.open: dict[FrameType, _Call] = {}  # by the calling frame

    def _mark(self, ours: bool = False) -> None:
        held, peak = tracemalloc.get_traced_memory()
        if self.places and (place := self.places[-1]):
            self.filled[place[0][:2]] += peak - self.held
        super()._mark(ours)
        tracemalloc.reset_peak()
        self.held = held

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        is_builtin = event.startswith("c_")
        if not (caller := frame if is_builtin else frame.f_back):
            return
        callee = function if is_builtin else frame
        if call := self.open.get(caller):  # a builtin may call Python's functions in its turn
            if call.callee == callee and not event.endswith("call"):
                self.spent[call.line][call.name] += time.perf_counter() - call.began
                del self.open[caller]
        elif not event.endswith("call"):
            return
        elif caller.f_trace and caller.f_trace_lines:
            line = caller.f_code.co_filename, caller.f_lineno
            is_followed = not is_builtin and frame.f_trace and frame.f_trace_lines
            if not (is_followed or frame.f_code.co_filename.startswith(_OURS)):
                name = _name(frame, function if is_builtin else None)
                self.open[caller] = _Call(line, name, callee, time.perf_counter())

    def start(self, *args: Any) -> None:
        self.before, self.tracing = sys.getprofile(), ExitStack()
        self.tracing.enter_context(tracing_python())
        super().start(*args)
        sys.setprofile(self._on_event)

    def stop(self, *args: Any) -> None:
        sys.setprofile(self.before)
        super().stop(*args)
        self.tracing.close()
        self.open = {}

    def found(self) -> dict[Line, Callee]:
        """A function is named if it has most of its line's time."""
        lines = defaultdict[Line, float](float)
        for spot, seconds in self.seconds().items():
            lines[spot.site[:2]] += seconds
        found = {}
        for line, seconds in lines.items():
            spent = self.spent[line]
            name = next((name for name in spent if 2 * spent[name] > seconds), "")
            found[line] = Callee(name, self.filled[line])
        return found
