"""The loops that hold a script's updates, and skipping ahead in them to reach an epoch's end."""

import math
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch

from gradclock import torch_private
from gradclock.workloads.frames import Line

_MOST_SKIPPED = 200_000  # at once, as a loop may never end
_MOST_SKIPPING_S = 1.0


@dataclass
class Skip:
    """An order to skip at most `count` of a loop's updates, or of an outer loop's rounds.

    The loop fills in how many it went past, and whether it came to its last.
    """

    is_outer: bool
    depth: int  # of the loops that were running
    count: int = _MOST_SKIPPED
    is_timed: bool = True
    taken: int | None = None
    reached_end: bool = False


class Loop:
    """One run of a `for` statement, or one pass over a loader that a library makes."""

    def __init__(self, line: Line | None, first_step: int) -> None:
        self.line, self.first_step = line, first_step
        self.items = self.items_at_update = 0
        self.stride = 1  # items for each update
        self.updates = 0  # including those that were skipped
        self.in_a_row = 0  # updates that each took a new item, since it last skipped
        self.skip: Skip | None = None
        self.has_skipped = False

    def note_update(self) -> None:
        taken, self.items_at_update = self.items - self.items_at_update, self.items
        self.updates += 1
        self.in_a_row = self.in_a_row + 1 if taken else 0
        self.stride = taken or 1


class Loops:
    """Every loop that is running, oldest first."""

    current: ClassVar["Loops"]

    def __init__(self, steps: list[Any]) -> None:
        Loops.current, self.steps = self, steps
        self.owner = os.getpid(), threading.get_ident()
        self.running: list[Loop] = []
        self.finished: list[Loop] = []  # those that held several updates
        self.periods: set[int] = set()  # their lengths in steps, where they ran whole
        self.skipped = 0
        self._taking = 0  # how many `for` statements are waiting for an item
        self._skipping: Loop | None = None
        self._passes = WeakKeyDictionary[Any, Loop]()
        self._owed = WeakKeyDictionary[Any, int]()  # batches that a loader has yet to leave out
        self._last = WeakKeyDictionary[Any, Any]()

    @property
    def is_ours(self) -> bool:
        return self.owner == (os.getpid(), threading.get_ident())

    def _begin(self, line: Line | None) -> Loop:
        self.running.append(loop := Loop(line, len(self.steps)))
        return loop

    def _end(self, loop: Loop) -> None:
        if loop in self.running:
            self.running.remove(loop)
            if loop.updates > 1:
                self.finished.append(loop)
                if not self.skipped:
                    self.periods.add(len(self.steps) - loop.first_step)

    def note_update(self) -> None:
        for loop in self.running:
            loop.note_update()

    @property
    def epochs(self) -> int:
        """How often the first loop to finish has done so."""
        return sum(loop.line == self.finished[0].line for loop in self.finished)

    @property
    def depth(self) -> int:
        """A loop over a generator, and the loop within that generator, count as one."""
        return len({loop.updates for loop in self.running if loop.updates > 1})

    def to_skip(self, is_outer: bool) -> Loop | None:
        """The newest loop that takes an item for each update, or else the oldest that does not."""
        if is_outer:
            outer = (loop for loop in self.running if loop.updates > 1 and not loop.in_a_row)
            return next((loop for loop in outer if not loop.has_skipped), None)
        return next((loop for loop in reversed(self.running) if loop.in_a_row > 1), None)

    def _note_skip(self, loop: Loop, count: int) -> None:
        """A loop over a generator skips with the loop within that generator."""
        for each in self.running:
            if each is loop or (loop.in_a_row and each.in_a_row):
                each.updates += count
        for each in self.running:
            each.in_a_row = 0
        loop.has_skipped = True
        self.skipped += count

    def _drain(self, loop: Loop, items: Iterator[Any]) -> list[Any]:
        """Carry out the loop's order. Returns the items of its last update, if it came to that."""
        skip, loop.skip = loop.skip, None
        assert skip is not None
        deadline = time.monotonic() + (_MOST_SKIPPING_S if skip.is_timed else math.inf)
        last: list[Any] = []
        self._skipping, skip.taken = loop, 0
        try:
            while skip.taken < skip.count and time.monotonic() < deadline:
                if not (group := list(islice(items, 1 if skip.is_outer else loop.stride))):
                    skip.reached_end = True
                    break
                last, skip.taken = group, skip.taken + 1
        finally:
            self._skipping = None
        self._note_skip(loop, skip.taken - (skip.reached_end and bool(last)))
        return last if skip.reached_end else []

    def items(self, iterable: Iterable[Any], line: Line) -> Iterator[Any]:
        items, loop, held = iter(iterable), self._begin(line), list[Any]()
        try:
            while True:
                self._taking += 1
                try:
                    if loop.skip and not held:
                        held = self._drain(loop, items)
                        items = iter(()) if held else items
                    item = held.pop(0) if held else next(items)
                except StopIteration:
                    return
                finally:
                    self._taking -= 1
                loop.items += 1
                yield item
        finally:
            self._end(loop)

    def _skip_batches(self, loop: Loop, batches: Any) -> None:
        skip, loop.skip, left = loop.skip, None, torch_private.loader_progress(batches).left
        assert skip is not None
        groups = math.ceil((left or 0) / loop.stride)
        skip.taken, skip.reached_end = min(groups, skip.count), groups < skip.count
        skipped = max(0, skip.taken - skip.reached_end)
        self._owed[batches] = skipped * loop.stride
        self._note_skip(loop, skipped)

    def fetch(self, plain: Any, batches: Any) -> Any:
        """In place of a loader's `__next__`. A batch that is skipped is not loaded."""
        if not self.is_ours:
            return plain(batches)
        left, owed = torch_private.loader_progress(batches).left, self._owed.get(batches, 0)
        if self._skipping and batches in self._last and (left or 0) - owed > self._skipping.stride:
            self._owed[batches] = owed + 1
            return self._last[batches]
        if not self._taking and left is not None:
            if batches not in self._passes:
                self._passes[batches] = self._begin(None)
            self._passes[batches].items += 1
            if self._passes[batches].skip:
                self._skip_batches(self._passes[batches], batches)
        torch_private.skip_batches(batches, self._owed.pop(batches, 0))
        try:
            self._last[batches] = batch = plain(batches)
        except StopIteration:
            if batches in self._passes:
                self._end(self._passes.pop(batches))
            raise
        return batch

    def restart(self, plain: Any, loader: Any) -> Any:
        """In place of a loader's `__iter__`. A library may leave a pass before its very end."""
        batches = plain(loader)
        for other, loop in list(self._passes.items()):
            if other is batches or not torch_private.loader_progress(other).left:
                self._end(loop)
                del self._passes[other]
        for loop in [loop for loop in self.running if loop.line is None]:
            if loop not in self._passes.values():  # its iterator is gone
                self._end(loop)
        self._owed.pop(batches, None)
        return batches


def follow(iterable: Iterable[Any]) -> Iterable[Any]:
    """What each of the user's `for` statements iterates over, once `rewriting` has been at it."""
    if torch.compiler.is_compiling():
        return iterable
    if not (hasattr(Loops, "current") and Loops.current.is_ours):
        return iterable
    frame = sys._getframe(1)
    return Loops.current.items(iterable, (frame.f_code.co_filename, frame.f_lineno))
