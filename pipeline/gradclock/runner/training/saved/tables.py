"""Comparing the numbers and words in two files, column by column."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from gradclock.runner.training.messages import Deviation, Holds, Shares
from gradclock.runner.training.saved import names
from gradclock.runner.training.saved.columns import (
    ROW,
    Cell,
    Key,
    Table,
    column_of,
    plain_name,
    shown,
)

Deviations = dict[Key, Deviation]

NOISE = 1e-6  # a smaller difference may be all rounding, as in a mean that should be 0
_FAINT, _SLIGHT, _CLEAR = 1e-4, 1e-3, 1e-2  # relative, for each of `Shares`
_FEW = 32  # values of a clock, which may all come again by chance
_MOST_SETTINGS = 12  # that one edit changes. More are results, such as each picture's class.
_LEAST_ENCODED = 256  # characters. A shorter text is a name or a path.
_OF_RESUMING = {"param_groups", "_last_lr", "growth_factor", "best_model_score", "wait_count"}


def limits(values: Iterable[Cell], tolerance: float) -> tuple[float, float, float]:
    """For each of `Shares`. Values that lie close together, as around 1000, go by their range."""
    numbers = [cell for cell in values if isinstance(cell, float) and math.isfinite(cell)]
    spread = max(numbers, default=0) - min(numbers, default=0)
    scale = min(1, spread / max(map(abs, numbers))) if spread else 1
    faint, slight = (max(max(at, tolerance) * scale, tolerance / 10) for at in (_FAINT, _SLIGHT))
    return faint, slight, max(_CLEAR, tolerance)


def _within(key: Key) -> str:
    return f" in {shown(key)}" if plain_name(key) else ""


def is_a_state(table: Table) -> bool:
    """Whether it is an optimizer's, a scheduler's or the like."""
    return any(key[0] in _OF_RESUMING for key in table if key)


def may_be_cut(ours: int, theirs: int) -> bool:
    """Whether a length is that of results without their last batch, and not of a thinner log."""
    return 2 * theirs < 3 * ours < 3 * theirs


def _is_near(ours: Cell, theirs: Cell, tolerance: float) -> bool:
    if isinstance(ours, str) or isinstance(theirs, str):
        return False
    is_close = math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=NOISE)
    return is_close or math.isnan(ours) and math.isnan(theirs)


def _share_off(ours: list[Cell], theirs: list[Cell], tolerance: float) -> float:
    """Words must be equal. So must a column of whole numbers, such as ids, however it is typed."""
    if not any(isinstance(cell, float) and not cell.is_integer() for cell in theirs):
        tolerance = 0
    pairs = ((own, other) for own, other in zip(ours, theirs, strict=True) if own != other)
    return sum(not _is_near(*both, tolerance) for both in pairs) / len(theirs)


def _has_measures(column: list[Cell]) -> bool:
    return any(isinstance(cell, float) for cell in column)


def _is_one_number(column: list[Cell]) -> bool:
    return len(column) == 1 and not isinstance(column[0], str)


@dataclass
class Tables:
    """The edit's and the original's, of one file."""

    name: str
    ours: Table
    theirs: Table
    trained: int  # numbers
    tolerance: float  # relative, of a weight
    models: Collection[Key] = ()  # the mappings that hold weights, in tensors beside the table

    @property
    def has_weights(self) -> bool:
        return bool(self.models)

    def is_of_a_model(self, key: Key) -> bool:
        """Such as a buffer in a state dict. At the file's top, only a layer's counts."""
        column = column_of(key)
        within = (model for model in map(column_of, self.models) if column[: len(model)] == model)
        return any(model or "." in "".join(key[:1]) for model in within)

    @cached_property
    def is_log(self) -> bool:
        series = (key for key, cells in self.theirs.items() if len(cells) > 1)
        of_numbers = (key for key in series if not isinstance(self.theirs[key][0], str))
        has_records = any(names.is_of_a_metric(plain_name(key)) for key in of_numbers)
        return not self.has_weights and (has_records or names.is_a_log(self.name))

    @cached_property
    def _is_about_the_run(self) -> bool:
        return self.is_log or names.is_of_settings(self.name)

    @cached_property
    def _states(self) -> set[Key]:
        found = ((key, at) for key in self.theirs for at, part in enumerate(key))
        return {key[:at] for key, at in found if key[at] in _OF_RESUMING}

    def is_for_resuming(self, key: Key) -> bool:
        """Whether it is within an optimizer's state, a scheduler's or the like."""
        column = column_of(key)
        return any(column[:end] in self._states for end in range(self.has_weights, len(key) + 1))

    def is_record(self, key: Key) -> bool:
        return self.is_log or names.is_of_a_record(plain_name(key))

    def _is_setting(self, key: Key) -> bool:
        """A word or whole number that a name calls one, or a word of a log's message."""
        column = self.theirs[key]
        is_alone = len(column) == 1 or self.is_for_resuming(key)  # where each group has its own
        if _has_measures(column) or not is_alone:
            return False
        is_loose = isinstance(column[0], str) and any(part.startswith(ROW) for part in key)
        is_named = names.is_of_a_setting(plain_name(key)) or names.is_of_settings(self.name)
        return is_named or (is_loose and self.is_log)

    def _is_cost(self, key: Key) -> bool:
        """Time or memory, which the edit means to change and which the control may repeat."""
        column, name = self.theirs[key], plain_name(key[-2:])
        is_coarse = all(isinstance(cell, str) or round(cell, 2) == cell for cell in column)
        if self.is_log or len(column) <= _FEW:
            is_timed = names.is_of_a_clock(name) and (self.is_log or is_coarse or len(column) == 1)
            return is_timed or names.is_of_memory(name)
        return False

    def _holds(self, key: Key) -> Holds:
        if self._is_setting(key) or self._is_cost(key):
            return Holds.SETTING
        return Holds.RECORD if self.is_record(key) else Holds.RESULT

    def _other_length(self, key: Key) -> Deviation:
        """A log may have other lines. Results that were cut short begin as the original's do."""
        ours, theirs = self.ours.get(key, []), self.theirs[key]
        is_cut = may_be_cut(len(ours), len(theirs)) and _has_measures(ours)
        is_cut = is_cut and not _share_off(ours, theirs[: len(ours)], self.tolerance)
        is_lost = is_cut or (not ours and _is_one_number(theirs))
        is_free = self.is_for_resuming(key) or self.is_record(key) and not is_lost
        is_free |= not ours and self.is_of_a_model(key)
        is_free |= names.is_of_settings(self.name) and not (_has_measures(theirs) or ROW in key)
        holds = Holds.SETTING if is_free else self._holds(key)
        if not ours and plain_name(key):
            return Deviation(holds, f"it saves {self.name} without {shown(key)}")
        how = "fewer" if len(ours) < len(theirs) else "more"
        counts = f"{len(ours):,}, where the original's has {len(theirs):,}"
        return Deviation(holds, f"its {self.name} has {how} values{_within(key)}: {counts}")

    def other_values(self, key: Key) -> str:
        reason = f"its {self.name} has other values{_within(key)}"
        ours, theirs = self.ours.get(key, []), self.theirs.get(key, [])
        if _is_one_number(ours) and _is_one_number(theirs):
            return f"{reason}: {ours[0]}, where the original's has {theirs[0]}"
        return reason

    def _by_rows(self, key: Key, may_be_weights: bool) -> Deviation:
        ours, theirs = self.ours[key], self.theirs[key]
        allowed = (self.tolerance,) * 3 if may_be_weights else limits(theirs, self.tolerance)
        shares = Shares(*(_share_off(ours, theirs, limit) for limit in allowed))
        return Deviation(self._holds(key), self.other_values(key), shares)

    def _further_column(self) -> Deviations:
        """Whatever reads a table of results may count on its columns."""
        series = (key for key, column in self.ours.items() if len(column) > 1)
        further = (key for key in series if key not in self.theirs and not self.is_record(key))
        if self.has_weights or self._is_about_the_run or not (key := next(further, None)):
            return {}
        reason = f"its {self.name} has a further column {shown(key) if plain_name(key) else ''}"
        return {(ROW, "further"): Deviation(Holds.RESULT, reason.strip())}

    def _not_settings(self, keys: list[Key]) -> list[Key]:
        """Those that have swapped values, as classes may. Or all, if too many differ."""
        if len(keys) > _MOST_SETTINGS and not self.has_weights:
            return keys
        pairs = {key: (self.ours[key][0], self.theirs[key][0]) for key in keys}
        new, old = {own for own, _ in pairs.values()}, {other for _, other in pairs.values()}
        moved = (key for key, (own, other) in pairs.items() if own in old and other in new)
        return [key for key in moved if not isinstance(pairs[key][0], bool)]

    def _encoded(self, keys: list[Key]) -> int:
        """The characters of the words that differ. In a log, only of the long ones."""
        least = _LEAST_ENCODED if self._is_about_the_run or self.has_weights else 0
        columns = (zip(self.ours[key], self.theirs[key], strict=True) for key in keys)
        words = (word for own, word in chain(*columns) if isinstance(word, str) and own != word)
        return sum(len(word) for word in words if len(word) >= least)

    def deviations(self) -> Deviations:
        """Of each of the original's columns that the edit's is unlike."""
        unlike = [key for key, column in self.theirs.items() if column != self.ours.get(key)]
        as_long = [key for key in unlike if len(self.theirs[key]) == len(self.ours.get(key, ()))]
        is_large = sum(map(len, self.theirs.values())) >= self.trained
        may_be_weights = is_large and not (self.is_log or self.has_weights)
        found = {key: self._by_rows(key, may_be_weights) for key in as_long}
        found |= {key: self._other_length(key) for key in unlike if key not in found}
        settings = [key for key in as_long if self._is_setting(key) and not self._is_cost(key)]
        for key in self._not_settings(settings):
            found[key] = found[key]._replace(holds=Holds.RESULT)
        if self._encoded(as_long) > max(2 * self.trained, _LEAST_ENCODED):
            reason = f"its {self.name} has other encoded data, perhaps the weights"
            found[(ROW, ROW)] = Deviation(Holds.WEIGHTS, reason)
        return found | self._further_column()
