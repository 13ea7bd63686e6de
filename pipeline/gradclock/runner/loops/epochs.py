"""A loop's passes over its loaders. One that runs only for our sake may have them cut short."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader

from gradclock.torch_ext import private

_LEAST_BATCHES = 3  # of a pass that is cut short
_MOST_LOADERS = 4


@dataclass(eq=False)
class Pass:
    """One iteration over a loader. Steps are counted from 0."""

    length: int | None  # in batches, if that is known
    began: float
    first: int  # the step in which it began
    last: int  # the latest that fetched from it
    backwards: int  # the loop's backward passes before it began
    batches: int = 0
    must_end: bool = False
    is_cut: bool = False

    @property
    def is_epoch(self) -> bool:
        """Whether it feeds training, as a validation lies within one step."""
        return self.last > self.first

    @property
    def cut_length(self) -> int:
        """Its batches in all, if it is told now that it must end."""
        return max(_LEAST_BATCHES, self.batches)


class Passes:
    """Every pass so far, in the order in which they began."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now, self.all = now, list[Pass]()
        self.most_s = math.inf  # for a pass that trains nothing
        self.may_cut_validation = True  # several ranks would each cut it elsewhere
        self.was_cut = False
        self.loaders: list[DataLoader] = []  # the latest few to begin a pass
        self._by_iterator = WeakKeyDictionary[Any, Pass]()
        self._loader_of = WeakKeyDictionary[Any, DataLoader]()

    def note(self, loader: DataLoader) -> None:
        others = [each for each in self.loaders if each is not loader]
        self.loaders = [*others, loader][-_MOST_LOADERS:]

    @property
    def workers(self) -> tuple[int, int]:
        """The most that a loader has, and how many batches they may have ready."""
        loaders = [*self.loaders, *self._loader_of.values()]
        counts = ((x.num_workers, x.num_workers * (x.prefetch_factor or 1)) for x in loaders)
        return max(counts, default=(0, 0))

    def begin(self, loader: DataLoader, batches: Any, step: int, backwards: int) -> None:
        self.note(loader)
        if isinstance(batches, private.loader_iterator()):
            self._loader_of[batches] = loader
            length = private.loader_progress(batches).left
            self.all.append(Pass(length, self.now(), step, step, backwards))
            self._by_iterator[batches] = self.all[-1]

    def of(self, batches: Any) -> Pass | None:
        return self._by_iterator.get(batches)

    def loader_of(self, batches: Any) -> DataLoader | None:
        return self._loader_of.get(batches)

    def must_end(self, one: Pass, backwards: int) -> bool:
        """Whether it is to end here, before its last batch."""
        is_long = one.backwards == backwards and self.now() - one.began > self.most_s
        is_long &= self.may_cut_validation
        ends = (one.must_end or is_long) and _LEAST_BATCHES <= one.batches < (one.length or 0)
        self.was_cut |= ends
        one.is_cut |= ends
        return ends

    @property
    def epochs(self) -> list[Pass]:
        return [each for each in self.all if each.is_epoch]

    @property
    def can_be_cut(self) -> bool:
        """Whether some epoch has a known length."""
        return any(each.length for each in self.epochs)

    def main_epochs(self) -> list[Pass]:
        """Those over the longest loader, as a shorter one may go round beside it."""
        epochs = self.epochs
        longest = max((each.length or 0 for each in epochs), default=0)
        return [each for each in epochs if (each.length or 0) >= longest / 2]

    def steps_in_an_epoch(self) -> float:
        """As seen, or else by the loader's length. 0 if neither tells."""
        epochs = self.main_epochs()
        gaps = [b.first - a.first for a, b in pairwise(epochs) if not a.must_end]
        if any(gaps):
            return median_low(filter(None, gaps))
        if not (epochs and epochs[0].length):
            return 0
        one = epochs[0]
        return (one.length or 0) / max(1, round(one.batches / (one.last - one.first + 1)))
