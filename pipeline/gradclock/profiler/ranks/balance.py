"""From what each rank saw of its steps, which of them makes the others wait, and where.

A collective ends for all ranks at about the same time, and the last to arrive waits for nobody. So
the shortest time that any rank spends in it is the exchange, and the rest is waiting. That needs no
common clock.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median_low
from typing import NamedTuple

import numpy as np

from gradclock.results.findings import RankCost

Line = tuple[str, int]
_SLOW = 0.1  # of a step, by which a rank must be behind
_SEEN = 0.05  # of a step, by which plain steps must bear that out
_LEAST_PART = 0.01  # of a step
_SLOWER, _MORE_WORK = 2.0, 1.2  # times a typical rank's, for one part
_SLOWER_DEVICE = 1.2  # for all parts. The speed of a core varies more, and must be `_SLOWER`.


class Part(NamedTuple):
    """Of a rank's own work."""

    line: Line
    phase: str = ""  # where no line is known
    is_rare: bool = False  # whether only some steps have it


class Meeting(NamedTuple):
    """Where a rank's thread was blocked for the others."""

    name: str
    line: Line
    seconds: float


class RankView(NamedTuple):
    rank: int
    parts: dict[Part, float]  # the seconds in a mean step
    work: dict[Part, float]  # their arithmetic and the bytes that they move, if that is known
    own_s: dict[int, float]  # of some plain steps, by their numbers
    meetings: dict[int, list[Meeting]]  # in those
    on_device: bool = False
    peak_bytes: int = 0
    lacks_gradients: bool = False  # whether a weight under DDP got none in some pass
    traced_s: Mapping[int, float] = {}  # its own time in the steps whose lines it timed
    rare_s: Mapping[Part, Mapping[int, float]] = {}  # of each rare part, in those


class Blocked(NamedTuple):
    """One kind of meeting at one line, in a mean step."""

    count: float  # type: ignore[assignment]
    exchange_s: float
    waiting_s: float


class Lag(NamedTuple):
    """A slow rank."""

    rank: int
    seconds: float  # by which it is behind in a mean step
    parts: list[Part]  # in which it is, the worst first
    own_s: float  # in the first of those
    typical_s: float
    more_work: float  # times a typical rank's there, or 0
    is_everywhere: bool  # whether all its parts are slow alike


class Balance(NamedTuple):
    explained: int  # the rank whose step stands for all: the slowest, or else the first
    costs: list[RankCost]
    blocked: dict[tuple[str, Line], Blocked]  # of that rank
    lags: list[Lag]  # the worst first
    lacks_gradients: bool


def _in_order(meetings: Sequence[Meeting]) -> dict[tuple[str, int], Meeting]:
    """Ranks may reach one collective from different lines, so it is known by its turn."""
    counts, found = defaultdict[str, int](int), {}
    for meeting in meetings:
        found[meeting.name, counts[meeting.name]] = meeting
        counts[meeting.name] += 1
    return found


def _blocked(
    views: Sequence[RankView], own: RankView, steps: set[int]
) -> dict[tuple[str, Line], Blocked]:
    sums = defaultdict[tuple[str, Line], np.ndarray](lambda: np.zeros(3))
    for step in steps:
        ours = _in_order(own.meetings[step])
        least = {turn: meeting.seconds for turn, meeting in ours.items()}
        for view in views:
            for turn, meeting in _in_order(view.meetings[step]).items():
                least[turn] = min(meeting.seconds, least.get(turn, 0))
        for turn, (name, line, seconds) in ours.items():
            sums[name, line] += 1, least[turn], seconds - least[turn]
    return {place: Blocked(*(total / len(steps)).tolist()) for place, total in sums.items()}


class _Typical:
    """A rank that has the median of each figure, or with two ranks the lower."""

    def __init__(self, views: Sequence[RankView], steps: set[int]) -> None:
        self.steps = steps
        self.parts = _medians([view.parts for view in views])
        self.work = _medians([view.work for view in views])
        self.total_s = median_low(sum(view.parts.values()) for view in views)
        self.plain_s = median_low(map(self._plain_s, views))
        traced = set.intersection(*(set(view.traced_s) for view in views))
        self.traced_s = {n: median_low(view.traced_s[n] for view in views) for n in traced}

    def _is_only_its(self, view: RankView, part: Part) -> bool:
        """Whether a rare part put it behind in steps that all ranks timed, as one may miss it."""
        steps = view.rare_s.get(part, {}).keys() & self.traced_s.keys()
        behind = sum(view.traced_s[step] - self.traced_s[step] for step in steps)
        return 2 * behind > sum(view.rare_s[part][step] for step in steps)

    def _plain_s(self, view: RankView) -> float:
        return fmean([view.own_s[step] for step in self.steps] or [0])

    def _slowness(self, view: RankView) -> float:
        """Of the part that lies in the middle, with each weighed by a typical rank's time."""
        ratios = [view.parts.get(part, 0) / seconds for part, seconds in self.parts.items()]
        weights = list(self.parts.values())
        return float(np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf"))

    def _more_work(self, view: RankView, part: Part) -> float:
        ratio = view.work.get(part, 0) / self.work[part] if part in self.work else 0
        return ratio if ratio > _MORE_WORK else 0

    def lag_of(self, view: RankView, step_s: float) -> Lag | None:
        """A noisy core slows all lines a little, so that alone blames nobody."""
        slowness = max(1, self._slowness(view)) if self.parts else 1
        is_seen = self._plain_s(view) - self.plain_s > _SEEN * step_s
        extra = {part: s - self.parts.get(part, 0) for part, s in view.parts.items()}
        extra = {p: s for p, s in extra.items() if s > _LEAST_PART * step_s}
        extra = {
            part: s
            for part, s in extra.items()
            if (self._is_only_its(view, part) if part.is_rare else is_seen)
        }
        slow = [
            part
            for part in extra
            if view.parts[part] > _SLOWER * slowness * self.parts.get(part, 0)
            or self._more_work(view, part)
        ]
        seconds = behind = sum(view.parts.values()) - self.total_s
        if is_everywhere := sum(extra[part] for part in slow) < _SLOW * step_s:
            is_slow = slowness > (_SLOWER_DEVICE if view.on_device else _SLOWER)
            slow = list(extra) * is_slow
        else:
            seconds = min(behind, sum(extra[part] for part in slow))
        if not slow or seconds < _SLOW * step_s:
            return None
        slow.sort(key=lambda part: -extra[part])
        times = view.parts[slow[0]], self.parts.get(slow[0], 0)
        return Lag(view.rank, seconds, slow, *times, self._more_work(view, slow[0]), is_everywhere)


def _medians(each: Sequence[Mapping[Part, float]]) -> dict[Part, float]:
    """A rank that lacks a part has 0 of it, and a median of 0 is left out."""
    values = defaultdict[Part, list[float]](list)
    for amounts in each:
        for part, amount in amounts.items():
            values[part].append(amount)
    common = {part: some for part, some in values.items() if 2 * len(some) > len(each)}
    medians = {p: median_low(some + [0] * (len(each) - len(some))) for p, some in common.items()}
    return {part: amount for part, amount in medians.items() if amount}


def balance(views: Sequence[RankView]) -> Balance:
    steps = set.intersection(*(set(view.meetings) for view in views))
    typical, own_s = _Typical(views, steps), {v.rank: sum(v.parts.values()) for v in views}
    exchange_s = sum(each.exchange_s for each in _blocked(views, views[0], steps).values())
    lags = filter(None, (typical.lag_of(v, max(own_s.values()) + exchange_s) for v in views))
    worst = sorted(lags, key=lambda lag: -lag.seconds)
    own = next(view for view in views if not worst or view.rank == worst[0].rank)
    blocked = _blocked(views, own, steps)
    exchange_s = sum(each.exchange_s for each in blocked.values())
    step_s = own_s[own.rank] + exchange_s + sum(each.waiting_s for each in blocked.values())
    costs = [
        RankCost(
            rank=view.rank,
            own_s=own_s[view.rank],
            exchange_s=exchange_s,
            waiting_s=max(0, round(step_s - own_s[view.rank] - exchange_s, 9)),
            peak_bytes=view.peak_bytes,
        )
        for view in views
    ]
    return Balance(own.rank, costs, blocked, worst, any(view.lacks_gradients for view in views))
