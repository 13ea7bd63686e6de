"""What `findings.json` holds under `memory`. Sizes are in bytes."""

from collections.abc import Mapping
from typing import NamedTuple, NotRequired, TypedDict

from gradclock.results.fields import Record

NO_VARIABLE = "memory that no variable keeps"  # in place of a keeper
ROLES = {
    "weights": "parameters and buffers",
    "gradients": "of the weights",
    "optimizer": "its state, and what its step makes",
    "activations": "what the forward pass makes, or a graph keeps",
    "data": "batches, and other tensors and arrays from before the step",
    "other": "what backward, NumPy and Python make on the way",
}


class Holder(Record):
    """What one line made that is held at the peak. Without a line, it is one variable's."""

    file: str
    line: int
    bytes: int
    saved_bytes: int  # the part that autograd keeps for backward
    role: str  # of most of it
    keeper: str


class MemoryFinding(Record):
    cause: str
    file: str
    line: int
    bytes: int  # that mending it would free
    evidence: str
    fix: str
    steps: int  # in which it comes to that much, if it grows with no known end; or else 0


class Grower(Record):
    """A variable that holds more and more. `line` makes what it holds."""

    keeper: str
    file: str
    line: int
    growth_bytes: int  # in a step
    fate: str  # endless, emptied, bounded, or unknown
    bytes: int  # that it comes to
    runs_out_at: int | None  # the step, if nothing is known to stop it before


class Addition(NamedTuple):
    """What will add to a timed loop's peak."""

    keeper: str  # in words
    rate: int  # in a step
    most: int | None  # that it adds, if it has a known bound
    is_sure: bool  # Otherwise it may stop sooner.

    def adds(self, steps: int) -> int:
        return self.rate * steps if self.most is None else min(self.rate * steps, self.most)


class Outlook(NamedTuple):
    growing: list[Addition]  # the fastest first
    steps: int  # that were followed
    all_steps: int  # of the script, or 0 if its code does not tell
    not_added_to: Mapping[
        str, str
    ] = {}  # by container: a line that adds to it, and was not seen to


class Exhaustion(TypedDict):
    step: int  # the steps that ended before it
    was_hurried: bool  # whether an epoch had been cut short
    asked_bytes: int  # or 0 if the error does not say
    operator: str
    message: str


class Outside(TypedDict):
    """A higher peak of the process, as while it loads its data."""

    process_bytes: int
    at: str  # the file and line at which it rose most


class Saving(TypedDict):
    """A way to trade time for memory. Its peaks are the whole process's."""

    name: str
    code: str
    peak_bytes: int | None
    before_bytes: int | None
    time: list[float] | None  # over the original's, with the two ends of its 95% interval
    note: str  # what else it changes, or why it was not measured


class Memory(TypedDict):
    device: str
    peak_bytes: int
    peak_phase: str
    peak_at: str  # a file and a line
    process_bytes: int  # then: resident memory on the CPU, and reserved memory on an accelerator
    growth_bytes: int  # in a step, of all that has no known bound
    roles: dict[str, int]
    lines: list[Holder]  # largest first, as are the next two
    growing: list[Grower]
    findings: list[MemoryFinding]
    step: dict[str, list[int]]  # by role, through the step that has the peak
    run: list[tuple[int, int]]  # some steps, each with what is held after it
    outside: NotRequired[Outside]
    savings: NotRequired[list[Saving]]
    ran_out: NotRequired[Exhaustion]  # then the peak is what was held at that moment
