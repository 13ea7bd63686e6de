"""How a case ended, how its time compares, and what part it played."""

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
