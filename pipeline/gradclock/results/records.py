"""What was run and what was seen. Times are in seconds, sizes in bytes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradclock.results.findings import Explanation
from gradclock.results.outcomes import Role, Status, Verdict
from gradclock.results.run_record import RunRecord

FORMAT = 1
PHASES = ("data", "transfer", "forward", "backward", "optimizer")
COMMUNICATION = "communication"
SCRIPT_PHASES = (*PHASES, COMMUNICATION, "other", "validation")
SUSTAINED = "sustained"  # the phase of blocks in a row, kept where a case's calls are uneven
# Where rare, slow steps fit in no whole rounds: the phases that bound the mean of a long run.
LEAST_MEAN, MOST_MEAN = "least_mean", "most_mean"
UNSCREENED = "Its calls are too long to look for a cost paid only every few. Raise seconds=."
WORKS_AHEAD = "Its loader would work ahead between turns, so its steps were timed in a row."
UNCOUNTED = (
    "Its samples could not be counted, so an update is taken to hold batch_size of them for each "
    "backward pass, or in all if a larger batch takes more passes."
)
WARM_UP = -1  # the round of a block that is kept only where its script then ended
HORIZON = 10_000  # steps, over which growth is weighed where the run's length is not known
DEBUG = "debug"  # the kind of a run that was not timed, and is not stored
UNTIMED = "Only its timing was left out. It agrees with plain autograd on its own model."
UNCHECKED = "Not checked, and so not timed"


@dataclass(kw_only=True)
class Row:
    """A line of `cases.csv`, in the order of its columns."""

    study: str = ""
    job: int = 0
    machine: str = ""
    workload: str
    quantity: str
    method: str
    device: str
    batch_size: int
    layout: str
    precision: str
    threads: int
    status: Status = Status.OK
    reason: str = ""
    median_s: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    verdict: Verdict = Verdict.NONE
    samples_per_s: float | None = None
    first_call_s: float | None = None
    convert_s: float | None = None
    peak_bytes: int | None = None
    allocations: int | None = None
    rel_error: float | None = None
    data_s: float | None = None
    transfer_s: float | None = None
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    args: str = ""
    mode: str = ""
    tolerance: float | None = None
    samples_per_call: int | None = None
    scalar_reads: int | None = None
    note: str = ""
    case: int = 0
    group: int = 0
    comparison: int = 0
    role: Role = Role.CASE
    ranks: int = 1

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())

    def __getitem__(self, column: str) -> Any:
        return vars(self)[column]

    @property
    def ok(self) -> bool:
        return self.status == Status.OK


class Sample(NamedTuple):
    """A timed block of `calls` calls, which took `seconds` each."""

    job: int
    case: int
    phase: str
    worker: int
    round: int
    calls: int
    seconds: float
    role: Role = Role.CASE


@dataclass
class Run:
    """One job's results: `run.json`, `cases.csv`, `samples.csv` and `findings.json`."""

    meta: RunRecord
    rows: list[Row] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    explanation: Explanation | None = None
    patch: bytes = b""  # from `tune`
