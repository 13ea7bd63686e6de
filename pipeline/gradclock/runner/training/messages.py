"""What the processes of the check that two loops train alike tell each other."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from pathlib import Path
from typing import Any, NamedTuple

from gradclock.errors import counted

MOST_NAMED = 3  # files or keys in one sentence, and remarks on one edit
_AS_MANY = 0.9  # of the elements that the other side clamps


class Strictness(IntEnum):
    """How much the check may alter a script. The next is tried if a script cannot run so."""

    FULL = auto()
    WITH_AUTOCAST = auto()
    WITHOUT_REWRITING = auto()


class Pace(IntEnum):
    EVERY_STEP = auto()
    SKIPPING = auto()  # the middle of each epoch
    FINISHING = auto()  # and the epochs before the last


class Part(IntEnum):
    """What is measured at an update, causes before their effects."""

    START = auto()  # a weight, when it is first trained
    WEIGHT = auto()  # its change since the last update
    STATE = auto()  # the change in a buffer, an average or a frozen weight
    GRADIENT = auto()
    SCALE = auto()  # of a large gradient whose direction is right
    CLIPPED = auto()  # the size that a clipping function found
    LOSS = auto()
    BATCH = auto()
    READOUT = auto()  # what a line prints or saves after the last update


class Place(NamedTuple):
    """Where in the original's training an update lies."""

    update: int = 0  # counted from 0
    step: int = 1  # of those that ran
    epochs: int = 0  # that had ended
    skipped: int = 0  # updates
    is_end: bool = False  # of the script, after its last update
    rank: int = -1  # if there are several

    def __str__(self) -> str:
        where = f" on rank {self.rank}" * (self.rank >= 0)
        if self.is_end:
            return f"at the script's end{where}"
        text = f"in step {self.step:,}{where}"
        if self.epochs:
            text += f", after {counted(self.epochs, 'epoch')}"
        return f"{text} (not counting what was skipped)" if self.skipped else text


class Measure(NamedTuple):
    place: Place
    part: Part
    name: str  # as the original's code has it
    error: float  # relative
    is_absent: bool


class Difference(NamedTuple):
    place: Place
    reason: str

    def __str__(self) -> str:
        return f"{self.place}, {self.reason}"


class Clipping(NamedTuple):
    called: frozenset[str] = frozenset()  # of torch's functions
    acted: frozenset[str] = frozenset()
    reads_gradients: bool = False  # outside those, as it must to clip by hand

    @staticmethod
    def of_ranks(each: Sequence["Clipping"]) -> "Clipping":
        return Clipping(
            frozenset(name for clipping in each for name in clipping.called),
            frozenset(name for clipping in each for name in clipping.acted),
            any(clipping.reads_gradients for clipping in each),
        )


class IdleBound(NamedTuple):
    """One side of a clamp in the user's code, which no value has crossed."""

    bound: str
    code: str
    is_lasting: bool  # whether it changes a weight or a gradient, so that each call counts


class Bounds(NamedTuple):
    """Of a loop's clamps, each in words."""

    applied: Mapping[str, int] = {}  # to how many elements, by its own code or by a library
    idle: frozenset[IdleBound] = frozenset()
    written: frozenset[str] = frozenset()  # each one's code in the user's files
    unseen: frozenset[str] = frozenset()  # those that may have run in compiled code or in a worker

    @staticmethod
    def of_ranks(each: Sequence["Bounds"]) -> "Bounds":
        return Bounds(
            sum((Counter(bounds.applied) for bounds in each), Counter()),
            frozenset.intersection(*(bounds.idle for bounds in each)),
            each[0].written,
            each[0].unseen,
        )

    def lone(self, other: "Bounds") -> str:
        """An idle one that only one of the two has, or that the other applies less."""
        for one, another in ((self, other), (other, self)):
            for bound, code, is_lasting in sorted(one.idle):
                if not (elements := another.applied.get(bound, 0)):
                    if code not in another.written:
                        return f"only one side has {bound} in `{code}`"
                elif is_lasting and elements < _AS_MANY * one.applied[bound]:
                    return f"one side applies {bound} in `{code}` less often, or to fewer values"
            if gone := one.unseen - another.written:
                return f"only one side has `{min(gone)}`"
        return ""


class RandomStream(NamedTuple):
    """A generator that a dataset has drawn from, and where it began."""

    generator: str
    batches: int  # of its loader, which tells that from the script's others
    state: int  # the first

    def repeating(self, where: str) -> str:
        return f"draws the same numbers from {self.generator} {where}"


class DatasetDraws(NamedTuple):
    """The random numbers that a loop's datasets would draw outside the check."""

    duplicates: frozenset[str] = frozenset()  # how they draw the same ones again, in words
    streams: frozenset[RandomStream] = frozenset()
    keeps_workers: bool = False  # from epoch to epoch, so that a loader draws no new seed for them

    @staticmethod
    def of_ranks(each: Sequence["DatasetDraws"]) -> "DatasetDraws":
        counts = Counter(stream for draws in each for stream in draws.streams)
        ways = {s.repeating("on several ranks") for s, count in counts.items() if count > 1}
        ways = ways.union(*(draws.duplicates for draws in each))
        return DatasetDraws(frozenset(ways), frozenset(counts), each[0].keeps_workers)

    def difference(self, original: "DatasetDraws") -> str:
        if only_ours := sorted(self.duplicates - original.duplicates):
            return f"its dataset {only_ours[0]}, unlike the original's"
        if only_theirs := sorted(original.duplicates - self.duplicates):
            return f"the original's dataset {only_theirs[0]}, unlike its own"
        return ""

    def falls_otherwise(self, original: "DatasetDraws") -> bool:
        """Whether, outside the check, the same seed would give the two other numbers."""
        if self.keeps_workers != original.keeps_workers:
            return True
        return bool(self.streams and original.streams) and self.streams.isdisjoint(original.streams)


class KeptWeights(NamedTuple):
    """How a script keeps the weights that it loads or saves later."""

    code: str = ""
    alias: str = ""  # a variable that only seems to hold a copy of them


class Holds(IntEnum):
    """What a place in a saved file holds. That decides what another value there means."""

    SETTING = auto()  # or a cost, or the form of a log
    RECORD = auto()  # of how training went
    RESULT = auto()
    WEIGHTS = auto()  # perhaps, in a form that cannot be read


class Shares(NamedTuple):
    """Of the values in one place, those that are off by more than 0.01%, 0.1% and 1%."""

    faint: float
    slight: float
    clear: float

    @classmethod
    def at_every_limit(cls, share: float) -> "Shares":
        return cls(share, share, share)


class Deviation(NamedTuple):
    """How one place in a saved file differs from the leader's."""

    holds: Holds
    reason: str
    shares: Shares = Shares.at_every_limit(1.0)


class Led(NamedTuple):
    """How far the leader has come."""

    updates: int = 0
    steps: int = 0
    epochs: int = 0
    skipped: int = 0
    periods: tuple[int, ...] = ()  # the lengths, in steps, of the loops that ran whole
    has_ended: bool = False
    stopped_at: str = ""  # where we ended it, before it could use the network
    is_blind: bool = False  # whether its steps use no gradient in a way that can be seen
    rounding: float = 0.0
    clipping: Clipping = Clipping()
    bounds: Bounds = Bounds()
    has_saved: bool = False  # any tensor
    kept_weights: KeptWeights = KeptWeights()
    dataset_draws: DatasetDraws = DatasetDraws()

    @property
    def keeps_weights(self) -> bool:
        return self.has_saved or bool(self.kept_weights.code)

    @staticmethod
    def of_ranks(each: Sequence["Led"]) -> "Led":
        return each[0]._replace(
            has_ended=all(led.has_ended for led in each),
            stopped_at=max(led.stopped_at for led in each),
            is_blind=any(led.is_blind for led in each),
            clipping=Clipping.of_ranks([led.clipping for led in each]),
            bounds=Bounds.of_ranks([led.bounds for led in each]),
            dataset_draws=DatasetDraws.of_ranks([led.dataset_draws for led in each]),
        )


def never_taken(of_ranks: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """A branch that one rank took has been taken."""
    codes = {code for branches in of_ranks for code in branches}
    return {code: min(each[code] for each in of_ranks if code in each) for code in codes}


@dataclass
class Followed:
    """What a follower found in one stretch of the leader's updates."""

    measures: list[Measure] = field(default_factory=list)
    difference: Difference | None = None  # in something that is exact, such as a setting
    doubt: Difference | None = None  # why a difference from there on would show nothing
    lost_at: int = 0  # the update from which it could not skip as the leader did
    unsure_at: int = 0  # the update from which a difference may be a skip's own doing
    trial_at: int = 0  # the update after which both made a short skip
    stops: tuple[int, ...] = ()  # the rounds at which one of its own tests changes its outcome
    informative: int = 0  # updates whose gradient was finite and not zero
    branches: dict[str, str] = field(default_factory=dict)  # by code: the line, if never taken
    draws_otherwise: bool = False  # whether its layouts or workers move its random numbers
    precision: str = ""  # how its own differs from the leader's
    lone_scheduler: str = ""  # that only one side has, while no rate has changed
    latent: str = ""  # a number that differs, and may show only in steps that did not run
    saves_otherwise: tuple[str, ...] = ()  # how its files differ, where that may be meant
    other_copy: str = ""  # of weights, put aside with other values than the leader's
    other_choice: str = ""  # a score or a margin that differs, and chooses the best weights
    deviations: dict[tuple[Path, tuple[str, ...]], Deviation] = field(default_factory=dict)
    outdated: str = ""  # an average or a copy that only the first rank keeps up
    missing_at_end: frozenset[str] | None = None  # of the leader's tensors, once both have ended
    steps: int = 0
    clipping: Clipping = Clipping()
    bounds: Bounds = Bounds()
    kept_weights: KeptWeights = KeptWeights()
    dataset_draws: DatasetDraws = DatasetDraws()

    @staticmethod
    def of_ranks(each: Sequence["Followed"]) -> "Followed":
        """The worst of each measure, and the earliest of all else."""

        def earliest(name: str) -> Any:
            values = [getattr(followed, name) for followed in each]
            return min(filter(None, values), default=values[0])

        measures = (m for followed in each for m in followed.measures if not math.isnan(m.error))
        by_error = sorted(measures, key=lambda measure: measure.error)
        worst = {(m.place.update, m.part, m.name): m for m in by_error}
        ends = [f.missing_at_end for f in each if f.missing_at_end is not None]
        return replace(
            each[0],
            missing_at_end=frozenset().union(*ends) if len(ends) == len(each) else None,
            measures=sorted(worst.values()),
            stops=tuple({stop for followed in each for stop in followed.stops}),
            informative=min(followed.informative for followed in each),
            branches=never_taken([followed.branches for followed in each]),
            clipping=Clipping.of_ranks([followed.clipping for followed in each]),
            bounds=Bounds.of_ranks([followed.bounds for followed in each]),
            dataset_draws=DatasetDraws.of_ranks([followed.dataset_draws for followed in each]),
            **{name: earliest(name) for name in _ON_ANY_RANK},
        )


_ON_ANY_RANK = (
    "difference", "doubt", "lost_at", "unsure_at", "draws_otherwise", "precision", "lone_scheduler",
    "latent", "saves_otherwise", "other_copy", "outdated",
)  # fmt: skip


class Kept(NamedTuple):
    """The bytes that some steps took and never gave back."""

    in_all: int = 0
    again: int = 0  # but for the largest such rise
    in_skipped: int = 0  # the most that the like could come to, in the steps that were skipped


class Rushed(NamedTuple):
    """How a script's run to its end went."""

    nbytes: int  # its peak
    shortfall: str = ""  # why it did not come to the script's end, if so
    needs_every_step: bool = False  # whether it failed after a skip
    steps: int = 0  # that ran
    skipped: int = 0
    may_end_sooner: bool = False  # than after all those, as a loop has a `break` or a `return`
    seconds: float = 0.0
    skipped_epochs_s: float = 0.0  # that those would have added, if each were as short
    kept: Kept = Kept()
    branches: Mapping[str, str] = {}  # by their code: the line, if it was never taken

    @property
    def all_steps(self) -> int:
        return self.steps + self.skipped
