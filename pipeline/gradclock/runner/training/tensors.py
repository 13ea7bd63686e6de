"""Comparing what two scripts do to their weights, buffers and averages between updates."""

from collections.abc import Container

import numpy as np
import torch
from torch import Tensor

from gradclock.runner.training import kept
from gradclock.runner.training.messages import Part
from gradclock.runner.training.notes import Notes, relative
from gradclock.runner.training.pairing import pair
from gradclock.runner.training.recording import Ending, Update, Use
from gradclock.runner.training.saved.restores import is_cast
from gradclock.runner.training.state import SAMPLED, State, Values, is_aligned, norm, values_of

_OTHER_COPY = 1e-3  # relative
_ROUNDING_STEPS = 2.5e4  # a change is measured against this many of its tensor's rounding steps


class TensorComparison:
    """Of a follower's `state` with the leader's."""

    def __init__(self, state: State, notes: Notes) -> None:
        self.state, self.notes = state, notes
        self.sought: set[str] = set()  # the leader's tensors for which we have searched anew
        self.rounding = 0.0  # the leader's, at its latest update
        self.partners: dict[str, str] = {}  # the leader's name for each of ours
        self.previous: dict[tuple[Part, str], tuple[Values | None, Values]] = {}  # ours, theirs
        self.other_copy = ""  # the first that is put aside with other values

    def compare_change(self, part: Part, name: str, ours: Values | None, theirs: Values) -> None:
        """Compare what each side did to a tensor since it was last seen."""
        own_before, before = self.previous[part, name]
        if len(before) != len(theirs):  # it grows, as a cache does
            return
        change = theirs - before
        if ours is None or own_before is None or not len(ours) == len(own_before) == len(theirs):
            if ours is None and np.nan_to_num(change).any():
                self.notes.measure(part, name, 1.0, is_absent=True)
            return
        size = norm(change) + _ROUNDING_STEPS * self.rounding * norm(theirs)
        self.notes.measure(part, name, relative(norm(ours - own_before, change), size))

    def _has_changed(self, name: str, theirs: Values) -> bool:
        _, before = self.previous.get((Part.STATE, name), (None, theirs))
        return not np.array_equal(before, theirs, equal_nan=True)

    def should_search(self, update: Update) -> bool:
        """Whether the leader has changed a tensor whose partner may be too new to be known."""
        unpaired = update.watched.keys() - self.partners.values() - update.optional - self.sought
        missed = {name for name in unpaired if self._has_changed(name, update.watched[name])}
        self.sought |= missed
        return bool(missed)

    def _stand_in(self, theirs: Values) -> str:
        """An unpaired tensor of ours that may be that average in another form, such as a sum."""
        unpaired = sorted(self.state.tensors.keys() - self.partners.keys())
        for name in unpaired:
            if name in self.state.near or is_aligned(
                values_of(self.state.tensors[name], SAMPLED), theirs
            ):
                return name
        return ""

    def pair_state(self, update: Update, uses: list[Use]) -> None:
        """The trained tensors go first, as an average of them starts with the same values."""
        trained = {self.state.name_of(use.tensor) for use in uses}
        weights = {
            name: values_of(torch.from_numpy(weight.values), SAMPLED)
            for name, weight in update.weights.items()
        }
        for names, theirs in ((trained, weights), (self.state.tensors, update.watched | weights)):
            taken = set(self.partners.values())
            ours = {
                name: values_of(tensor, SAMPLED)
                for name, tensor in self.state.tensors.items()
                if name in names and name not in self.partners
            }
            free = {name: values for name, values in theirs.items() if name not in taken}
            self.partners |= pair(ours, free, by_order=False)

    def _counterparts(self) -> dict[str, Tensor]:
        """Our tensors, under the leader's names."""
        tensors = self.state.tensors
        return {other: tensors[own] for own, other in self.partners.items() if own in tensors}

    def _is_put_aside(self, update: Update, name: str, own: str) -> bool:
        """Whether it is a copy that one side does not use yet, and so may make in another way."""
        variable = self.state.variables.get(own)
        is_ours_aside = bool(variable and kept.is_put_aside(variable))
        return name in update.copies and (update.copies[name] or is_ours_aside)

    def compare_state(self, update: Update) -> None:
        self.rounding = update.rounding
        own_names = {other: own for own, other in self.partners.items()}
        in_use, tensors = {}, self._counterparts()
        for name, theirs in update.watched.items():
            if not self._is_put_aside(update, name, own_names.get(name, "")):
                in_use[name] = theirs
            elif name in tensors and not self.other_copy:
                ours = values_of(tensors[name], SAMPLED)
                if len(ours) != len(theirs) or norm(ours, theirs) > _OTHER_COPY * norm(theirs):
                    self.other_copy = name
        self._compare_watched(in_use, update.optional)

    def _compare_watched(self, watched: dict[str, Values], optional: Container[str]) -> None:
        tensors = self._counterparts()
        for name, values in watched.items():
            ours = values_of(tensors[name], SAMPLED) if name in tensors else None
            if (Part.STATE, name) in self.previous and (ours is not None or name not in optional):
                self.compare_change(Part.STATE, name, ours, values)
                is_missed = ours is None and len(values) > 1 and self._has_changed(name, values)
                if is_missed and (own := self._stand_in(values)):
                    self.notes.doubt(f"its `{own}` cannot be paired with `{name}`")
            self.previous[Part.STATE, name] = ours, values

    def compare_ending(self, ending: Ending, rounding: float) -> None:
        """`rounding` is that of the coarsest type in the follower's training."""
        tensors = self._counterparts()
        for name, values in ending.weights.items():
            is_known = name in tensors and (Part.WEIGHT, name) in self.previous
            if is_known and not is_cast(tensors[name], values, None, rounding):
                self.compare_change(Part.WEIGHT, name, values_of(tensors[name]), values)
        watched = {
            name: values
            for name, values in ending.watched.items()
            if name in tensors and not is_cast(tensors[name], values, SAMPLED, rounding)
        }
        self._compare_watched(watched, optional=watched)
