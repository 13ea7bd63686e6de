"""Comparing what one of an edit's saved files holds with what the original's does."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import zip_longest

from gradclock.runner.training.saved.checkpoints import Key, Plain, is_in_a_list
from gradclock.runner.training.saved.file_pairs import COMPILED, paired_keys, plain_name
from gradclock.runner.training.saved.history import NOISE, History, are_alike
from gradclock.runner.training.saved.names import is_a_log, is_a_timing, tells_of_training
from gradclock.runner.training.saved.saves import Saved
from gradclock.runner.training.variables import BEST_SCORE

MOST_NAMED = 3
_LONGEST_KEY = 60  # characters that are shown
_OTHER_OUTPUT = 0.01  # relative, of what is no weight
_LATE = 0.9  # of all updates. A file that is saved again and again holds weights from after that.


class Severity(IntEnum):
    """What a mismatch between two files does to the verdict."""

    DIFFERS = auto()
    UNSURE = auto()  # the edit may mean to save other weights
    OUTPUT = auto()  # in what is no weight. It counts if the original repeats its own.
    REMARK = auto()


Mismatch = tuple[Severity, str]


def listed(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + f" and {more} more" * (more > 0)


def _shown(key: Key) -> str:
    name = plain_name(key)
    return f"`…{name[-_LONGEST_KEY:]}`" if len(name) > _LONGEST_KEY else f"`{name}`"


def _are_near(ours: Plain, theirs: Plain) -> bool:
    """Two whole numbers, such as counts of epochs, must be equal."""
    if isinstance(ours, str | bytes) or isinstance(theirs, str | bytes):
        return ours == theirs
    tolerance = 0 if isinstance(ours, int) and isinstance(theirs, int) else _OTHER_OUTPUT
    is_close = math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=NOISE)
    return is_close or math.isnan(ours) and math.isnan(theirs)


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
    alias: str  # a variable that the edit saves later, and that is no copy of the weights

    def __post_init__(self) -> None:
        self.keys = paired_keys(self.ours, self.theirs)
        self.samples = {
            other: (self.ours.tensors[own], self.theirs.tensors[other])
            for own, other in self.keys.items()
        }

    def mismatches(self) -> Iterator[Mismatch]:
        if difference := _other_operators(self.ours.operators, self.theirs.operators):
            yield Severity.UNSURE, f"its {self.name} {difference}, so it may give other outputs"
            return
        tolerance = self.history.tolerance
        unlike = [key for key, both in self.samples.items() if not are_alike(*both, tolerance)]
        if weights := list(filter(self._is_weight, unlike)):
            yield from self._other_weights(weights)
        elif self.has_ended:
            yield from self._other_outputs(unlike)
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
        """Whether the original saves this file as it goes, and does not choose when."""
        last = self.history.latest_update(self.history.latest) or 0
        return self.was_saved_before and update >= _LATE * last and "best" not in self.name.lower()

    def _other_outputs(self, unlike: list[Key]) -> Iterator[Mismatch]:
        """Beside the same weights: predictions, the inputs' statistics, a count of epochs."""
        ours, theirs = self.ours.numbers, self.theirs.numbers
        keys = [key for key in unlike if not are_alike(*self.samples[key], _OTHER_OUTPUT)]
        keys += [key for key in theirs if key in ours and not _are_near(ours[key], theirs[key])]
        if scores := [key for key in keys if BEST_SCORE.search("".join(key[-1:]))]:
            what = f"its {self.name} has another `{scores[0][-1]}`"
            yield Severity.UNSURE, f"{what}, so it may choose other weights as its best"
        encoded = sum(len(data) for key in keys if isinstance(data := theirs.get(key), bytes))
        if encoded > 2 * self.history.trained_size:
            yield Severity.UNSURE, f"its {self.name} has other encoded data, perhaps the weights"
        for key in keys:
            if is_a_timing(plain_name(key)) or isinstance(theirs.get(key), bytes):
                continue
            where = f" in {_shown(key)}" if key else ""
            yield self._of_no_weight(key), f"its {self.name} has other values{where}"

    def _of_no_weight(self, key: Key) -> Severity:
        """Results and statistics count, as does a model's mode. Logs and other counts do not."""
        has_weights = any(map(self._is_weight, self.theirs.tensors))
        is_logged = tells_of_training(plain_name(key)) or (is_a_log(self.name) and not has_weights)
        number = self.theirs.numbers.get(key)
        is_label = type(number) is int and is_in_a_list(key) and not has_weights
        is_count = isinstance(number, int) and not (is_label or key[-1:] == ("training",))
        is_result = self.has_ended and not (is_logged or is_count)
        return Severity.OUTPUT if is_result else Severity.REMARK

    def _lacking(self) -> Iterator[Mismatch]:
        """A tied weight needs to be in its model's state only once."""
        holders, sizes = {key[:-1] for key in self.samples}, Counter[str]()
        held = {(key[:-1], theirs.values.tobytes()) for key, (_, theirs) in self.samples.items()}
        for key, sample in self.theirs.tensors.items():
            if key in self.ours.numbers or (key[:-1], sample.values.tobytes()) in held:
                continue
            if key in self.ours.tensors:
                severity = Severity.UNSURE if self._is_weight(key) else self._of_no_weight(key)
                severity = Severity.DIFFERS if self.history.update_of(sample) else severity
                what = f"`{plain_name(key)}`" if key else "its array"
                yield severity, f"its {self.name} has another size for {what}"
                continue
            is_within = key[:-1] in holders
            part = plain_name(key if is_within else key[:1]) or "its tensor"
            sizes[part] += sample.size
            if self.history.update_of(sample):  # training has changed it
                severity = Severity.DIFFERS if is_within else Severity.UNSURE
                yield severity, f"it saves {self.name} without `{part}`"
        present = {part for key in (*self.ours.tensors, *self.ours.numbers) for part in key}
        sizes.update(key[0] for key in self.theirs.numbers if key and key[0] not in present)
        names = (part for part, _ in sizes.most_common())
        if parts := [f"some of `{part}`" if part in present else f"`{part}`" for part in names]:
            yield Severity.REMARK, f"it saves {self.name} without {listed(parts)}"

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
        if ours.dtype != theirs.dtype:
            return f"its {self.name} has {ours.dtype} where the original's has {theirs.dtype}"
        return ""
