"""Comparing the files that two scripts save. Two that train alike may still leave other weights."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from enum import IntEnum, auto
from itertools import takewhile
from pathlib import Path

import numpy as np

from gradclock.runner.training.checkpoints import Key
from gradclock.runner.training.moments import Moments, allowed
from gradclock.runner.training.pairing import pair
from gradclock.runner.training.saves import Changes, Files, Sample, Saved, changed
from gradclock.runner.training.state import Values

_COMPILED = "_orig_mod."
_OTHER_OUTPUT = 0.05  # relative, of a tensor that is no weight
_MOST_NAMED = 3  # remarks, or parts in one
_PARTICULARS = re.compile(r"`.*?`|\S*[\d.]\S+")  # keys, and the names of files
_LATE = 0.9  # of all updates. A file that is saved again and again holds weights from after that.


class Severity(IntEnum):
    """What a mismatch between two files does to the verdict."""

    DIFFERS = auto()
    UNSURE = auto()  # the edit may mean to save other weights
    REMARK = auto()


Mismatch = tuple[Severity, str]


def _name(key: Key) -> str:
    return ".".join(key).replace(_COMPILED, "")


def _are_alike(ours: Sample, theirs: Sample, tolerance: float) -> bool:
    most = max(allowed(ours, tolerance), allowed(theirs, tolerance))
    return ours.size == theirs.size and bool(np.linalg.norm(ours.values - theirs.values) <= most)


def _by_size(saved: Saved) -> dict[int, dict[str, Values]]:
    groups = defaultdict[int, dict[str, Values]](dict)
    for key, sample in saved.tensors.items():
        groups[sample.size][_name(key)] = sample.values
    return groups


def _paired_keys(ours: Saved, theirs: Saved) -> dict[Key, Key]:
    """By name, unless both have names that the other lacks, as when layers were renamed."""
    own, other = ({_name(key): key for key in saved.tensors} for saved in (ours, theirs))
    by_name = own.keys() <= other.keys() or other.keys() <= own.keys()
    pairs, rivals = dict[str, str](), _by_size(theirs)
    for size, some in _by_size(ours).items():
        same = {name: name for name in some if name in rivals[size]}
        pairs |= same if by_name else pair(some, rivals[size])
    return {own[name]: other[partner] for name, partner in pairs.items()}


def _paired_paths(ours: Files, theirs: Files) -> dict[Path, Path]:
    """Those of one name. Most folders in common decide, as a folder may be named for the time."""

    def shared(own: Path, other: Path) -> int:
        parts = zip(reversed(own.parts), reversed(other.parts), strict=False)
        return len(list(takewhile(lambda both: both[0] == both[1], parts)))

    pairs = {path: path for path in ours if path in theirs}
    free = sorted(theirs.keys() - pairs.keys())
    for own in sorted(ours.keys() - pairs.keys()):
        if scores := {other: shared(own, other) for other in free if other.name == own.name}:
            pairs[own] = max(scores, key=scores.__getitem__)
            free.remove(pairs[own])
    return pairs


class FileComparison:
    """Of an edit's files with the original's, after the same update."""

    def __init__(self) -> None:
        self.ours: Files = {}
        self.theirs: Files = {}
        self.moments, self.tolerance = Moments(), 0.0
        self.has_ended = False  # until then, either may still save a file again
        self.alias = ""  # a variable that the edit saves later, and that is no copy of the weights
        self.remarks: dict[str, str] = {}  # one of each kind

    def _moment(self, saved: Saved) -> int | None:
        return self.moments.of_all(saved.tensors.values(), self.tolerance)

    def _is_weight(self, key: Key, sample: Sample) -> bool:
        """Or a buffer, or an average. One that was merged or gathered has no moment."""
        return _name(key).endswith("weight") or self.moments.of(sample, self.tolerance) is not None

    def _other_weights(self, name: str, ours: Saved, theirs: Saved) -> Iterator[Mismatch]:
        own, other = self._moment(ours), self._moment(theirs)
        reason = f"it saves other values in {name} than the original does"
        if other is not None and own in (None, other):
            yield Severity.DIFFERS, reason
        elif not self.has_ended:
            return
        elif own is None or other is None:
            yield Severity.UNSURE, f"{reason}, perhaps as it saves at other times"
        elif own > other and self.alias:
            yield Severity.DIFFERS, f"{reason}, as `{self.alias}` is no copy of the weights"
        elif own < other and self._is_routine(name, other):
            yield Severity.REMARK, f"It saves less often, so {name} holds earlier weights"
        else:
            when = "an earlier" if own < other else "a later"
            yield Severity.UNSURE, f"{reason}, from {when} update"

    def _is_routine(self, name: str, moment: int) -> bool:
        """Whether the original saves this file as it goes, and does not choose its moment."""
        last = self.moments.of_all(self.moments.latest, self.tolerance) or 0
        return moment >= _LATE * last and "best" not in name.lower()

    def _lacking(
        self, name: str, ours: Saved, theirs: Saved, paired: set[Key]
    ) -> Iterator[Mismatch]:
        """A tied weight needs to be there only once."""
        holders, sizes = {key[:-1] for key in paired}, Counter[str]()
        held = {theirs.tensors[key].values.tobytes() for key in paired}
        for key, sample in theirs.tensors.items():
            if key in paired or sample.values.tobytes() in held:
                continue
            is_within = key[:-1] in holders
            part = _name(key if is_within else key[:1])
            sizes[part] += sample.size
            if self.moments.of(sample, self.tolerance):  # training has changed it
                severity = Severity.DIFFERS if is_within else Severity.UNSURE
                yield severity, f"it saves {name} without `{part}`"
        if 0 < len(ours.parts) < len(theirs.parts):
            sizes.update(sorted(theirs.parts - ours.parts))
        if largest := [f"`{part}`" for part, _ in sizes.most_common(_MOST_NAMED)]:
            more = " and more" * (len(sizes) > _MOST_NAMED)
            yield Severity.REMARK, f"It saves {name} without {', '.join(largest)}{more}"

    def _of_pair(self, name: str, ours: Saved, theirs: Saved) -> Iterator[Mismatch]:
        keys = _paired_keys(ours, theirs)
        samples = {other: (ours.tensors[own], theirs.tensors[other]) for own, other in keys.items()}
        unlike = [key for key, both in samples.items() if not _are_alike(*both, self.tolerance)]
        if any(self._is_weight(key, theirs.tensors[key]) for key in unlike):
            yield from self._other_weights(name, ours, theirs)
        elif self.has_ended:
            far = (key for key in unlike if not _are_alike(*samples[key], _OTHER_OUTPUT))
            for where in (f"`{_name(key)}` in {name}" if key else name for key in far):
                yield Severity.REMARK, f"It saves other values in {where}"
        yield from self._lacking(name, ours, theirs, set(samples))
        for own, other in keys.items():
            if remark := _other_form(name, own[-1:], other[-1:], *samples[other]):
                yield Severity.REMARK, remark

    def _unpaired(self, ours: Files, theirs: Files) -> Iterator[Mismatch]:
        """Two may be the same file under two names: those of one moment, or else the latest."""
        own, other = self._by_moment(ours), self._by_moment(theirs)
        rivals = {moment: path for path, moment in other.items()}
        pairs = {path: rivals[moment] for path, moment in own.items() if moment in rivals}
        new = [path for path in own if path not in pairs]
        missing = [path for path, moment in other.items() if moment not in own.values()]
        is_thinned = len(new) < len(missing) and max(rivals) in own.values()
        if new and missing and not is_thinned:
            pairs[new[-1]] = missing.pop()
        for path, rival in pairs.items():
            for severity, reason in self._of_pair(path.name, ours[path], theirs[rival]):
                yield Severity.UNSURE if severity is Severity.DIFFERS else severity, reason
        for path in reversed(missing):
            if self.alias:
                yield Severity.UNSURE, f"no file has the weights of the original's {path.name}"
            yield Severity.REMARK, f"It does not save {path.name}"

    def _by_moment(self, files: Files) -> dict[Path, int]:
        """Those that hold weights, earliest first."""
        moments = {path: self._moment(saved) for path, saved in files.items()}
        known = {path: moment for path, moment in moments.items() if moment}
        return dict(sorted(known.items(), key=lambda item: (item[1], item[0])))

    def _mismatches(self, new: Container[Path]) -> Iterator[Mismatch]:
        """Until the end, only among the files that are `new` on either side."""
        ours, theirs = self.ours, self.theirs
        pairs = _paired_paths(ours, theirs)
        for own, other in pairs.items():
            if self.has_ended or own in new or other in new:
                yield from self._of_pair(own.name, ours[own], theirs[other])
        if self.has_ended:
            taken = set(pairs.values())
            yield from self._unpaired(
                {path: saved for path, saved in ours.items() if path not in pairs},
                {path: saved for path, saved in theirs.items() if path not in taken},
            )

    def compare(self, ours: Changes, theirs: Changes) -> Mismatch | None:
        """Take in what each side has saved. Returns the gravest mismatch, or keeps remarks."""
        self.ours, self.theirs = changed(self.ours, ours), changed(self.theirs, theirs)
        found = sorted(self._mismatches(ours.keys() | theirs.keys()), key=lambda each: each[0])
        if found and found[0][0] is not Severity.REMARK:
            return found[0]
        for _, reason in found:
            self.remarks.setdefault(_PARTICULARS.sub("", reason), reason)
        return None

    @property
    def remark(self) -> str:
        return ". ".join(list(self.remarks.values())[:_MOST_NAMED])


def _other_form(name: str, own: Key, other: Key, ours: Sample, theirs: Sample) -> str:
    """How the same tensor is stored otherwise, if it is."""
    if own != other and _name(own) == _name(other):
        return (
            f"Only one side's keys in {name} have `{_COMPILED}`, so the other cannot load it. "
            "`model.compile()` leaves the keys as they are"
        )
    if own != other and re.search(r"\D", _name(own)) and re.search(r"\D", _name(other)):
        return f"Its {name} has the key `{_name(own)}` where the original's has `{_name(other)}`"
    if ours.dtype != theirs.dtype:
        return f"Its {name} has {ours.dtype} where the original's has {theirs.dtype}"
    return ""
