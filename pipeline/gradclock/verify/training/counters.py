"""A script's whole numbers: counters that a skip must advance, and tests that it must not jump.

Both are known by growing at a steady rate over a loop's latest rounds.
"""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from gradclock.verify.training.variables import Variable, user_scopes

_PERIODIC = "mod", "floordiv"
_MOST_LISTED = 32  # numbers after an `in`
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
    if not torch.compiler.is_compiling() and _is_whole(left):
        is_listed = type(right) in (list, tuple, set) and len(right) <= _MOST_LISTED
        for number, other in enumerate(right if is_listed else [right]):
            if _is_whole(other):
                test = (int(left), int(other)) if name in _PERIODIC else (int(left) - int(other), 0)
                _latest[f"{place}:{number}"] = _Test(*test)
    return left in right if name == "in" else getattr(operator, name)(left, right)


class Mark(NamedTuple):
    """The whole numbers at one of a loop's rounds."""

    position: int
    updates: int  # of the whole script, including those that were skipped
    counters: Mapping[Variable, int]
    tests: Mapping[str, _Test]


def read(variables: Sequence[Variable]) -> dict[Variable, int]:
    scopes = user_scopes({})
    values = ((variable, variable.value(scopes)) for variable in variables)
    return {variable: value for variable, value in values if type(value) is int}


def latest_tests() -> dict[str, _Test]:
    return dict(_latest)


def _rate(marks: Sequence[Mark], values: Sequence[int | None]) -> Fraction:
    """For each round, or 0 if it is not steady."""
    rates = set()
    for i in range(1, len(marks)):
        before, after = values[i - 1 : i + 1]
        if before is None or after is None:
            return Fraction(0)
        rates.add(Fraction(after - before, marks[i].position - marks[i - 1].position))
    return rates.pop() if len(rates) == 1 else Fraction(0)


def rates(marks: Sequence[Mark]) -> dict[Variable, Fraction]:
    """Of the counters that move steadily."""
    moving = [v for v, n in marks[-1].counters.items() if marks[0].counters.get(v) != n]
    found = {v: _rate(marks, [mark.counters.get(v) for mark in marks]) for v in moving}
    return {variable: rate for variable, rate in found.items() if rate}


def _changes(marks: Sequence[Mark]) -> Iterator[tuple[str, int]]:
    """For each test that is on its way to another outcome, in how many rounds that comes."""
    for place, test in marks[-1].tests.items():
        if marks[0].tests.get(place, test) != test:
            rate = _rate(marks, [m.tests[place].value for m in marks])
            if rate and (rounds := test.rounds_to_change(rate)):
                yield place, rounds


class Lookout:
    """Counts the rounds of every run of one loop, and keeps those at which a test changes."""

    def __init__(self) -> None:
        self.position = 0
        self.stops: dict[str, int] = {}
        self._passes: dict[str, int] = {}

    def update(self, marks: Sequence[Mark]) -> None:
        for place, stop in list(self.stops.items()):
            if stop + 1 < self.position:
                del self.stops[place]
                self._passes[place] = self._passes.get(place, 0) + 1
        for place, rounds in _changes(marks):
            is_near = self.stops.get(place, math.inf) <= self.position + 1
            if not is_near and self._passes.get(place, 0) < _PASSES:
                self.stops[place] = self.position + rounds
