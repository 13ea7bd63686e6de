"""Which of a script's tensors held the values that a file has, and when."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from gradclock.runner.training.saved.saves import Sample, sample_of
from gradclock.runner.training.saved.tables import NOISE
from gradclock.runner.training.state import Values


def _allowed(sample: Sample, tolerance: float) -> float:
    """The distance within which other values are the same as these."""
    return max(tolerance, sample.rounding) * float(np.linalg.norm(sample.values)) + NOISE


def are_alike(ours: Sample, theirs: Sample, tolerance: float) -> bool:
    if ours.size != theirs.size:
        return False
    most = max(_allowed(ours, tolerance), _allowed(theirs, tolerance))
    return bool(np.linalg.norm(ours.values - theirs.values) <= most)


class History:
    """Of the tensors' values. A time in it is the number of updates that had been made."""

    def __init__(self) -> None:
        self.tolerance = 0.0  # relative
        self.trained: set[str] = set()
        self.latest: dict[str, Sample] = {}
        self._firsts = defaultdict[int, dict[tuple[str, bytes], int]](dict)  # by size
        self._tables: dict[int, tuple[Values, list[tuple[str, int]]]] = {}  # the same, to search

    @property
    def trained_size(self) -> int:
        return sum(sample.size for name, sample in self.latest.items() if name in self.trained)

    def note(self, update: int, tensors: Mapping[str, Tensor]) -> None:
        self.latest = {name: sample_of(t) for name, t in tensors.items() if t.is_floating_point()}
        for name, sample in self.latest.items():
            self._firsts[sample.size].setdefault((name, sample.values.tobytes()), update)
        self._tables = {}

    def holders(self, sample: Sample) -> dict[str, int]:
        """Each tensor that has had these values, with the first update at which it did."""
        if not (firsts := self._firsts[sample.size]):
            return {}
        if sample.size not in self._tables:
            rows = np.frombuffer(b"".join(values for _, values in firsts)).reshape(len(firsts), -1)
            self._tables[sample.size] = rows, [(name, at) for (name, _), at in firsts.items()]
        (rows, labels), most = self._tables[sample.size], _allowed(sample, self.tolerance)
        [likely] = np.nonzero(abs(rows[:, 0] - sample.values[0]) <= most)  # a quick first cut
        found = likely[np.linalg.norm(rows[likely] - sample.values, axis=1) <= most]
        return dict(labels[row] for row in reversed(found))

    def update_of(self, sample: Sample) -> int | None:
        return min(self.holders(sample).values(), default=None)

    def latest_update(self, samples: Mapping[Any, Sample]) -> int | None:
        updates = map(self.update_of, samples.values())
        return max((at for at in updates if at is not None), default=None)

    def are_of_two_tensors(self, ours: Sample, theirs: Sample) -> bool:
        """As those of a weight and of its average are."""
        own, other = (self.holders(each).keys() & self.latest.keys() for each in (ours, theirs))
        return bool(own and other) and own.isdisjoint(other)

    def is_made_up(self, ours: Sample, theirs: Sample) -> bool:
        """Whether `theirs` are a trained weight's values, and no tensor ever had `ours`."""
        is_trained = any(at and name in self.trained for name, at in self.holders(theirs).items())
        return is_trained and not self.holders(ours)
