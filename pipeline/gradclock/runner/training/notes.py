"""A follower's notes of what it finds, each at the place that it has come to."""

import math

from gradclock.runner.training.messages import Difference, Followed, Measure, Part, Place


def relative(error: float, size: float) -> float:
    """NaN if the leader's values are not finite, as nothing can be said then."""
    if not math.isfinite(size):
        return math.nan
    if not math.isfinite(error):
        return math.inf
    return error / size if size else math.inf if error else 0.0


class Notes:
    """Only the first difference and the first doubt are kept."""

    def __init__(self) -> None:
        self.found, self.place = Followed(), Place()

    def differ(self, reason: str) -> None:
        if reason and not self.found.difference:
            self.found.difference = Difference(self.place, reason)

    def doubt(self, reason: str) -> None:
        self.found.doubt = self.found.doubt or Difference(self.place, reason)

    def measure(self, part: Part, name: str, error: float, is_absent: bool = False) -> None:
        self.found.measures.append(Measure(self.place, part, name, error, is_absent))
