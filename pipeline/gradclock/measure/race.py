"""Timing loops against each other, each in a process that is frozen between its turns."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from gradclock import host
from gradclock.core.cases import Edit, PlannedCase, Sampling
from gradclock.core.outcomes import Likeness, Role, Status
from gradclock.errors import BadInput
from gradclock.results.journal import Measured
from gradclock.results.records import SUSTAINED, Row, Sample
from gradclock.workers.processes import Worker, Zygote
from gradclock.workers.requests import BeginLoop, Begun, Failure, MatchLoop, TakeSteps

BLOCK_S = 0.06  # long enough to warm the caches that its neighbour left cold
_UNEVEN = 1.1
LEAST_REPEATS = 3
OUT_OF_BUDGET = "It did not fit in the budget. Raise budget=."


class Entry(NamedTuple):
    planned: PlannedCase
    edits: tuple[Edit, ...] = ()

    @property
    def compiles(self) -> bool:
        return any(edit[0] == "compiled" for edit in self.edits)


class _Runner(NamedTuple):
    entry: Entry
    role: Role
    worker: Worker


def is_uneven(samples: Sequence[Sample]) -> bool:
    """Whether some rounds are slow in every repeat, as noise is not: a cost of those steps."""
    fastest: dict[tuple[int, Role], dict[int, float]] = defaultdict(dict)
    for sample in samples:
        rounds = fastest[sample.case, sample.role]
        rounds[sample.round] = min(sample.seconds, rounds.get(sample.round, math.inf))
    return any(fmean(r.values()) > _UNEVEN * median(r.values()) for r in fastest.values())


@dataclass
class Race:
    """The first entry is the baseline, and runs twice. A block is a mean over steps in a row.

    A loop that trains nearly alike is timed too if it has edits, and `likeness` tells it apart.
    """

    parent: Zygote
    entries: Sequence[Entry]
    sampling: Sampling
    scratch: Path
    say: Callable[[str], None]
    aim: float = math.inf  # when to end, unless that leaves fewer than two repeats
    deadline: float = math.inf

    def __post_init__(self) -> None:
        self.rows = {entry.planned.id: Row.of(entry.planned) for entry in self.entries}
        self.likeness: dict[int, Likeness] = {}
        self.warnings: dict[str, None] = {}
        self.step_s = self.compiling_s = 0.0

    def run(self) -> Measured:
        samples, repeats, done = list[Sample](), self.sampling.workers, 0
        while done < repeats and sum(row.ok for row in self.rows.values()) > 1:
            began = time.monotonic()
            samples += self._repeat(1000 * self.entries[0].planned.group + done, first=not done)
            done, now = done + 1, time.monotonic()
            if done == 1 and self.aim < math.inf:  # fixed before any ratio is looked at
                fit = (self.aim - now) / self._later_repeat_s(now - began)
                repeats = min(repeats, max(2, 1 + int(fit)))
            self.say(f"  {done} of {repeats} repeats")
        alive = [row for row in self.rows.values() if row.ok]
        reason = OUT_OF_BUDGET if len(alive) > 1 else "There was nothing to time it against."
        for row in alive:
            if len({s.worker for s in samples if s.case == row.case}) < 2:
                row.status, row.reason = Status.SKIPPED, reason
        first, *others = self.rows.values()
        for row in (row for row in others if row.case not in self.likeness):  # it never began
            row.device, row.threads, row.batch_size = first.device, first.threads, first.batch_size
        samples = [sample for sample in samples if self.rows[sample.case].ok]
        if not is_uneven(samples):
            samples = [sample._replace(phase="total") for sample in samples]
        return Measured(list(self.rows.values()), samples, list(self.warnings))

    def _later_repeat_s(self, first_s: float) -> float:
        """Some have dropped out, and a second compilation finds the first one's kernels."""
        left = [entry for entry in self.entries if self.rows[entry.planned.id].ok]
        again_s = self.compiling_s / 3 * any(entry.compiles for entry in left)
        return 1.1 * (first_s - self.compiling_s) * (len(left) + 1) / (len(self.rows) + 1) + again_s

    def _fail(self, runner: _Runner, failure: Failure) -> None:
        row = self.rows[runner.entry.planned.id]
        if time.monotonic() >= runner.worker.deadline:
            raise TimeoutError
        if not runner.entry.edits:
            raise BadInput(failure.in_full())
        last = failure.reason.strip().splitlines()[-1]
        is_refusal = failure.status == Status.CRASHED and not failure.fatal
        row.status, row.reason = Status.UNSUPPORTED if is_refusal else failure.status, last[:300]

    def _begin(self, runner: _Runner, first: bool) -> Begun | Failure:
        entry, role, worker = runner
        leads = first and role == Role.CASE and entry is self.entries[0]
        extra_s = self.sampling.compile_timeout * entry.compiles
        try:
            return worker.ask(BeginLoop(entry.planned, entry.edits, self.scratch, leads), extra_s)
        except Failure as failure:
            return failure
        finally:
            worker.pause(True)

    def _begin_all(self, runners: list[_Runner], first: bool) -> list[Begun | Failure]:
        """Side by side, but for a first compilation: its time is a result."""
        alone = [runner for runner in runners if first and runner.entry.compiles]
        pool = ThreadPoolExecutor(host.usable_cores())
        try:
            started = {
                r.worker: pool.submit(self._begin, r, first) for r in runners if r not in alone
            }
            begun = {worker: future.result() for worker, future in started.items()}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        began = time.monotonic()
        for runner in alone:  # what follows must still have time
            runner.worker.deadline = began + (self.aim - began) * 0.6
            begun[runner.worker] = self._begin(runner, first)
            if time.monotonic() >= runner.worker.deadline:
                begun[runner.worker] = Failure(Status.SKIPPED, OUT_OF_BUDGET)
            runner.worker.deadline = self.deadline
        self.compiling_s += time.monotonic() - began
        return [begun[runner.worker] for runner in runners]

    def _check(self, runner: _Runner, begun: Begun) -> None:
        row = self.rows[runner.entry.planned.id]
        runner.worker.pause(False)
        like = runner.worker.ask(MatchLoop())
        runner.worker.pause(True)
        if runner.entry is self.entries[0] and like.why_not:
            twice = "differs from one run to the next" * (runner.role == Role.CONTROL)
            advice = " Seed each generator that it makes, such as NumPy's default_rng()."
            raise BadInput(
                f"{row.workload} {twice or 'cannot be compared'}: {like.why_not}."
                + advice * bool(twice)
            )
        if runner.role == Role.CASE:
            self.likeness[row.case], self.step_s = like, self.step_s or begun.step_s
            self.warnings |= dict.fromkeys(begun.warnings)
            row.device, row.threads, row.first_call_s = begun.device, begun.threads, begun.first_s
            row.batch_size, row.samples_per_call = (
                begun.samples or row.batch_size,
                begun.samples or None,
            )
            if like.why_not and not (like.is_near and runner.entry.edits):
                row.status, row.reason = Status.WRONG, f"It trains differently: {like.why_not}."
            else:
                row.rel_error, row.tolerance = like.error, like.tolerance

    def _repeat(self, number: int, first: bool) -> list[Sample]:
        alive = [entry for entry in self.entries if self.rows[entry.planned.id].ok]
        with ExitStack() as stack, suppress(TimeoutError):
            runners = [
                _Runner(entry, role, stack.enter_context(Worker(self.parent, self.sampling)))
                for entry, role in [*((e, Role.CASE) for e in alive), (alive[0], Role.CONTROL)]
            ]
            for runner in runners:
                runner.worker.deadline = self.deadline
            if not first:
                random.Random().shuffle(runners)
            for runner, begun in zip(runners, self._begin_all(runners, first), strict=True):
                try:
                    if isinstance(begun, Failure):
                        raise begun
                    if first:
                        self._check(runner, begun)
                except Failure as failure:
                    self._fail(runner, failure)
            return self._take_turns(runners, number)
        return []

    def _take_turns(self, runners: list[_Runner], number: int) -> list[Sample]:
        """The first round only warms up, unless the loop ends in it."""
        count = max(1, round(min(BLOCK_S, self.sampling.seconds) / self.step_s))
        rounds = max(2, round(self.sampling.seconds / (count * self.step_s)))
        samples = []
        for turn in range(-(count > 1), rounds):
            size, ended = max(1, count // 2) if turn < 0 else count, False
            for runner in random.Random().sample(runners, len(runners)):
                if not (row := self.rows[runner.entry.planned.id]).ok:
                    continue
                runner.worker.pause(False)
                try:
                    extra_s = self.sampling.compile_timeout * runner.entry.compiles
                    taken = runner.worker.ask(TakeSteps(size), extra_s)
                except Failure as failure:
                    self._fail(runner, failure)
                    continue
                runner.worker.pause(True)
                ended |= taken.ended
                if number % 1000 == 0:
                    row.first_call_s = (row.first_call_s or 0) + taken.compiling_s
                if taken.seconds:
                    mean = float(f"{fmean(taken.seconds):.6g}")
                    block = Sample(0, row.case, SUSTAINED, number, turn, len(taken.seconds), mean)
                    samples.append(block._replace(role=runner.role))
            if ended:
                break
        return [sample for sample in samples if sample.round >= 0] or samples
