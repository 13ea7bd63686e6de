"""Whether one gradient is just a multiple of another, as after clipping that only one side does."""

import math

import numpy as np

from gradclock.runner.training.state import Values, norm

_LARGE = 0.1  # of the largest gradient so far. Cancellation can scale a smaller one.
_ASIDE = 0.1  # of the error, the most that may point in another direction
_LEAST_ELEMENTS = 8


class Scaling:
    """Over the weights of one update. A flipped ReLU turns a gradient, and clipping does not."""

    def __init__(self) -> None:
        self.largest = 0.0
        self._begin()

    def _begin(self) -> None:
        self.elements, self.size, self.error, self.along = 0, 0.0, 0.0, 0.0

    def add(self, ours: Values, theirs: Values) -> None:
        self.elements += len(theirs)
        self.size = math.hypot(self.size, norm(theirs))
        self.error = math.hypot(self.error, norm(ours, theirs))
        self.along += float(np.sum((ours - theirs) * theirs, dtype=np.float64))

    def end(self) -> float:
        """By which part of its size ours was larger or smaller. 0 unless that was all."""
        self.largest = max(self.largest, self.size if math.isfinite(self.size) else 0)
        is_telling = self.elements >= _LEAST_ELEMENTS and self.size > _LARGE * self.largest
        along = abs(self.along) / self.size if is_telling else 0.0
        found = along / self.size if along > self.error * math.sqrt(1 - _ASIDE**2) else 0.0
        self._begin()
        return found
