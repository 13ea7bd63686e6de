"""A script's numbers: counters that a skip must advance, and tests that it must not jump.

Both are known by moving steadily over a loop's latest rounds. A decaying temperature is a counter,
and so is the length of a list, so that a replay buffer fills up as it would have.
"""

import math
import operator
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from gradclock.runner.training import limits
from gradclock.runner.training.variables import Variable, user_scopes

_PERIODIC = "mod", "floordiv"
_MOST_LISTED = 32  # numbers after an `in`
_MOST_ITEMS = 5_000_000  # that one skip adds to a list
_PASSES = 2  # how often the same test is stopped at
_latest: dict[str, "_Test"] = {}  # by its place in the code


class _Test(NamedTuple):
    """`i % 100` or `epoch >= 20`, as it last ran."""

    value: int  # before the `%`, or else the left side less the right
    period: int  # 0 for a comparison

    def rounds_to_change(self, rate: Fraction) -> int | None:
        if self.period:
            return math.ceil((self.period - self.value % self.period) / rate) if rate > 0 else None
        return math.ceil(-self.value / rate) if self.value * rate < 0 else None


def _is_whole(value: object) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def apply(place: str, name: str, left: Any, right: Any) -> Any:
    """What each of the user's tests runs, once `rewriting` has been at it."""
    outcome = left in right if name == "in" else getattr(operator, name)(left, right)
    if torch.compiler.is_compiling():
        return outcome
    if _is_whole(left):
        is_listed = type(right) in (list, tuple, set) and len(right) <= _MOST_LISTED
        for number, other in enumerate(right if is_listed else [right]):
            if _is_whole(other):
                test = (int(left), int(other)) if name in _PERIODIC else (int(left) - int(other), 0)
                _latest[f"{place}:{number}"] = _Test(*test)
    limits.note_run(place, outcome, int(right) if _is_whole(left) and _is_whole(right) else None)
    return outcome


class Mark(NamedTuple):
    """The numbers at one of a loop's rounds."""

    position: int
    updates: int  # of the whole script, including those that were skipped
    counters: Mapping[Variable, float]
    tests: Mapping[str, _Test]


class Growth(NamedTuple):
    """Of a counter, in each round."""

    added: Fraction | float = 0
    factor: float = 1.0
    is_length: bool = False
    is_steady: bool = True  # a list may also grow by an uneven number of items, as episodes do

    def after(self, rounds: int, value: float) -> float:
        if type(value) is int:
            return value + int(self.added * rounds)
        return value * math.exp(min(700, rounds * math.log(self.factor))) + self.added * rounds


def among(found: Sequence[tuple[Variable, Any]]) -> list[Variable]:
    """Those of the script's variables that may be counters, and its schedulers' counts."""
    numbers = [each for each, value in found if isinstance(value, int | float | list | deque)]
    schedulers = [each for each, value in found if isinstance(value, LRScheduler)]
    return numbers + [each.then("last_epoch", is_attribute=True) for each in schedulers]


def read(variables: Iterable[Variable]) -> dict[Variable, float]:
    scopes, counts = user_scopes({}), dict[Variable, float]()
    for variable in variables:
        value = variable.value(scopes)
        if type(value) in (int, float):
            counts[variable] = value
        elif isinstance(value, list | deque):
            counts[variable] = len(value)
    return counts


def advance(variable: Variable, count: float) -> None:
    """Set a number, or lengthen a list by repeating its items so that it ends as it did."""
    value = variable.value(user_scopes({}))
    if not isinstance(value, list | deque):
        variable.assign(count)
    elif count > len(value):
        missing = min(int(count) - len(value), _MOST_ITEMS)
        value.extend(reversed(list(islice(cycle(reversed(value)), missing))))


def latest_tests() -> dict[str, _Test]:
    return dict(_latest)


def forget_tests() -> None:
    """After whole epochs were skipped, their last values would give a wrong rate."""
    _latest.clear()


def _rate(marks: Sequence[Mark], values: Sequence[int | None]) -> Fraction:
    """For each round, or 0 if it is not steady."""
    rates = set()
    for i in range(1, len(marks)):
        before, after = values[i - 1 : i + 1]
        if before is None or after is None:
            return Fraction(0)
        rates.add(Fraction(after - before, marks[i].position - marks[i - 1].position))
    return rates.pop() if len(rates) == 1 else Fraction(0)


def _growth(marks: Sequence[Mark], values: list[Any], is_length: bool) -> Growth | None:
    rounds = marks[-1].position - marks[0].position
    if is_length:
        added = Fraction(values[-1] - values[0], rounds)
        is_growing = all(before < after for before, after in pairwise(values))
        return Growth(added, 1, True, bool(_rate(marks, values))) if is_growing else None
    if all(type(value) is int for value in values):
        return Growth(rate) if (rate := _rate(marks, values)) else None
    if len(values) < 3 or not all(map(math.isfinite, values)):
        return None
    first, middle, last = map(float, values)
    guesses = [Growth((last - first) / rounds)]
    if first * last > 0:
        guesses.append(Growth(factor=(last / first) ** (1 / rounds)))
    for guess in guesses:
        off = guess.after(marks[1].position - marks[0].position, first) - middle
        if abs(off) < 1e-9 * abs(last - first):
            return guess
    return None


def growths(marks: Sequence[Mark]) -> dict[Variable, Growth]:
    """Of the numbers that move steadily, and the lists that grow in every round."""
    scopes, found = user_scopes({}), {}
    for variable in marks[-1].counters:
        values = [mark.counters.get(variable) for mark in marks]
        if None not in values and values[0] != values[-1]:
            is_length = isinstance(variable.value(scopes), list | deque)
            if growth := _growth(marks, values, is_length):
                found[variable] = growth
    return found


def _changes(marks: Sequence[Mark]) -> Iterator[tuple[str, int]]:
    """For each test that is on its way to another outcome, in how many rounds that comes."""
    for place, test in marks[-1].tests.items():
        if marks[0].tests.get(place, test) != test:
            rate = _rate(marks, [m.tests[place].value if place in m.tests else None for m in marks])
            if rate and (rounds := test.rounds_to_change(rate)):
                yield place, rounds


class Lookout:
    """Counts the rounds of every run of one loop, and keeps those at which a test changes.

    In a loop that `has_exits`, a comparison may end each run, so it is stopped at every time.
    """

    def __init__(self, has_exits: bool) -> None:
        self.position, self.has_exits = 0, has_exits
        self.stops: dict[str, int] = {}
        self._passes: dict[str, int] = {}

    def update(self, marks: Sequence[Mark]) -> None:
        for place, stop in list(self.stops.items()):
            if stop + 1 < self.position:
                del self.stops[place]
                self._passes[place] = self._passes.get(place, 0) + 1
        for place, rounds in _changes(marks):
            is_near = self.stops.get(place, math.inf) <= self.position + 1
            may_exit = self.has_exits and not marks[-1].tests[place].period
            if not is_near and (may_exit or self._passes.get(place, 0) < _PASSES):
                self.stops[place] = self.position + rounds
