"""The device's work in a trace: when it ran, which call launched it, and which calls waited."""

import re

import numpy as np

from gradclock.profiler.traces.host import commonest
from gradclock.profiler.traces.reading import Events, Kind

_EXCHANGE = re.compile(r"(?i)[nr]ccl")
_UPLOAD, _PAGEABLE = re.compile(r"^Memcpy H(to|2)D"), re.compile(r"^Memcpy.*Pageable")
_WAIT = re.compile(r"Synchronize$|^(cuda|hip)Memcpy(WithStream|[DH]to[DH])?$")
_STAGED_BYTES = 64 << 10  # the driver may take a smaller pageable upload without waiting
_LATE_S = 1e-3  # more than the host's clock and the device's are apart


def _alone(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The part of each interval that no earlier one covers. They are sorted by their starts."""
    covered = np.maximum.accumulate(np.concatenate([[-np.inf], end]))[:-1]
    return (end - np.maximum(start, covered)).clip(0)


class Work:
    """The kernels and copies of the busiest device, in the order in which they started."""

    def __init__(self, events: Events) -> None:
        self.events, is_work = events, events.kind == Kind.WORK
        self.devices = len(np.unique(events.process[is_work]))
        if self.devices:
            is_work &= events.process == commonest(events.process[is_work])
        own = np.flatnonzero(is_work)
        own = own[np.argsort(events.start[own], kind="stable")]
        self.start, self.end, self.nbytes = events.start[own], events.end[own], events.nbytes[own]
        self.is_exchange, self.is_upload = events.named(_EXCHANGE)[own], events.named(_UPLOAD)[own]
        self.is_pageable = events.named(_PAGEABLE)[own]
        self.call = self._calls(events.link[own])
        self.launched = self._launch_times()
        self.seconds = self._shared_out()

    def _calls(self, links: np.ndarray) -> np.ndarray:
        """The event that launched each, or -1."""
        events = self.events
        calls = np.flatnonzero((events.kind == Kind.CALL) & (events.link >= 0))
        calls = np.append(calls[np.argsort(events.link[calls], kind="stable")], -1)
        found = calls[np.searchsorted(events.link[calls[:-1]], links)]
        return np.where(events.link[found] == links, found, -1)

    def _launch_times(self) -> np.ndarray:
        """Without a call, it was launched before the trace began, or else just before it ran."""
        is_linked = self.call >= 0
        is_earlier = is_linked.any() & (np.cumsum(is_linked) == 0)
        unlinked = np.where(is_earlier, -np.inf, self.start)
        return np.where(is_linked, self.events.start[self.call], unlinked)

    def _shared_out(self) -> np.ndarray:
        """Each one's part of the busy time. An exchange has only what no other work hides."""
        seconds, others = self.end - self.start, ~self.is_exchange
        seconds[others] = _alone(self.start[others], self.end[others])
        exposed = _alone(self.start, self.end).sum() - seconds[others].sum()
        seconds[self.is_exchange] *= max(0, exposed) / (seconds[self.is_exchange].sum() or 1)
        return seconds

    def idle_between(self, edges: np.ndarray) -> np.ndarray:
        """The seconds from each edge to the next in which nothing ran."""
        if not self.devices:
            return np.diff(edges)
        end = np.maximum.accumulate(self.end)
        alone = _alone(self.start, end)
        done = np.cumsum(alone)
        moments, amounts = np.stack([end - alone, end], 1), np.stack([done - alone, done], 1)
        return np.diff(edges - np.interp(edges, moments.ravel(), amounts.ravel())).clip(0)

    def unrecorded_until(self) -> float:
        """If the first work started late, it stood behind some from before the trace began."""
        is_late = self.devices and _LATE_S < self.start[0] - self.launched[0] < np.inf
        return float(self.start[0]) if is_late else -np.inf

    def waits(self) -> tuple[np.ndarray, np.ndarray]:
        """Which events make the host wait, and which of those last until the queue is empty."""
        events = self.events
        waits = (events.kind == Kind.CALL) & events.named(_WAIT)
        is_slow = (events.end - events.start)[self.call] > _LATE_S
        blocks = self.is_pageable & (~self.is_upload | (self.nbytes > _STAGED_BYTES) | is_slow)
        waits[self.call[blocks & (self.call >= 0)]] = True
        order = np.argsort(self.launched, kind="stable")
        due = np.maximum.accumulate(np.concatenate([[-np.inf], self.end[order]]))
        drains = waits.copy()
        earlier = np.searchsorted(self.launched[order], events.start[waits])
        drains[waits] = due[earlier] <= events.end[waits] + _LATE_S
        return waits, drains
