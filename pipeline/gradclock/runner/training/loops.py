"""The loops that hold a script's updates, and skipping ahead in them."""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise, repeat
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader

from gradclock.runner.loops.steps import Steps
from gradclock.runner.training import counters, totals
from gradclock.runner.training.counters import Growth, Lookout, Mark
from gradclock.runner.training.variables import Variable
from gradclock.runner.workers import serving
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import Line
from gradclock.torch_ext.patching import around

FOREVER = repeat(None)  # what a `while` loop iterates over, once it is rewritten
MOST_SKIPPED = 200_000  # at once, as a loop may never end
BETWEEN_SKIPS = 4  # rounds
_MOST_SKIPPING_S = 1.0
_BETWEEN_QUESTIONS = 1024  # rounds
_PREFETCHED = 4  # a script may hold this many updates' batches, so a skip's last ones are real


@dataclass
class Skip:
    """An order to skip at most `count` of a loop's rounds.

    The loop fills in how many it went past, and whether it came to its last.
    """

    is_outer: bool
    nesting: tuple[bool, ...]  # for each loop that was running, whether it is a `while` loop
    totals: frozenset[str]  # what the loop builds up
    lists: tuple[Growth, ...]  # that it lengthens
    count: int
    is_endless: bool  # whether it is a `while` loop, in which only the counters move
    is_timed: bool = True
    is_trial: bool = False  # a short one, which shows whether skipping itself sets the sides apart
    taken: int | None = None
    reached_end: bool = False

    def is_surely_like(self, other: "Skip") -> bool:
        """Whether two scripts that train alike must still do so after these two skips."""
        is_same = (self.nesting, self.totals, self.lists) == (
            other.nesting,
            other.totals,
            other.lists,
        )
        return is_same and all(growth.is_steady for growth in self.lists)


class Loop:
    """One run of a `for` or `while` statement, or one pass over a loader that a library makes.

    A **round** is the items that it takes for an update, or an item that holds several updates.
    """

    def __init__(
        self, line: Line | None, first_step: int, lookout: Lookout, consumer: "Loop | None"
    ) -> None:
        self.line, self.first_step, self.lookout = line, first_step, lookout
        self.consumer = consumer  # the loop over the generator in which this one runs
        self.items = 0  # since its last update
        self.stride = 1  # items in a round
        self.updates = 0  # including those that were skipped
        self.in_a_row = 0  # rounds since it last skipped
        self.marks: deque[Mark] = deque(maxlen=3)
        self.skip: Skip | None = None
        self.is_at_end = self.is_endless = False
        self.passes_batches_on = False  # of a loader, perhaps after fetching ahead

    @property
    def is_predictable(self) -> bool:
        """Whether its latest rounds tell how many updates the next will hold.

        A loop of single steps loses that when the loader that it draws from has just skipped.
        """
        pairs = pairwise(self.marks)
        rates = {(b.updates - a.updates) / (b.position - a.position) for a, b in pairs}
        return len(rates) == 1 or min(rates, default=0) >= BETWEEN_SKIPS

    def note_update(self, mark: Mark) -> None:
        self.updates += 1
        if self.items:
            self.stride, self.items = self.items, 0
            self.in_a_row += 1
            self.lookout.position += 1
            self.marks.append(mark._replace(position=self.lookout.position))
            self.lookout.update(self.marks)


class Loops:
    """Every loop that is running, oldest first."""

    current: ClassVar["Loops"]

    def __init__(self, steps: Steps) -> None:
        """Once the outermost loop has ended after some skip, the script may not use the network."""
        Loops.current, self.steps, self.world = self, steps, steps.world
        self.running: list[Loop] = []
        self.finished: list[Loop] = []  # those that held several updates
        self.periods: set[int] = set()  # their lengths in steps, where they ran whole
        self.updates = self.skipped = 0  # the former includes the latter
        self.may_have_passed_an_exit = False  # in a skip
        self.carried_out: list[Skip] = []  # since the last update
        self.advanced: set[Variable] = set()  # the numbers that a skip has moved
        self.counts: dict[str, float] = {}  # of those, at the latest update or end of a loop
        self._lookouts = dict[Line | None, Lookout]()
        self._taking: list[Loop] = []  # the `for` statements that are waiting for an item
        self._spared = 0  # while a loop skips, the batches at a loader's end that must be real
        self._passes = WeakKeyDictionary[Any, Loop]()
        self._owed = WeakKeyDictionary[Any, int]()  # batches that a loader has yet to leave out
        self._last = WeakKeyDictionary[Any, Any]()

    @property
    def is_ours(self) -> bool:
        return serving.line.is_ours and threading.get_ident() == self.steps.thread

    def watch_loaders(self, stack: ExitStack) -> None:
        stack.enter_context(around(DataLoader, "__iter__", self._restart))
        stack.enter_context(around(private.loader_iterator(), "__next__", self._fetch))

    def _begin(self, line: Line | None) -> Loop:
        consumer = self._taking[0] if self._taking else None
        if line not in self._lookouts:
            self._lookouts[line] = Lookout(has_exits=bool(line and totals.exits_from(line)))
        self.running.append(
            loop := Loop(line, len(self.steps.history), self._lookouts[line], consumer)
        )
        return loop

    def _end(self, loop: Loop) -> None:
        if loop in self.running:
            self.running.remove(loop)
            if self.skipped and not any(each.updates for each in self.running):
                self.steps.guard_the_network()
            was_idle = not loop.line and len(loop.marks) < 2  # as a validation that was cut short
            if loop.updates > 1 and not (loop.consumer or was_idle):
                self._read_counts()
                self.finished.append(loop)
                if not self.skipped and (steps := len(self.steps.history) - loop.first_step):
                    self.periods.add(steps)

    def _read_counts(self) -> None:
        found = counters.read(self.advanced).items()
        self.counts = self.counts | {f"`{variable.name}`": count for variable, count in found}

    def note_update(self, numbers: list[Variable]) -> None:
        """`numbers` are the script's variables that may be counters."""
        self.updates += 1
        self._read_counts()
        mark = Mark(0, self.updates, counters.read(numbers), counters.latest_tests())
        for loop in self.running:
            loop.note_update(mark)

    @property
    def stops(self) -> tuple[int, ...]:
        return tuple(stop for loop in self._active() for stop in loop.lookout.stops.values())

    @property
    def exits(self) -> int:
        """The statements that can end the outermost loop early."""
        lines = [loop.line for loop in self.running if loop.line]
        return totals.exits_from(lines[0]) if lines else 0

    @property
    def epochs(self) -> int:
        """How often the first loop to finish has done so."""
        return sum(loop.line == self.finished[0].line for loop in self.finished)

    def _active(self) -> list[Loop]:
        """Of a loop over a generator and the loop within that generator, one skips for both."""
        own = [loop for loop in self.running if loop.updates and not loop.passes_batches_on]
        consumers = {loop.consumer for loop in own}
        return [loop for loop in own if loop not in consumers]

    def to_skip(self, is_outer: bool) -> Loop | None:
        """The outermost loop, or else the newest within it that has run for some rounds."""
        active = self._active()
        if is_outer:
            ready = [loop for loop in active[:-1][:1] if loop.is_predictable]
        else:
            ready = [loop for loop in active[1:] or active if loop.in_a_row >= BETWEEN_SKIPS]
        return next((loop for loop in reversed(ready) if not (loop.skip or loop.is_at_end)), None)

    @property
    def is_about_to_skip(self) -> bool:
        return any(loop.skip and not loop.skip.is_outer for loop in self.running)

    def order(self, loop: Loop, count: int, is_outer: bool, is_timed: bool = True) -> Skip:
        nesting = tuple(each.is_endless for each in self._active())
        built_up = totals.built_up_in((loop.consumer or loop).line)
        lists = tuple(sorted(g for g in counters.growths(loop.marks).values() if g.is_length))
        loop.skip = Skip(is_outer, nesting, built_up, lists, count, loop.is_endless, is_timed)
        return loop.skip

    @contextmanager
    def _skipping(self, loop: Loop) -> Iterator[Skip]:
        """The block carries out the loop's order. Its counts, and the script's, then catch up."""
        skip, loop.skip = loop.skip, None
        assert skip is not None
        growths = counters.growths(loop.marks)
        before = counters.read(list(growths))
        yield skip
        self.advanced |= {variable for variable, growth in growths.items() if not growth.is_length}
        count = max(0, (skip.taken or 0) - skip.reached_end)
        for variable, value in before.items():
            counters.advance(variable, growths[variable].after(count, value))
        first, last = loop.marks[0], loop.marks[-1]
        updates = count * (last.updates - first.updates) // max(1, last.position - first.position)
        for each in {*self.running, loop}:
            each.updates += updates if each.updates else 0
        for each in filter(None, (loop, loop.consumer)):
            each.in_a_row = 0
            each.lookout.position += count
        loop.is_at_end = skip.reached_end or (skip.is_outer and count == MOST_SKIPPED)
        self.updates, self.skipped = self.updates + updates, self.skipped + updates
        self.may_have_passed_an_exit |= loop.lookout.has_exits
        self.carried_out.append(skip)
        if skip.is_outer:
            counters.forget_tests()
            for each in self.running:
                each.in_a_row = 0

    def _is_late(self, deadline: float, taken: int) -> bool:
        """Ranks must skip alike, and ask each other only now and then."""
        asks = self.world.size == 1 or taken.bit_count() == 1 or not taken % _BETWEEN_QUESTIONS
        return asks and self.world.on_any(time.monotonic() > deadline)

    def _drain(self, loop: Loop, items: Iterator[Any]) -> list[Any]:
        """Returns the items of the loop's last update, if it came to that."""
        last: list[Any] = []
        with self._skipping(loop) as skip:
            deadline = time.monotonic() + (_MOST_SKIPPING_S if skip.is_timed else math.inf)
            skip.taken, count = 0, skip.count
            while skip.taken < count:
                if self._is_late(deadline, skip.taken):
                    count = min(count, skip.taken + _PREFETCHED)
                self._spared = _PREFETCHED * loop.stride if count - skip.taken > _PREFETCHED else 0
                if not (group := list(islice(items, loop.stride))):
                    skip.reached_end = True
                    break
                last, skip.taken = group, skip.taken + 1
            self._spared = 0
        return last if skip.reached_end else []

    def items(self, iterable: Iterable[Any], line: Line) -> Iterator[Any]:
        items, loop, held = iter(iterable), self._begin(line), list[Any]()
        loop.is_endless = iterable is FOREVER
        try:
            while True:
                self._taking.append(loop)
                try:
                    if loop.skip and not held:
                        held = self._drain(loop, items)
                        items = iter(()) if held else items
                    item = held.pop(0) if held else next(items)
                except StopIteration:
                    return
                finally:
                    self._taking.pop()
                loop.items += 1
                yield item
        finally:
            self._end(loop)

    def _skip_batches(self, loop: Loop, batches: Any, left: int) -> None:
        with self._skipping(loop) as skip:
            groups = math.ceil(left / loop.stride)
            skip.taken, skip.reached_end = min(groups, skip.count), groups < skip.count
            self._owed[batches] = max(0, skip.taken - skip.reached_end) * loop.stride

    def _fetch(self, plain: Any, batches: Any) -> Any:
        """In place of a loader's `__next__`. A batch that is skipped is not loaded."""
        if not self.is_ours:
            return plain(batches)
        for loop in self._taking[1:]:
            loop.passes_batches_on = True
        left, owed = private.loader_progress(batches).left, self._owed.get(batches, 0)
        if self._spared and batches in self._last and (left or 0) - owed > self._spared:
            self._owed[batches] = owed + 1
            return self._last[batches]
        if not self._taking and left is not None:
            if batches not in self._passes:
                self._passes[batches] = self._begin(None)
            self._passes[batches].items += 1
            if self._passes[batches].skip:
                self._skip_batches(self._passes[batches], batches, left)
        private.skip_batches(batches, self._owed.pop(batches, 0))
        try:
            self._last[batches] = batch = plain(batches)
        except StopIteration:
            if batches in self._passes:
                self._end(self._passes.pop(batches))
            raise
        return batch

    def _restart(self, plain: Any, loader: Any) -> Any:
        """In place of a loader's `__iter__`. A library may leave a pass before its very end."""
        batches = plain(loader)
        for other, loop in list(self._passes.items()):
            if other is batches or not private.loader_progress(other).left:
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
