"""What was run and what was seen. Times are in seconds, sizes in bytes."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

FORMAT = 1
PER_SAMPLE = ("per_sample", "per_sample_norm")
TRAINING = ("step", "epoch")
QUANTITIES = ("gradient", "input_gradient", *PER_SAMPLE, *TRAINING)
LAYOUTS = ("as_built", "contiguous", "permuted", "strided", "channels_last")
PRECISIONS = ("as_built", "tf32", "bf16")
STATUSES = ("ok", "wrong", "unsupported", "skipped", "out_of_memory", "timeout", "crashed")
PHASES = ("data", "transfer", "forward", "backward", "optimizer")
SUSTAINED = "sustained"  # the phase of blocks in a row, kept where a case's calls are uneven
UNSCREENED = "Its calls are too long to look for a cost paid only every few. Raise seconds=."
UNCHECKED = "Not checked, and so not timed"
ROLES = ("case", "control", "default", "yardstick")


@dataclass(frozen=True)
class Case:
    workload: str
    quantity: str = "gradient"
    method: str = "backward"
    device: str = "cpu"
    batch_size: int = 1
    layout: str = "as_built"
    precision: str = "as_built"
    threads: int = 1
    args: str = ""  # the factory's other arguments, as a JSON object


AXES = tuple(axis.name for axis in fields(Case))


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
    status: str = "ok"
    reason: str = ""
    median_s: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    verdict: str = ""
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
    role: str = "case"

    @property
    def ok(self) -> bool:
        return self.status == "ok"


class Sample(NamedTuple):
    """A timed block of `calls` calls, which took `seconds` each."""

    job: int
    case: int
    phase: str
    worker: int
    round: int
    calls: int
    seconds: float
    role: str = "case"


@dataclass
class Run:
    """One job's results: `run.json`, `cases.csv`, `samples.csv` and `findings.json`."""

    meta: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    explanation: dict[str, Any] | None = None
