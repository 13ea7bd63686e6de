"""How a case ended, how its time compares, and what part it played."""

from dataclasses import dataclass, field
from enum import StrEnum, auto


class Status(StrEnum):
    OK = auto()
    WRONG = auto()
    UNSUPPORTED = auto()
    SKIPPED = auto()
    OUT_OF_MEMORY = auto()
    TIMEOUT = auto()
    CRASHED = auto()


class Verdict(StrEnum):
    NONE = ""  # the case has no time
    BASELINE = auto()
    FASTER = auto()
    SLOWER = auto()
    SAME = auto()
    UNCLEAR = auto()


class Role(StrEnum):
    CASE = auto()
    CONTROL = auto()  # a second copy of the baseline
    DEFAULT = auto()  # added as a lone case's baseline
    YARDSTICK = auto()  # shown beside the others, and never named as the winner


@dataclass
class Agreement:
    """Two gradients are the same."""

    rel_error: float
    tolerance: float
    notes: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)  # of two workloads, in mode or randomness
    gaps: list[str] = field(default_factory=list)  # what could not be compared
