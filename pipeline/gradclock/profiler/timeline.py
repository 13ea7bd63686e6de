"""Which line of the user's code is responsible at each moment of a pass.

Forward time follows Python's line events, so that it includes work outside torch. Each event also
notes autograd's sequence number, which later tells the line that made each backward node.
"""

import sys
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from types import FrameType
from typing import Any

from torch import Tensor

from gradclock.profiler.charges import Site, Spot
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import HIDDEN, USER, rank_of
from gradclock.torch_ext.graphs import make_room_to_free

ACCUMULATE = "torch::autograd::AccumulateGrad"
_MOST_PER_EVENT_S = 3e-6


def medians(passes: Sequence[dict[Spot, float]]) -> dict[Spot, float]:
    spots = {spot for seconds in passes for spot in seconds}
    return {spot: median(p.get(spot, 0.0) for p in passes) for spot in spots}


class Timeline:
    """One pass. `modules` gives each module's name and the line that built it, by id.

    With `wait`, a line's time includes the device's work that it queued.
    """

    def __init__(
        self, modules: dict[int, Site], default: Site, wait: Callable[[], None] | None = None
    ) -> None:
        self.modules, self.default, self.wait = modules, default, wait
        self.stack = [(default, HIDDEN)]  # the responsible site, and the rank of its code
        self.entered = [0]  # the places in the stack that no frame has: a node's line goes there
        self.node = ""
        self.handles: list[Any] = []
        self.fresh: list[Any] = []  # the nodes that the latest loss added to `graph`
        self.times: list[int] = []
        self.numbers: list[int] = []
        self.places: list[tuple[Site, str] | None] = []  # None while we do our own work
        self.phases: list[str] = []
        self.first_number = private.next_sequence_number()
        self.graph: dict[Any, Site] = {}
        self.graph_size = 0
        self.old_nodes: Counter[Site] = Counter()
        self.on_loss: Callable[[Tensor], None] = lambda loss: None  # once `graph` is filled

    @property
    def site(self) -> Site:
        return self.stack[-1][0]

    def _mark(self, ours: bool = False) -> None:
        if self.wait:
            self.wait()
        self.times.append(time.time_ns())
        self.numbers.append(private.next_sequence_number())
        self.places.append(None if ours else (self.stack[-1][0], self.node))

    def on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code, frame.f_trace = frame.f_code, None  # a generator keeps an earlier pass's
        kind = rank_of(frame)
        if kind == HIDDEN and code.co_name != "forward":
            return None
        site, outer = self.stack[-1]
        built = (
            self.modules.get(id(frame.f_locals.get("self"))) if code.co_name == "forward" else None
        )
        follows_lines = kind == USER or HIDDEN < kind >= outer
        if not (follows_lines or built):
            return None
        if built:
            site = (
                built if outer == HIDDEN and not self.node else site._replace(module=built.module)
            )
        frame.f_trace_lines = follows_lines
        self.stack.append((site, max(kind, outer)))
        self._mark()
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            site, kind = self.stack[-1]
            self.stack[-1] = Site(frame.f_code.co_filename, frame.f_lineno, site.module), kind
            self._mark()
        elif event == "return":
            self.stack.pop()
            self._mark()
        return self._on_line

    def _on_node(self, site: Site, name: str, *gradients: Any) -> None:
        base = self.entered[-1]
        self.stack[base], self.node = (site, self.stack[base][1]), name
        self._mark()

    def watch_backward(self, loss: Tensor, releases: bool = False) -> Tensor:
        """Hook each node. A leaf's accumulation, and an earlier pass's node, go to their user.

        With `releases`, what follows the last accumulation is charged to no line of the model.
        """
        self._mark(ours=True)
        tracer = sys.gettrace()
        sys.settrace(None)
        waiting, self.fresh = [(loss.grad_fn, self.site)], []
        while waiting:
            node, site = waiting.pop()
            if node is None or node in self.graph:
                continue
            name, number = node.name(), private.sequence_number(node)
            if name != ACCUMULATE and number < self.first_number:
                self.old_nodes[site] += 1
            elif name != ACCUMULATE:
                site = (self.places[bisect_right(self.numbers, number) - 1] or (site,))[0]
            self.graph[node] = site
            self.fresh.append(node)
            self.handles.append(node.register_prehook(partial(self._on_node, site, name)))
            if releases and name == ACCUMULATE:
                self.handles.append(node.register_hook(partial(self._on_node, self.default, "")))
            waiting += [(parent, site) for parent, _ in node.next_functions]
        self.on_loss(loss)
        self.graph_size = len(self.graph)
        make_room_to_free(self.graph_size)
        sys.settrace(tracer)
        self._mark()
        return loss

    def end(self, phase: str, home: Site | None = None) -> None:
        """All since the last phase's end was this phase. `home` has its time outside any line."""
        for index in range(len(self.phases), len(self.places)) if home else ():
            if home and self.places[index] == (self.default, ""):
                self.places[index] = home, ""
        self.stack[0], self.node = (self.default, HIDDEN), ""
        self.label(phase)

    def label(self, phase: str) -> None:
        self.phases += [phase] * (len(self.times) - len(self.phases))
        self._mark()

    def label_until_a_model(self, phase: str) -> None:
        """Or until the first line that makes an autograd node."""
        for index in range(len(self.phases), len(self.times) - 1):
            place = self.places[index]
            if (place and place[0].module) or self.numbers[index + 1] > self.numbers[index]:
                return
            self.phases.append(phase)

    def enter(self, site: Site) -> None:
        """Until `leave`, this line has the time of whatever is not the user's own code."""
        self.entered.append(len(self.stack))
        self.stack.append((site, USER))
        self._mark()

    def leave(self) -> None:
        del self.stack[self.entered.pop() :]
        self.node = ""
        self._mark()

    def forget(self, since: int) -> None:
        self.places[since:] = [None] * (len(self.places) - since)
        self._mark()

    def start(self, tracer: Any, running: Sequence[FrameType] = ()) -> None:
        """`running` are the frames that have begun already, outermost first."""
        self.previous = sys.gettrace(), {frame: frame.f_trace for frame in running}
        self._mark()
        for frame in running:
            if follow := self.on_call(frame, "call", None):
                frame.f_trace = follow
                if frame.f_trace_lines:
                    follow(frame, "line", None)
        self.forget(0)
        sys.settrace(tracer)

    def stop(self, running: Sequence[FrameType] = ()) -> None:
        sys.settrace(self.previous[0])
        for frame in running:
            frame.f_trace, frame.f_trace_lines = self.previous[1].get(frame), True
        for handle in self.handles:
            handle.remove()
        self.graph, self.fresh, self.previous = {}, [], (None, {})

    def run(self, call: Callable[[], None]) -> "Timeline":
        self.start(self.on_call)
        try:
            call()
        finally:
            self.stop()
        return self

    def spot(self, index: int) -> Spot | None:
        place = self.places[index] if 0 <= index < len(self.phases) else None
        return place and Spot(place[0], self.phases[index], place[1])

    def spot_at(self, moment: int) -> Spot | None:
        return self.spot(bisect_right(self.times, moment) - 1)

    def seconds(self, untraced_s: float | None = None) -> dict[Spot, float]:
        """Given the pass's true time, the cost of tracing is taken off, an equal part an event."""
        spent: dict[Spot, float] = defaultdict(float)
        events: Counter[Spot] = Counter()
        for index in range(len(self.phases)):
            if spot := self.spot(index):
                spent[spot] += (self.times[index + 1] - self.times[index]) / 1e9
                events[spot] += 1
        if untraced_s is None:
            return spent
        each = min(_MOST_PER_EVENT_S, max(0, sum(spent.values()) - untraced_s) / events.total())
        spent = {spot: max(s - each * events[spot], s / 10) for spot, s in spent.items()}
        scale = untraced_s / sum(spent.values())
        return {spot: s * min(scale, 1) for spot, s in spent.items()}
