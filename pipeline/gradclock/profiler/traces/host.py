"""The training loop's own threads in a trace, cut into segments in which nothing changes."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from gradclock.profiler.traces.reading import Events, Kind

STEP = re.compile(r"^ProfilerStep#")
UPDATE = re.compile(r"^Optimizer\.step#")
BACKWARD = re.compile(r"^autograd::engine::evaluate_function|Backward\d*$|AccumulateGrad$")
COLLECTIVE = re.compile(r"^(gloo|nccl):|^c10d::")
_ATEN = re.compile(r"^aten::")


def commonest(values: np.ndarray) -> int:
    return int(np.bincount(values).argmax())


def own_threads(events: Events) -> tuple[np.ndarray, np.ndarray]:
    """Which events are the main thread's, and which are that one's or autograd's."""
    on_host = np.isin(events.kind, (Kind.OPERATOR, Kind.LABEL, Kind.CALL))
    in_backward = on_host & events.named(BACKWARD)
    is_autograds = np.isin(events.thread, events.thread[in_backward])
    signs = events.named(STEP), events.named(UPDATE), events.named(_ATEN) & ~is_autograds
    main = next(
        sign & on_host for sign in (*signs, is_autograds, on_host) if (sign & on_host).any()
    )
    is_main = events.thread == commonest(events.thread[main])
    in_process = events.process == events.process[is_main][0]
    if not (on_host & (events.kind != Kind.CALL)).any():  # only the device was recorded
        return is_main, in_process & on_host
    return is_main, is_main | (is_autograds & in_process)


class Host:
    """Segment i lasts from `edges[i]` to `edges[i + 1]`."""

    def __init__(
        self, events: Events, is_own: np.ndarray, bounds: Sequence[float], cuts: np.ndarray
    ) -> None:
        """It covers the steps between the `bounds`, and is also cut at the `cuts`."""
        self.events, self.is_own, self.bounds = events, is_own, bounds
        spans = is_own & ~np.isin(events.kind, (Kind.MEMORY, Kind.FRAME))
        spans |= events.named(COLLECTIVE)  # gloo's run on threads of their own
        edges = np.unique(np.concatenate([events.start[spans], events.end[spans], bounds, cuts]))
        self.edges = edges[(edges >= bounds[0]) & (edges <= bounds[-1])]
        self.count = len(self.edges) - 1

    def segment_at(self, moments: np.ndarray) -> np.ndarray:
        """-1 before the first, and `count` after the last."""
        return np.searchsorted(self.edges, moments, "right") - 1

    def _ranges(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends = self.events.start[chosen], self.events.end[chosen]
        first, last = (np.searchsorted(self.edges, moments).clip(0, self.count) for moments in ends)
        return first, last

    def inside(self, chosen: np.ndarray, on_any_thread: bool = False) -> np.ndarray:
        """Whether each segment lies in one of the chosen events."""
        opened, closed = (
            np.bincount(places, minlength=self.count + 1)
            for places in self._ranges(chosen if on_any_thread else chosen & self.is_own)
        )
        return np.cumsum(opened - closed)[:-1] > 0

    def innermost(self, chosen: np.ndarray, is_reversed: bool = False) -> np.ndarray:
        """For each segment, the latest of the chosen events that holds it, or -1."""
        found = np.flatnonzero(chosen & self.is_own)
        found = found[np.lexsort((-self.events.end[found], self.events.start[found]))]
        found = found[::-1] if is_reversed else found
        holders = np.full(self.count, -1, np.int32)
        for event, first, last in zip(found, *self._ranges(found), strict=True):
            holders[first:last] = event
        return holders

    def _names(self, holders: np.ndarray) -> np.ndarray:
        return np.where(holders < 0, 0, self.events.name[holders])

    @cached_property
    def operator(self) -> np.ndarray:
        """The name of the innermost operator."""
        return self._names(self.innermost(self.events.kind == Kind.OPERATOR))

    @cached_property
    def asked_for(self) -> np.ndarray:
        """The name of the outermost of torch's operators, which is what Python called."""
        return self._names(self.innermost(self.events.named(_ATEN), is_reversed=True))

    @cached_property
    def operator_number(self) -> np.ndarray:
        """The same for all the segments of one such outermost operator."""
        return np.cumsum(np.diff(self.asked_for, prepend=0) != 0)

    @cached_property
    def call(self) -> np.ndarray:
        """The name of the call to the device's runtime."""
        return self._names(self.innermost(self.events.kind == Kind.CALL))

    def total(self, moments: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """For each segment, the sum of the amounts whose moments lie in it."""
        return np.bincount(self.segment_at(moments) + 1, amounts, self.count + 2)[1:-1].astype(
            float
        )
