"""What the profiler asks of a worker. Nothing here needs torch."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gradclock.profiler.charges import Charge, Suspect, settle
from gradclock.profiler.patches.rewrites import Rewrite
from gradclock.results.findings import Explanation
from gradclock.runner.cases import PlannedCase
from gradclock.runner.workers.requests import Request

_QUICK_START_S = 2


class Proposal(NamedTuple):
    """A `Fix` that applies to a loop. Its fields are described there."""

    name: str
    rewrites: tuple[Rewrite, ...]
    refusal: str  # why it has none
    advice: str
    condition: str
    saves: float
    frees: int
    start_s: float
    keeps_result: bool
    compiles: bool
    by_gradient: bool
    in_explain: bool
    rivals: str
    method: str
    has_workers: bool
    phase: str

    @property
    def starts_slowly(self) -> bool:
        """Whether each copy that has it costs much time."""
        return self.compiles or self.start_s > _QUICK_START_S


class Diagnosis(NamedTuple):
    explanation: Explanation  # as yet without findings
    suspects: list[Suspect]
    rest: list[Charge]  # the time that no suspect has
    warnings: list[str]
    proposals: dict[str, Proposal]  # by name
    start_s: float = 0  # until the first step had ended
    starts_in_turn: bool = False  # whether its start is mostly steps, which use every core
    copies: float = math.inf  # of the loop, that fit in the memory of the host and of the device
    savers: Mapping[str, Proposal] = {}  # changes that save memory, by name

    def settled(self) -> Explanation:
        """The explanation with its findings, once any fixes have been tried."""
        for suspect in (s for s in self.suspects if s.fixes and not s.was_tried):
            if advice := self.proposals[suspect.fixes[0]].advice:
                own = f"{suspect.finding.fix} Or, with no rewrite: " if suspect.is_specific else ""
                suspect.finding["fix"] = own + advice
        self.explanation["findings"], self.explanation["kinds"] = settle(self.suspects, self.rest)
        return self.explanation


class Diagnose(Request[Diagnosis]):
    """Observe a target as a loop."""

    planned: PlannedCase
    sandbox: Path
    seconds: float

    def merged(self, replies: Sequence[Diagnosis]) -> Diagnosis:
        return next(filter(None, replies))


class ExplainExhaustion(Request[Explanation | None]):
    """Run a target until it is out of memory. There is no reply if it no longer runs out."""

    planned: PlannedCase
    sandbox: Path

    def merged(self, replies: Sequence[Explanation | None]) -> None:
        """All ranks fail with the one that ran out, so theirs would mislead."""


class FindLoopInVmap(Request[bool]):
    planned: PlannedCase


class ExplainTrace(Request[tuple[Explanation, list[str]]]):
    """The reply also has what the trace lacks."""

    path: Path
