"""Timing loops against each other, over the same steps of their training."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import fmean, median

from gradclock.core.cases import Sampling
from gradclock.core.outcomes import Role, Status
from gradclock.core.training import Likeness
from gradclock.measure.copies import (
    OUT_OF_BUDGET,
    Copy,
    Entry,
    begin_together,
    copies_of,
)
from gradclock.results.records import SUSTAINED, Row, Sample
from gradclock.workers.processes import Zygote
from gradclock.workers.requests import BeginLoop, Failure, TakeSteps

BLOCK_S = 0.06  # long enough to warm the caches that its neighbour left cold
LEAST_REPEATS = 3
_UNEVEN = 1.1


def is_uneven(samples: Sequence[Sample]) -> bool:
    """Whether some rounds are slow in every repeat, as noise is not: a cost of those steps."""
    fastest: dict[tuple[int, Role], dict[int, float]] = defaultdict(dict)
    for sample in samples:
        rounds = fastest[sample.case, sample.role]
        rounds[sample.round] = min(sample.seconds, rounds.get(sample.round, math.inf))
    return any(fmean(r.values()) > _UNEVEN * median(r.values()) for r in fastest.values())


def blocks_for(step_s: float, seconds: float, periods: Sequence[int], most_s: float) -> list[int]:
    """The steps in each block of a repeat: about `seconds` in all.

    They add up to whole epochs if one takes at most `most_s`, so that its end weighs as it does in
    training. `periods` are the lengths of the script's loops.
    """
    size = max(1, round(min(BLOCK_S, seconds) / step_s))
    total = max(2 * size, round(seconds / step_s))
    period = max((p for p in periods if p * step_s <= max(most_s, seconds)), default=1)
    if period <= size:
        size = round(size / period) * period
        return [size] * max(2, round(total / size))
    total = max(1, round(total / period)) * period
    rounds = max(2, round(total / size))
    return [total * (i + 1) // rounds - total * i // rounds for i in range(rounds)]


@dataclass
class Race:
    """The first entry is the baseline, and runs twice. A block is a mean over steps in a row."""

    parent: Zygote
    entries: Sequence[Entry]
    rows: Mapping[int, Row]
    likeness: Mapping[int, Likeness]
    sampling: Sampling
    scratch: Path
    say: Callable[[str], None]
    longest_epoch_s: float  # that is still timed whole
    aim: float = math.inf  # when to end, unless that leaves too few repeats
    deadline: float = math.inf

    def __post_init__(self) -> None:
        self.blocks: list[int] = []
        self.periods = sorted({p for like in self.likeness.values() for p in like["periods"]})

    def _alive(self) -> list[Entry]:
        return [entry for entry in self.entries if self.rows[entry.planned.id].ok]

    def repeats(self, earlier: Sequence[Sample] = ()) -> Iterator[list[Sample]]:
        """Each repeat's samples, going on from those of an interrupted run."""
        first, wanted = len({sample.worker for sample in earlier}), self.sampling.workers
        own = [s for s in earlier if s.worker == earlier[0].worker and s.role == Role.CONTROL]
        self.blocks = [sample.calls for sample in own if sample.round >= 0]
        for number in count(first):
            if number >= wanted or len(self._alive()) < 2:
                return
            began = time.monotonic()
            try:
                yield self._repeat(1000 * self.entries[0].planned.group + number)
            except TimeoutError:
                return
            if number == first and self.aim < math.inf:  # fixed before any ratio is looked at
                fit = (self.aim - time.monotonic()) / (1.1 * (time.monotonic() - began))
                wanted = min(wanted, max(LEAST_REPEATS, number + 1 + int(fit)))
            self.say(f"  {number + 1} of {wanted} repeats")

    def settle(self, samples: Sequence[Sample]) -> list[Sample]:
        """Skip the rows that have too few repeats, and return the samples of the others."""
        alive = [row for row in self.rows.values() if row.ok]
        reason = OUT_OF_BUDGET if len(alive) > 1 else "There was nothing to time it against."
        for row in alive:
            if len({s.worker for s in samples if s.case == row.case}) < 2:
                row.status, row.reason = Status.SKIPPED, reason
        kept = [sample for sample in samples if self.rows[sample.case].ok]
        ends_in_some_blocks = self.period > max(self.blocks, default=math.inf)
        if ends_in_some_blocks or is_uneven(kept):
            return kept
        return [sample._replace(phase="total") for sample in kept]

    @property
    def period(self) -> int:
        """The longest of the script's loops of which a repeat times whole runs, or 0."""
        return max((p for p in self.periods if p and sum(self.blocks) % p == 0), default=0)

    def _repeat(self, number: int) -> list[Sample]:
        entries = self._alive()
        with copies_of(entries, self.parent, self.sampling, self.scratch, self.deadline) as copies:
            random.Random().shuffle(copies)
            started = begin_together(
                copies, lambda copy: BeginLoop(copy.entry.planned, copy.entry.edits, copy.sandbox)
            )
            for copy, begun in zip(copies, started, strict=True):
                row = self.rows[copy.entry.planned.id]
                if isinstance(begun, Failure):
                    copy.fail(row, begun)
                elif begun.samples:  # a first step may have fetched ahead
                    row.batch_size = row.samples_per_call = begun.samples
            warm_up = self._warm_up(copies, number)
            if warm_up and not self.blocks:
                step_s = fmean(s.seconds for s in warm_up if s.case == entries[0].planned.id)
                self.blocks = blocks_for(
                    step_s, self.sampling.seconds, self.periods, self.longest_epoch_s
                )
            samples: list[Sample] = []
            for turn, size in enumerate(self.blocks):
                samples += self._turn(copies, number, turn, size)
            return samples or warm_up  # unless the loop ended in it

    def _warm_up(self, copies: list[Copy], number: int) -> list[Sample]:
        """Double the steps until they take a while, as the first ones may find their data ready."""
        size, last = 1, list[Sample]()
        while samples := self._turn(copies, number, -1, size):
            own = [s for s in samples if s.case == self.entries[0].planned.id]
            last = samples if own else last
            if not own or size * own[0].seconds >= min(BLOCK_S, self.sampling.seconds) / 4:
                break
            size *= 2
        return last

    def _turn(self, copies: list[Copy], number: int, turn: int, size: int) -> list[Sample]:
        """A block of each copy, in random order."""
        samples = []
        for copy in random.Random().sample(copies, len(copies)):
            if not (row := self.rows[copy.entry.planned.id]).ok:
                continue
            like = self.likeness.get(row.case)
            ratio = like["step_ratio"] if like else 1.0
            try:
                taken = copy.ask(TakeSteps(max(1, round(size * ratio))))
            except Failure as failure:
                copy.fail(row, failure)
                continue
            if number % 1000 == 0:
                row.first_call_s = (row.first_call_s or 0) + taken.compiling_s
            if taken.seconds:
                mean = float(f"{fmean(taken.seconds) * ratio:.6g}")
                calls = max(1, round(len(taken.seconds) / ratio))
                samples.append(Sample(0, row.case, SUSTAINED, number, turn, calls, mean, copy.role))
        return samples
