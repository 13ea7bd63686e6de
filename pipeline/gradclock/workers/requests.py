"""What a worker can be asked. Each request names the type of its reply, and `handlers` answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, dataclass_transform

from gradclock.core.cases import Edit, PlannedCase, Sampling, Source, WorkloadInfo
from gradclock.core.charges import Charge, Suspect
from gradclock.core.findings import Candidate, Explanation
from gradclock.core.outcomes import Agreement, Role, Status
from gradclock.core.run_record import Machine, Standing
from gradclock.core.training import Followed, Led, Pace, Strictness
from gradclock.results.records import Row

Reply = TypeVar("Reply")


@dataclass_transform()
class Request(Generic[Reply]):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(cls)


class Failure(Exception):
    """A request that did not finish, with the status and reason that its case gets."""

    def __init__(self, status: Status, reason: str, fatal: bool = False, details: str = "") -> None:
        """`details` are the user's frames, and what their code printed."""
        super().__init__(status, reason, fatal, details)
        self.status, self.reason, self.fatal, self.details = status, reason, fatal, details

    def in_full(self) -> str:
        return f"{self.reason}\n\n{self.details}".strip()


class Beat(NamedTuple):
    """A sign of life, after which the timeout starts again."""

    compiling: bool


class DeviceInfo(NamedTuple):
    lock: str  # empty for the CPU, whose cores are always locked
    captures: bool


class QuantityInfo(NamedTuple):
    baseline: str
    yardstick: str
    trains: bool
    settings: list[str]


class Inventory(NamedTuple):
    machine: Machine
    devices: dict[str, DeviceInfo]  # those that work, the first of a kind without its index
    faults: dict[str, str]  # why each other one that torch counts does not
    quantities: dict[str, QuantityInfo]

    def device(self, name: str) -> DeviceInfo | None:
        return self.devices.get(name.removesuffix(":0"))

    def absence(self, name: str) -> str:
        """Why the device cannot be used, or nothing if it can."""
        kind = name.partition(":")[0]
        count = sum(other.partition(":")[0] == kind for other in self.devices)
        found = f"{count or 'no'} {kind.upper()} device{'s' * (count != 1)}"
        missing = f"torch finds {found} on this machine"
        return "" if self.device(name) else self.faults.get(name.removesuffix(":0"), missing)


class Diagnosis(NamedTuple):
    explanation: Explanation  # as yet without findings
    suspects: list[Suspect]
    rest: list[Charge]  # the time that no suspect has
    warnings: list[str]


class TakeInventory(Request[Inventory]):
    pass


class Preload(Request[int | None]):
    """Call a factory once. A worker that can then fork safely replies with the batch size.

    It then starts the workers for just these arguments, as a factory may keep state between calls.
    """

    source: Source
    batch_size: int | None
    args: str

    @staticmethod
    def of(planned: PlannedCase) -> "Preload":
        return Preload(planned.source, planned.case.batch_size, planned.case.args)


class InspectWorkload(Request[WorkloadInfo]):
    source: Source
    batch_size: int | None
    args: str
    seed: int
    device: str
    quantities: tuple[str, ...]
    settings: dict[str, object]


class CompareVariants(Request[list[tuple[Standing, str]]]):
    first: PlannedCase
    variants: list[PlannedCase]


class Diagnose(Request[Diagnosis]):
    planned: PlannedCase


class FindLoopInVmap(Request[bool]):
    planned: PlannedCase


class Survey(NamedTuple):
    diagnosis: Diagnosis
    candidates: list[Candidate]
    start_s: float  # until the first step has ended
    bytes_held: int


class SurveyLoop(Request[Survey]):
    planned: PlannedCase
    scratch: Path
    for_tuning: bool


class Begun(NamedTuple):
    device: str
    threads: int
    samples: int  # in a step, or 0 with no loader
    first_s: float  # from the model's first call, with any compiling


class BeginLoop(Request[Begun]):
    """Start a loop, and take its first steps."""

    planned: PlannedCase
    edits: tuple[Edit, ...]
    sandbox: Path


class BeginCheck(BeginLoop):
    """Start a loop for the check. Without a role to follow in, it leads."""

    strictness: Strictness
    follows_as: Role | None


class Lead(Request[Led]):
    """Record at most `most` updates, for about `seconds`."""

    file: Path
    pace: Pace
    seconds: float
    most: int
    stops: tuple[int, ...]  # of the followers


class Follow(Request[Followed]):
    file: Path


class Taken(NamedTuple):
    seconds: list[float]
    compiling_s: float


class TakeSteps(Request[Taken]):
    count: int


class Slot(NamedTuple):
    """A case, or its control, in a worker."""

    planned: PlannedCase
    role: Role

    @property
    def key(self) -> tuple[int, Role]:
        return self.planned.id, self.role


class CaseRequest(Request[Reply]):
    slot: Slot


class Prepare(CaseRequest[Row]):
    """Build the case, and make its first call."""

    sampling: Sampling
    scratch: Path
    verify: bool  # and fill in its row
    isolated: bool
    follows: bool  # take the weights that the first side exported


class Export(CaseRequest[None]):
    float64: bool


class Match(CaseRequest[Agreement | None]):
    float64: bool


class Settle(CaseRequest[None]):
    """Drop the checks' garbage, and keep what is left out of the collections during timing."""


class Calibrate(CaseRequest[float]):
    block_s: float


class Turn(CaseRequest[dict[str, float]]):
    """Time one block. With `detail`, also its phases and the layout's conversion."""

    calls: int
    warm: bool
    tries: int
    detail: bool


class Series(CaseRequest[list[float]]):
    """Time blocks as in a training run: nothing is restored between the calls."""

    calls: int
    blocks: int


class Finish(CaseRequest[bool]):
    """The reply is whether it compiled while it was timed."""

    verify: bool
