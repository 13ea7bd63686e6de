"""What the host and the device did in some steps. A stored trace and a live one both end here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gradclock.profiler.charges import Spot
from gradclock.profiler.traces.device import Work
from gradclock.profiler.traces.host import Host
from gradclock.profiler.traces.reading import Kind

_COLLECTIVE = re.compile(r"^(gloo|nccl):|^c10d::")
_LONG_S = 1e-3  # a host that launches nothing for this long is at other work
_MOST_PER_EVENT_S = 50e-6  # that tracing may cost


class Cause(IntEnum):
    """What the host does. Where the device is idle meanwhile, that is why."""

    LAUNCHES = 0  # or without a device, operators
    PYTHON = 1
    LOADER = 2
    WAIT = 3
    RANK = 4
    SAVING = 5
    UNRECORDED = 6


class Placed(NamedTuple):
    """Where the host is in each segment."""

    spots: Sequence[Spot | None]  # None is no part of a step
    spot: np.ndarray  # an index in those
    is_saving: np.ndarray


@dataclass
class Activity:
    """Each array has an entry for each of the host's segments. Times are for all the steps."""

    host: Host
    spots: Sequence[Spot | None]
    spot: np.ndarray
    has_device: bool
    cause: np.ndarray
    seconds: np.ndarray  # of the host, without its waits for the device's work
    waited: np.ndarray
    drains: np.ndarray  # whether the host waits here until the queue is empty
    idle: np.ndarray  # of the device meanwhile
    queued: np.ndarray  # the device's time for the work that is launched here
    launches: np.ndarray
    exchanged: np.ndarray  # this and the next are parts of `queued`
    uploaded: np.ndarray
    uploaded_bytes: np.ndarray
    pageable_bytes: np.ndarray  # of those

    @property
    def steps(self) -> int:
        return len(self.host.bounds) - 1

    @property
    def total_s(self) -> float:
        return float(self.queued.sum() + self.idle.sum())

    @property
    def busy(self) -> float:
        return float(self.queued.sum()) / self.total_s

    def in_phase(self, phase: str) -> np.ndarray:
        return np.array([bool(spot and spot.phase == phase) for spot in self.spots])[self.spot]

    def by_spot(self, amounts: np.ndarray) -> dict[Spot, float]:
        """For one step."""
        sums = np.bincount(self.spot, amounts, len(self.spots)) / self.steps
        found: dict[Spot, float] = {}
        for spot, amount in zip(self.spots, sums.tolist(), strict=True):
            if spot and amount:
                found[spot] = found.get(spot, 0) + amount
        return found

    def replay(self, seconds: np.ndarray, drains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The device's idle time and the host's waits, if these steps went round and round.

        The queue's length follows Lindley's recursion, which is a running sum less its minimum.
        """
        served = np.where(drains, 3 * self.queued.sum(), seconds)
        sums, backlog = np.cumsum(self.queued - served), np.zeros(1)
        for _ in range(2):  # the second round starts with what the first has left
            level = np.concatenate([backlog[-1:], backlog[-1] + sums])
            lowest = np.minimum.accumulate(level.clip(max=0))
            backlog = level - lowest
        waited = np.where(drains, backlog[:-1] + self.queued, 0)
        return np.where(drains, seconds, -np.diff(lowest)), waited

    def idle_without(self, waits: np.ndarray) -> float:
        """The device's idle time by the replay, if the host did not wait in these segments."""
        return float(self.replay(np.where(waits, 0, self.seconds), self.drains & ~waits)[0].sum())

    def idle_by_cause(self) -> dict[Cause, np.ndarray]:
        """Launches that the queue would have hidden, had nothing waited, count as the waits'."""
        idle = {cause: np.where(self.cause == cause, self.idle, 0) for cause in Cause}
        if self.drains.any() and (launching := idle[Cause.LAUNCHES].sum()):
            seconds = np.where(self.cause == Cause.LAUNCHES, self.seconds, 0)
            left = self.replay(seconds, np.zeros_like(self.drains))[0].sum()
            hidden = self.replay(seconds, self.drains)[0].sum() - left
            part = min(1, hidden / launching)
            idle[Cause.WAIT] += part * idle[Cause.LAUNCHES]
            idle[Cause.LAUNCHES] *= 1 - part
        return idle

    def as_untraced(self, step_s: float, loader_s: float) -> "Activity":
        """As it would have run without tracing, given a step's true time and its loader's.

        Every event is taken to have cost the host the same, and that is taken off.
        """
        is_loader, due = self.cause == Cause.LOADER, max(0, step_s * self.steps - self.queued.sum())
        loading = self.seconds * loader_s * self.steps / (self.seconds[is_loader].sum() or 1)
        low, high = 0.0, _MOST_PER_EVENT_S
        for _ in range(14):
            each = (low + high) / 2
            seconds = np.where(
                is_loader, loading, np.maximum(self.seconds - each, self.seconds / 10)
            )
            idle, waited = self.replay(seconds, self.drains)
            low, high = (each, high) if idle.sum() > due else (low, each)
        by_launch = self.launches / self.launches.sum()
        if idle.sum() > due:
            idle *= due / idle.sum()
        else:  # the gaps between kernels
            idle += (due - idle.sum()) * by_launch
        ahead = due + self.queued.sum() - seconds.sum() - waited.sum()
        waited += max(0, ahead) * by_launch  # for room in the queue
        return replace(self, seconds=seconds, idle=idle, waited=waited)


def _is_long(seconds: np.ndarray, breaks: np.ndarray) -> np.ndarray:
    """Whether each segment lies in a long stretch between two of the breaks."""
    stretch = np.cumsum(breaks)
    return ~breaks & (np.bincount(stretch, np.where(breaks, 0, seconds))[stretch] > _LONG_S)


def _with_transfers(
    placed: Placed, is_transfer: np.ndarray
) -> tuple[list[Spot | None], np.ndarray]:
    """An upload is that phase, unless the loader makes it."""
    moved = [s and (s if s.phase == "data" else s._replace(phase="transfer")) for s in placed.spots]
    return [*placed.spots, *moved], placed.spot + np.where(is_transfer, len(moved), 0)


def _uploading(host: Host, uploads: np.ndarray, is_waiting: np.ndarray) -> np.ndarray:
    """The segments that launch an upload, and the waits that follow in the same operator."""
    call = np.cumsum(np.diff(host.asked_for, prepend=0) != 0)
    has_upload = (np.bincount(call, uploads)[call] > 0) & (host.asked_for > 0)
    return uploads | (has_upload & is_waiting)


def activity(host: Host, work: Work, placed: Placed) -> Activity:
    events, is_ours = host.events, np.array([not spot for spot in placed.spots])[placed.spot]

    def launched(amounts: np.ndarray) -> np.ndarray:
        return np.where(is_ours, 0, host.total(work.launched, amounts))

    waits, drains = work.waits()
    waits &= events.end <= host.edges[-1]  # a later one is the profiler's own
    is_waiting = host.inside(waits) & ~is_ours & bool(work.devices)
    lasted = np.where(is_ours, 0, np.diff(host.edges))
    idle = np.where(is_ours, 0, work.idle_between(host.edges))
    launches, uploaded = launched(np.ones(len(work.start))), launched(work.seconds * work.is_upload)
    spots, spot = _with_transfers(placed, _uploading(host, uploaded > 0, is_waiting))
    seconds = np.where(is_waiting, idle, lasted)
    found = Activity(
        host=host,
        spots=spots,
        spot=spot,
        has_device=bool(work.devices),
        cause=np.full(host.count, Cause.LAUNCHES, np.int8),
        seconds=seconds,
        waited=lasted - seconds,
        drains=is_waiting & host.inside(drains),
        idle=idle,
        queued=launched(work.seconds),
        launches=launches,
        exchanged=launched(work.seconds * work.is_exchange),
        uploaded=uploaded,
        uploaded_bytes=launched(work.nbytes * work.is_upload),
        pageable_bytes=launched(work.nbytes * (work.is_upload & work.is_pageable)),
    )
    is_loader = found.in_phase("data")
    works = launches > 0 if work.devices else host.inside(events.kind == Kind.OPERATOR)
    is_long = _is_long(seconds, works | is_waiting | is_loader)
    found.cause[is_long] = Cause.PYTHON
    found.cause[host.inside(events.named(_COLLECTIVE)) & ~(works & found.has_device)] = Cause.RANK
    found.cause[is_loader] = Cause.LOADER
    found.cause[is_waiting] = Cause.WAIT
    found.cause[placed.is_saving] = Cause.SAVING
    is_unrecorded = host.edges[:-1] < work.unrecorded_until()
    found.cause[is_unrecorded], found.drains[is_unrecorded] = Cause.UNRECORDED, False
    found.seconds[is_unrecorded & is_waiting] = 0
    return found
