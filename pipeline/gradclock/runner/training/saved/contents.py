"""Comparing what one of an edit's saved files holds with what the original's does."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import zip_longest

import numpy as np

from gradclock.runner.training.messages import MOST_NAMED, Deviation, Holds, Shares
from gradclock.runner.training.saved.columns import COMPILED, Key, plain_name, shown
from gradclock.runner.training.saved.file_pairs import paired_keys
from gradclock.runner.training.saved.history import History, are_alike
from gradclock.runner.training.saved.saves import Saved
from gradclock.runner.training.saved.tables import NOISE, Deviations, Tables, limits, may_be_cut
from gradclock.runner.training.variables import BEST_SCORE


class Severity(IntEnum):
    """What a mismatch between two files does to the verdict."""

    DIFFERS = auto()
    UNSURE = auto()  # the edit may mean to save other weights
    REMARK = auto()


Mismatch = tuple[Severity, str]


def listed(names: Sequence[str], count: int) -> str:
    """The first of `count` names."""
    more = count - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + f" and {more} more" * (more > 0)


def _array_name(key: Key) -> str:
    return shown(key) if key else "its array"


def _other_operators(ours: list[str], theirs: list[str]) -> str:
    """The first difference between two graphs."""
    if ours and theirs:
        for own, other in zip_longest(ours, theirs, fillvalue="nothing"):
            if own != other:
                return f"has `{own}` where the original's has `{other}`"
    return ""


@dataclass
class Contents:
    name: str
    ours: Saved
    theirs: Saved
    history: History
    has_ended: bool  # until then, either side may still save the file again
    was_saved_before: bool  # by the original, before the stretch in which it ended
    updates: Collection[int]  # those whose weights the edit's files hold at its end
    alias: str  # a variable that the edit saves later, and that is no copy of the weights

    def __post_init__(self) -> None:
        self.keys = paired_keys(self.ours, self.theirs)
        self.partners = {other: own for own, other in self.keys.items()}
        self.samples = {
            other: (self.ours.tensors[own], self.theirs.tensors[other])
            for own, other in self.keys.items()
        }
        tables = self.ours.table, self.theirs.table
        sizes = self.history.trained_size, self.history.tolerance
        models = {key[:-1] for key in self.theirs.tensors if self._is_weight(key)}
        self.tables = Tables(self.name, *tables, *sizes, models)
        self.deviations: Deviations = {}  # in what is no weight, which the control may excuse

    def mismatches(self) -> Iterator[Mismatch]:
        if difference := _other_operators(self.ours.operators, self.theirs.operators):
            yield Severity.UNSURE, f"its {self.name} {difference}, so it may give other outputs"
            return
        tolerance = self.history.tolerance
        unlike = [key for key, both in self.samples.items() if not are_alike(*both, tolerance)]
        if weights := list(filter(self._is_weight, unlike)):
            yield from self._other_weights(weights)
        elif self.has_ended:
            arrays = {key: self._other_array(key) for key in self.samples}
            self.deviations |= {key: each for key, each in arrays.items() if any(each.shares)}
            self.deviations |= self.tables.deviations()
            yield from self._other_best_score()
        if not (weights and self._may_be_folded()):
            yield from self._lacking()
        for remark in filter(None, (self._other_form(*both) for both in self.keys.items())):
            yield Severity.REMARK, remark

    def _is_weight(self, key: Key) -> bool:
        """Or a buffer, or an average. No tensor has held one that was merged or gathered."""
        sample, is_named = self.theirs.tensors[key], plain_name(key).endswith("weight")
        is_exported = bool(self.theirs.operators) or not sample.dtype.is_floating_point
        return is_named or is_exported or bool(self.history.update_of(sample))

    def _other_weights(self, keys: list[Key]) -> Iterator[Mismatch]:
        history, unlike = self.history, [self.samples[key] for key in keys]
        own, other = (history.latest_update(side.tensors) for side in (self.ours, self.theirs))
        reason = f"it saves other values in {self.name} than the original does"
        if any(history.are_of_two_tensors(*both) for both in unlike):
            yield Severity.DIFFERS, f"{reason}, those of another model or layer"
        elif self._may_be_folded():
            yield Severity.UNSURE, f"{reason}, perhaps as it folds BatchNorm into them"
        elif other and (own in (None, other) or any(history.is_made_up(*b) for b in unlike)):
            yield Severity.DIFFERS, reason
        elif not self.has_ended:
            return
        elif own is None or not other:
            yield Severity.UNSURE, f"{reason}, and the check cannot tell from which update"
        elif own > other and self.alias:
            yield Severity.DIFFERS, f"{reason}, as `{self.alias}` is no copy of the weights"
        elif own < other and self._is_routine(other):
            yield Severity.REMARK, f"its {self.name} holds earlier weights than the original's"
        else:
            when = "an earlier" if own < other else "a later"
            yield Severity.UNSURE, f"{reason}, from {when} update"

    def _may_be_folded(self) -> bool:
        lacks = self.theirs.tensors.keys() - self.samples.keys()
        return any(plain_name(key).endswith("running_var") for key in lacks)

    def _is_routine(self, update: int) -> bool:
        """Whether the original saves this file as it goes, and the edit has its last weights."""
        is_last = update == self.history.latest_update(self.history.latest)
        is_chosen = "best" in self.name.lower() or not is_last
        return self.was_saved_before and update in self.updates and not is_chosen

    def _other_array(self, key: Key) -> Deviation:
        """Such as predictions, or the inputs' statistics."""
        holds = Holds.RECORD if self.tables.is_record(key) else Holds.RESULT
        ours, theirs = ([n for n in sample.shape if n > 1] for sample in self.samples[key])
        if ours != theirs and not self._is_weight(key):
            return Deviation(holds, f"its {self.name} has another shape for {_array_name(key)}")
        allowed = limits(self.theirs.tensors[key].values.tolist(), self.history.tolerance)
        shares = Shares(*(self._share_off(key, limit) for limit in allowed))
        return Deviation(holds, self.tables.other_values(key), shares)

    def _share_off(self, key: Key, limit: float) -> float:
        """Of a tensor's parts, or all of them if its sample is off."""
        if not are_alike(*self.samples[key], limit):
            return 1.0
        ours, theirs = self.ours.norms[self.partners[key]], self.theirs.norms[key]
        limit = max(limit, *(sample.rounding for sample in self.samples[key]))
        allowed = limit * np.maximum(theirs, theirs.mean()) + NOISE
        return float(np.mean(abs(ours - theirs) > allowed))

    def _other_best_score(self) -> Iterator[Mismatch]:
        for key, deviation in self.deviations.items():
            ours = self.ours.table.get(key, [None])[0]
            is_number = key in self.samples or isinstance(ours, int | float)
            if is_number and deviation.shares.clear and BEST_SCORE.search("".join(key[-1:])):
                what = f"its {self.name} has another `{key[-1]}`"
                yield Severity.UNSURE, f"{what}, so it may choose other weights as its best"

    def _other_size(self, key: Key) -> Iterator[Mismatch]:
        ours, theirs = self.ours.tensors[key], self.theirs.tensors[key]
        reason = f"its {self.name} has another size for {_array_name(key)}"
        if self._is_weight(key):
            yield Severity.DIFFERS if self.history.update_of(theirs) else Severity.UNSURE, reason
        elif self.has_ended:
            is_log = self.tables.is_record(key) and not may_be_cut(ours.size, theirs.size)
            self.deviations[key] = Deviation(Holds.SETTING if is_log else Holds.RESULT, reason)

    def _lacking(self) -> Iterator[Mismatch]:
        """A tied weight needs to be in its model's state only once."""
        holders, sizes = {key[:-1] for key in self.samples}, Counter[str]()
        held = {(key[:-1], theirs.values.tobytes()) for key, (_, theirs) in self.samples.items()}
        listed_names = set(map(plain_name, self.ours.table))
        for key, sample in self.theirs.tensors.items():
            if (key[:-1], sample.values.tobytes()) in held:
                continue
            if key in self.ours.tensors:
                yield from self._other_size(key)
                continue
            is_within = key[:-1] in holders
            part = plain_name(key if is_within else key[:1]) or "its tensor"
            reason = f"it saves {self.name} without `{part}`"
            is_spare = self.tables.is_for_resuming(key) or self.tables.is_record(key)
            is_spare |= self.tables.is_of_a_model(key)
            if self.history.update_of(sample):  # training has changed it
                yield Severity.DIFFERS if is_within else Severity.UNSURE, reason
            elif self.has_ended and not (is_spare or self.history.holders(sample)):
                self.deviations[key] = Deviation(Holds.RESULT, reason)
            elif plain_name(key) not in listed_names:
                sizes[part] += sample.size
        present = {part for key in (*self.ours.tensors, *self.ours.table) for part in key}
        names = (part for part, _ in sizes.most_common())
        if parts := [f"some of `{part}`" if part in present else f"`{part}`" for part in names]:
            yield Severity.REMARK, f"it saves {self.name} without {listed(parts, len(parts))}"

    def _other_form(self, own: Key, other: Key) -> str:
        """How the same tensor is stored otherwise, if it is."""
        ours, theirs = self.samples[other]
        names = plain_name(own[-1:]), plain_name(other[-1:])
        if own[-1:] != other[-1:] and names[0] == names[1]:
            return (
                f"only one side's keys in {self.name} have `{COMPILED}`, so the other cannot load "
                "it. `model.compile()` leaves the keys as they are"
            )
        if names[0] != names[1] and all(name and not name.isdigit() for name in names):
            return f"its {self.name} has the key `{names[0]}` where the original's has `{names[1]}`"
        if ours.shape != theirs.shape:
            return f"its {self.name} has the shape {ours.shape} for the original's {theirs.shape}"
        if ours.dtype != theirs.dtype:
            return f"its {self.name} has {ours.dtype} where the original's has {theirs.dtype}"
        return ""
