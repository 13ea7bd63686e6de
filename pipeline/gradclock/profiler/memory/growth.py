"""What grows from one census to the next, and whether anything bounds it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import StrEnum, auto
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from gradclock.profiler.memory.census import ITEM, Path, Size
from gradclock.torch_ext.frames import Line

WORKERS = ("the loader's workers",)
LEAST_BYTES = 4096  # of a keeper that is worth following
_LEAST_RISES = 3
_MOST = 0.7  # of the rises
_LATE = 2 / 3  # of the steps
_NEARLY_ALL, _STEADY = 0.9, 2


class Fate(StrEnum):
    ENDLESS = auto()  # no code takes anything out of it
    UNKNOWN = auto()  # some code may, as in a cache or a replay buffer
    EMPTIED = auto()  # it was seen to shrink
    BOUNDED = auto()  # it is full, or its limit is known


class Count(NamedTuple):
    """What is kept of one census."""

    step: int
    sizes: Mapping[Path, Size]
    bounds: Mapping[Path, float]

    def of(self, path: Path) -> Size:
        return self.sizes.get(path, Size())

    def total(self, device: str) -> float:
        """All that the variables keep on that kind of device."""
        sizes = (size for path, size in self.sizes.items() if len(path) == 1 and path != WORKERS)
        return sum(size.on(device) for size in sizes)


class Growth(NamedTuple):
    path: Path
    rate: Size  # in a step
    fate: Fate
    first: Count  # at which it began to grow
    most: float  # bytes that it was seen to hold
    has_more_items: bool  # Otherwise it may only be a variable whose size varies.
    bound: float = 0  # that it fills to, if that is known
    ends_with_epochs: bool = False  # whether it was emptied only once an epoch was cut short
    is_iterator: bool = False
    line: Line | None = None  # that adds to it

    @property
    def is_open(self) -> bool:
        """Whether nothing is known to stop it."""
        return self.fate in (Fate.ENDLESS, Fate.UNKNOWN)


def _growth(path: Path, counts: Sequence[Count], later: Sequence[Count]) -> Growth | None:
    """Over the longest run of counts in which it never shrank."""
    runs: list[list[Count]] = [[counts[0]]]
    for before, after in pairwise(counts):
        if after.of(path).nbytes < _NEARLY_ALL * before.of(path).nbytes:
            runs.append([])
        runs[-1].append(after)

    def rises(run: Sequence[Count]) -> list[tuple[Count, Count]]:
        return [
            (a, b)
            for a, b in pairwise(run)
            if b.of(path).nbytes > a.of(path).nbytes + 16 * (b.step - a.step)
        ]

    rising = rises(run := max(runs, key=lambda run: len(rises(run))))
    if len(rising) < _LEAST_RISES:
        return None
    has_more_items = fmean(b.of(path).items > a.of(path).items for a, b in rising) > _MOST
    rates = [(b.of(path).nbytes - a.of(path).nbytes) / (b.step - a.step) for a, b in rising]
    if len(runs) > 1 and not (has_more_items and max(rates[1:]) < _STEADY * median(rates[1:])):
        return None
    first, last = rising[0][1], rising[-1][1]  # the first rise may be a start-up's
    steps = last.step - first.step
    ends = zip(first.of(path), last.of(path), strict=True)
    rate = Size(*(max(0, b - a) / steps for a, b in ends))
    held, most = last.of(path).nbytes, max(c.of(path).nbytes for c in counts)
    gap = max(b.step - a.step for (_, a), (_, b) in pairwise(rising))
    growth = Growth(path, rate, Fate.UNKNOWN, rising[0][0], most, has_more_items)
    if len(runs) > 1:
        return growth._replace(fate=Fate.EMPTIED)
    if any(count.of(path).nbytes < held / 2 for count in later):
        return growth._replace(fate=Fate.EMPTIED, ends_with_epochs=True)
    if fullness := last.bounds.get(path):
        return growth._replace(fate=Fate.BOUNDED, bound=held / fullness)
    if last.step < _LATE * run[-1].step and run[-1].step - last.step > gap:
        return growth._replace(fate=Fate.BOUNDED, bound=held)
    return growth


def growths(counts: Sequence[Count], later: Sequence[Count] = ()) -> list[Growth]:
    """Each at the deepest path that has nearly all of it, or else at those that share it.

    `later` counts may show that a keeper is emptied.
    """
    paths = {path for count in counts for path in count.sizes if ITEM not in path[-1:]}
    found = {path: growth for path in paths if (growth := _growth(path, counts, later))}
    below = defaultdict[Path, float](float)
    kept = []
    for path in sorted(found, key=len, reverse=True):
        is_inside_an_item = any(
            path[:i] in found and _is_longer(found[path[:i]], counts)
            for i, label in enumerate(path)
            if label == ITEM
        )
        if not is_inside_an_item and below[path] < found[path].rate.nbytes / 2:
            kept.append(found[path])
            for length in range(1, len(path)):
                below[path[:length]] += found[path].rate.nbytes
    return sorted(kept, key=lambda growth: -growth.rate.nbytes)


def _is_longer(growth: Growth, counts: Sequence[Count]) -> bool:
    """Whether the container itself grows, and not just its items."""

    def own(count: Count) -> float:
        return count.of(growth.path).items - count.of((*growth.path, ITEM)).items

    return max(map(own, counts)) > own(growth.first)
