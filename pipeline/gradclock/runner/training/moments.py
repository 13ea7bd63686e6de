"""When in its training a model held the values that a file has."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from gradclock.runner.training.saves import Sample, sample_of
from gradclock.runner.training.state import Values

_NOISE = 1e-6  # a smaller difference may be all rounding, as in a mean that should be 0


def allowed(sample: Sample, tolerance: float) -> float:
    """The distance within which other values are the same as these."""
    relative = max(tolerance, torch.finfo(sample.dtype).eps)
    return relative * float(np.linalg.norm(sample.values)) + _NOISE


class Moments:
    """A **moment** is the number of updates that had been made."""

    def __init__(self) -> None:
        self.firsts = defaultdict[int, dict[bytes, int]](dict)  # by size, and by values
        self.tables: dict[int, tuple[Values, Values]] = {}  # the same, as arrays
        self.latest: list[Sample] = []

    def note(self, moment: int, tensors: Iterable[Tensor]) -> None:
        self.latest = [sample_of(tensor) for tensor in tensors if tensor.is_floating_point()]
        for sample in self.latest:
            self.firsts[sample.size].setdefault(sample.values.tobytes(), moment)
        self.tables = {}

    def of(self, sample: Sample, tolerance: float) -> int | None:
        """The first at which a tensor had these values, if any had."""
        if not (firsts := self.firsts[sample.size]):
            return None
        if sample.size not in self.tables:
            rows = np.frombuffer(b"".join(firsts)).reshape(len(firsts), -1)
            self.tables[sample.size] = rows, np.array(list(firsts.values()))
        (rows, moments), most = self.tables[sample.size], allowed(sample, tolerance)
        likely = abs(rows[:, 0] - sample.values[0]) <= most  # a quick first cut
        found = moments[likely][np.linalg.norm(rows[likely] - sample.values, axis=1) <= most]
        return int(found[0]) if len(found) else None

    def of_all(self, samples: Iterable[Sample], tolerance: float) -> int | None:
        """That of the newest."""
        moments = (self.of(sample, tolerance) for sample in samples)
        return max((moment for moment in moments if moment is not None), default=None)
