"""What the host and the device did in some steps. A stored trace and a live one both end here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gradclock.profiler.charges import Spot
from gradclock.profiler.traces.device import Work
from gradclock.profiler.traces.host import COLLECTIVE, Host
from gradclock.profiler.traces.reading import Kind

_LONG_S = 1e-3  # a host that launches nothing for this long is at other work
_MOST_PER_EVENT_S = 15e-6  # that tracing may cost
_MOST_GAP_S = 5e-6  # between two kernels in the queue


class Cause(IntEnum):
    """What the host does. Where the device is idle meanwhile, that is why.

    In lower case, its name is a key of `IDLE_CAUSES`.
    """

    LAUNCHES = 0  # or without a device, operators
    PYTHON = 1
    LOADER = 2
    WAIT = 3
    RANK = 4
    SAVING = 5
    UNRECORDED = 6
    HOST = 7


def _quick(times: Sequence[float] | np.ndarray, burst: int) -> float:
    """Their lower quartile, after means over so many in a row."""
    burst = min(burst, len(times))
    means = np.convolve(times, np.ones(burst) / burst, "valid")
    return float(np.quantile(means, 0.25, method="lower"))


class Pace(NamedTuple):
    """The times of a usual, quick step, which does nothing that only some steps do."""

    step_s: float
    loader_s: float  # of the host, for its batches
    burst: int  # the steps whose batches a loader's workers hand over at once

    @classmethod
    def of(cls, steps: Sequence[float], loading: Sequence[float], burst: int) -> "Pace":
        return cls(_quick(steps, burst), _quick(loading, burst), burst)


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
    unusual: Sequence[int] = ()  # the steps that have another number of batches or passes

    @property
    def steps(self) -> int:
        return len(self.host.bounds) - 1

    @property
    def total_s(self) -> float:
        return float(self.queued.sum() + self.idle.sum())

    @property
    def busy(self) -> float:
        return float(self.queued.sum()) / self.total_s

    @property
    def blocked(self) -> np.ndarray:
        """The time in which nothing runs but an exchange with other ranks, or the wait for one."""
        return np.where(self.cause == Cause.RANK, self.idle, 0) + self.exchanged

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

    def by_step(self, amounts: np.ndarray) -> np.ndarray:
        """The sum in each step."""
        first = np.searchsorted(self.host.edges, self.host.bounds[:-1])
        return np.add.reduceat(amounts, first.clip(max=self.host.count - 1))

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

    def _quick_step(self, amounts: np.ndarray, pace: Pace) -> float:
        totals = self.by_step(amounts)
        usual = np.delete(totals, list(self.unusual)) if len(self.unusual) < len(totals) else totals
        return _quick(usual, pace.burst)

    def _sooner(self, each: float, pace: Pace) -> np.ndarray:
        """The host's times with so much less for each event. A loader keeps its true time."""
        seconds = np.maximum(self.seconds - each, self.seconds / 10)
        loading = np.where(self.cause == Cause.LOADER, seconds, 0)
        lacking = max(0, pace.loader_s - self._quick_step(loading, pace)) * self.steps
        weights = loading.clip(max=pace.loader_s)  # a rare slow batch must not take it all
        return seconds + lacking * weights / (weights.sum() or 1)

    def as_untraced(self, pace: Pace) -> "Activity":
        """As it would have run without tracing.

        Every event is taken to have cost the host the same: as much as gives the true pace.
        """
        low, high = 0.0, _MOST_PER_EVENT_S
        for _ in range(12):
            seconds = self._sooner(each := (low + high) / 2, pace)
            idle, waited = self.replay(seconds, self.drains)
            lacking = pace.step_s - self._quick_step(self.queued + idle, pace)
            low, high = (each, high) if lacking < 0 else (low, each)
        by_launch = self.launches / self.launches.sum()
        idle += np.clip(lacking * self.steps, 0, _MOST_GAP_S * self.launches.sum()) * by_launch
        ahead = (self.queued + idle - seconds - waited).sum()
        waited += max(0, ahead) * by_launch  # for room in the queue
        return replace(self, seconds=seconds, idle=idle, waited=waited)


def is_long(seconds: np.ndarray, breaks: np.ndarray) -> np.ndarray:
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
    call = host.operator_number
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
    is_stretch = is_long(seconds, works | is_waiting | is_loader)
    is_stretch |= (seconds > _LONG_S) & found.has_device  # as a launch that stalls
    found.cause[is_stretch] = Cause.PYTHON
    if work.devices:
        is_in_torch = (host.asked_for > 0) | host.inside(events.kind == Kind.CALL)
        found.cause[is_in_torch & is_stretch] = Cause.HOST
    exchanging = events.named(COLLECTIVE)
    found.cause[host.inside(exchanging) & ~(works & found.has_device)] = Cause.RANK
    found.cause[is_stretch & host.inside(exchanging, on_any_thread=True)] = Cause.RANK
    found.cause[is_loader] = Cause.LOADER
    found.cause[is_waiting] = Cause.WAIT
    found.cause[placed.is_saving] = Cause.SAVING
    is_unrecorded = host.edges[:-1] < work.unrecorded_until()
    found.cause[is_unrecorded], found.drains[is_unrecorded] = Cause.UNRECORDED, False
    found.seconds[is_unrecorded & is_waiting] = 0
    return found
