"""The outcome of a check that passed, as plain data that needs no torch."""

from dataclasses import dataclass, field


@dataclass
class Agreement:
    """Two gradients are the same."""

    rel_error: float
    tolerance: float
    notes: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)  # of two workloads, in mode or randomness
    gaps: list[str] = field(default_factory=list)  # what could not be compared
