"""Which line of the user's code is responsible at each moment of a pass.

Forward time follows Python's line events, so that it includes work outside torch. Each event also
notes autograd's sequence number, which later tells the line that made each backward node.
"""

import sys
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.evidence import OCCASIONAL, VALIDATION
from gradclock.results.records import COMMUNICATION
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import HIDDEN, USER, Line, rank_of
from gradclock.torch_ext.graphs import make_room_to_free

ACCUMULATE = "torch::autograd::AccumulateGrad"


class Tally(NamedTuple):
    """What one spot took while it was traced."""

    seconds: float
    marks: float
    calls: float  # of Python's functions, each of which costs the tracer a look


class NodeMakers(NamedTuple):
    """Which line made each autograd node of a step."""

    numbers: Sequence[int] = ()  # the next node's at each mark
    places: Sequence[tuple[Site, str] | None] = ()

    def site(self, number: int) -> Site | None:
        mark = bisect_right(self.numbers, number) - 1
        return (self.places[mark] or (None,))[0] if mark >= 0 else None

    def site_from_the_end(self, count: int) -> Site | None:
        return self.site(self.numbers[-1] - count) if self.numbers else None


@dataclass(slots=True)
class _Level:
    """A running function, or a phase."""

    site: Site  # that is responsible
    rank: int  # of that site's code
    occasion: Line | None = None  # that led here
    is_inside: bool = False  # a model or a phase, whose branches are no occasions


class Timeline:
    """One pass. `modules` gives each module's name and the line that built it, by id.

    With `wait`, a line's time includes the device's work that it queued. A line that is not among
    the `usual` ones is an occasion, and all that it calls has sites of its own.
    """

    def __init__(
        self,
        modules: dict[int, Site],
        default: Site,
        wait: Callable[[], None] | None = None,
        usual: Container[Line] | None = None,
    ) -> None:
        self.modules, self.default, self.wait, self.usual = modules, default, wait, usual
        self.stack = [_Level(default, HIDDEN)]
        self.lines: set[Line] = set()  # that ran
        self.occasions: set[Line] = set()
        self.with_models: set[Line | None] = set()  # the occasions that ran a model
        self.with_loaders: set[Line | None] = set()
        self.validations: list[range] = []  # of marks
        self.stand_ins: list[tuple[range, float]] = []  # marks, for so many times as much work
        self.called = 0
        self.calls_before: list[int] = []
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
        self.earlier = (
            NodeMakers()
        )  # of a step like the one before, which may have begun this graph
        self.old_nodes: Counter[Site] = Counter()
        self.on_loss: Callable[[Tensor], None] = lambda loss: None  # once `graph` is filled

    @property
    def site(self) -> Site:
        return self.stack[-1].site

    def _mark(self, ours: bool = False) -> None:
        if self.wait:
            self.wait()
        self.times.append(time.time_ns())
        self.numbers.append(private.next_sequence_number())
        self.calls_before.append(self.called)
        self.places.append(None if ours else (self.stack[-1].site, self.node))

    def on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code, frame.f_trace = frame.f_code, None  # a generator keeps an earlier pass's
        kind = rank_of(frame)
        self.called += 1
        if kind == HIDDEN and code.co_name != "forward":
            return None
        caller = self.stack[-1]
        site, outer = caller.site, caller.rank
        built = (
            self.modules.get(id(frame.f_locals.get("self"))) if code.co_name == "forward" else None
        )
        follows_lines = kind == USER or HIDDEN < kind >= outer
        if not (follows_lines or built):
            return None
        if built:
            self.with_models.add(site.occasion)
            site = (
                built if outer == HIDDEN and not self.node else site._replace(module=built.module)
            )
        frame.f_trace_lines = follows_lines
        is_inside = caller.is_inside or bool(built)
        self.stack.append(_Level(site, max(kind, outer), site.occasion, is_inside))
        self._mark()
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            level, line = self.stack[-1], (frame.f_code.co_filename, frame.f_lineno)
            occasion = level.occasion
            if not (occasion or level.is_inside):
                self.lines.add(line)
                if self.usual is not None and line not in self.usual:
                    self.occasions.add(occasion := line)
            level.site = Site(*line, level.site.module, occasion)
            self._mark()
        elif event == "return":
            self.stack.pop()
            self._mark()
        return self._on_line

    def _on_node(self, site: Site, name: str, *gradients: Any) -> None:
        self.stack[self.entered[-1]].site, self.node = site, name
        self._mark()

    def makers(self) -> NodeMakers:
        return NodeMakers(self.numbers, self.places)

    def watch_backward(self, loss: Tensor, releases: bool = False) -> Tensor:
        """Hook each node. A leaf's accumulation, and one from older steps, go to their user.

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
            maker = None
            if name != ACCUMULATE and number < self.first_number:
                self.old_nodes[site] += 1
                maker = self.earlier.site_from_the_end(self.first_number - number)
            elif name != ACCUMULATE:
                site = self.makers().site(number) or site
            self.graph[node] = home = maker._replace(occasion=site.occasion) if maker else site
            self.fresh.append(node)
            self.handles.append(node.register_prehook(partial(self._on_node, home, name)))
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
        self.stack[0], self.node = _Level(self.default, HIDDEN), ""
        self.label(phase)

    def label(self, phase: str) -> None:
        self.phases += [phase] * (len(self.times) - len(self.phases))
        self._mark()

    def label_until_a_model(self, phase: str) -> None:
        """Or until the first line that makes an autograd node. `label` must follow."""
        self._mark(ours=True)  # the search takes long after a loop in Python
        for index in range(len(self.phases), len(self.times) - 1):
            place = self.places[index]
            if (place and place[0].module) or self.numbers[index + 1] > self.numbers[index]:
                return
            self.phases.append(phase)

    def enter(self, site: Site, is_inside: bool = True, rank: int = USER) -> None:
        """Until `leave`, this line has the time of whatever code is below that rank."""
        self.entered.append(len(self.stack))
        self.stack.append(_Level(site, rank, site.occasion, is_inside))
        self._mark()

    def leave(self) -> None:
        del self.stack[self.entered.pop() :]
        self.node = ""
        self._mark()

    def marks_since(self, first: int) -> range:
        self._mark()
        return range(first, len(self.times) - 1)

    def start(self, tracer: Any, running: Sequence[FrameType] = ()) -> None:
        """`running` are the frames that have begun already, outermost first.

        A library's frame among them is the loop itself, so its own lines count.
        """
        usual, self.usual = self.usual, None
        traced = (frame for frame in running if frame.f_trace)  # a held frame keeps its variables
        self.previous = sys.gettrace(), {frame: frame.f_trace for frame in traced}
        self._mark()
        for frame in running:
            caller, outer = self.stack[-1], self.stack[-1].rank
            caller.rank = HIDDEN
            follow, caller.rank = self.on_call(frame, "call", None), outer
            if follow:
                frame.f_trace = follow
                if frame.f_trace_lines:
                    follow(frame, "line", None)
        self.usual, self.places = usual, [None] * len(self.places)
        self._mark()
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
        if not (place := self.places[index] if 0 <= index < len(self.phases) else None):
            return None
        (site, node), phase = place, self.phases[index]
        if phase == COMMUNICATION:  # how long that takes depends on what the other ranks do
            return None
        has_model = not site.occasion or site.occasion in self.with_models
        has_model |= site.occasion in self.with_loaders
        if self.validations and has_model and any(index in marks for marks in self.validations):
            phase = VALIDATION
        elif site.occasion and phase in ("forward", "other"):
            phase = OCCASIONAL
        return Spot(site, phase, node)

    def tallies(self) -> dict[Spot, Tally]:
        count, numbers = len(self.phases), dict[Spot | None, int]()
        spots = [numbers.setdefault(self.spot(index), len(numbers)) for index in range(count)]
        weights = np.ones(count)
        for marks, factor in self.stand_ins:
            weights[marks.start : marks.stop] *= factor
        amounts = np.diff(self.times[: count + 1]) / 1e9, 1, np.diff(self.calls_before[: count + 1])
        sums: list[list[float]] = [
            np.bincount(spots, weights * amount).tolist() if spots else [] for amount in amounts
        ]
        return {spot: Tally(*each) for spot, *each in zip(numbers, *sums, strict=True) if spot}

    def seconds(self) -> dict[Spot, float]:
        """With the cost of tracing."""
        return {spot: tally.seconds for spot, tally in self.tallies().items()}
