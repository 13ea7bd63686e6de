"""Copies of a loop, each in a process that is frozen while another one runs."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from gradclock import host, scratch
from gradclock.core.cases import Edit, PlannedCase, Sampling
from gradclock.core.outcomes import Role, Status
from gradclock.errors import BadInput
from gradclock.results.records import Row
from gradclock.workers.processes import Worker, Zygote
from gradclock.workers.requests import Begun, Failure, Reply, Request

OUT_OF_BUDGET = "It did not fit in the budget. Raise budget=."


class ScriptFailed(BadInput):
    """A script failed as the user wrote it, which ends the whole job."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.in_full())
        self.failure = failure


class Entry(NamedTuple):
    planned: PlannedCase
    edits: tuple[Edit, ...] = ()

    @property
    def compiles(self) -> bool:
        return any(edit[0] == "compiled" for edit in self.edits)


@dataclass(eq=False)
class Copy:
    entry: Entry
    role: Role
    worker: Worker
    sandbox: Path

    def ask(self, request: Request[Reply]) -> Reply:
        """Raises `Failure`."""
        self.worker.pause(False)
        try:
            return self.worker.ask(
                request, self.worker.sampling.compile_timeout * self.entry.compiles
            )
        finally:
            self.worker.pause(True)

    def fail(self, row: Row, failure: Failure) -> None:
        """Note in `row` the failure of a change of `tune`'s. Any other failure raises."""
        if time.monotonic() >= self.worker.deadline:
            raise TimeoutError
        if not self.entry.edits:
            raise ScriptFailed(failure)
        is_refusal = failure.status == Status.CRASHED and not failure.fatal
        row.status = Status.UNSUPPORTED if is_refusal else failure.status
        row.reason = failure.reason.strip().splitlines()[-1][:300]


@contextmanager
def copies_of(
    entries: Sequence[Entry],
    parent: Zygote,
    sampling: Sampling,
    folder: Path,
    end: float = math.inf,
) -> Iterator[list[Copy]]:
    """One of each entry, and last a control: a second copy of the first. All stop at `end`."""
    with ExitStack() as stack:
        copies = []
        for entry, role in [*((e, Role.CASE) for e in entries), (entries[0], Role.CONTROL)]:
            stack.callback(scratch.remove, sandbox := folder / uuid4().hex[:8])
            copies.append(Copy(entry, role, stack.enter_context(Worker(parent, sampling)), sandbox))
            copies[-1].worker.deadline = end
        yield copies


def begin_together(
    copies: Sequence[Copy], request_for: Callable[[Copy], Request[Begun]]
) -> list[Begun | Failure]:
    """Start them side by side, on as many cores as there are."""

    def begin(copy: Copy) -> Begun | Failure:
        try:
            return copy.ask(request_for(copy))
        except Failure as failure:
            return failure

    pool = ThreadPoolExecutor(host.usable_cores())
    try:
        return list(pool.map(begin, copies))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
