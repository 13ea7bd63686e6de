"""What a worker can be asked. Each request names the type of its reply, and `handlers` answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, dataclass_transform

from gradclock.checks.agreement import Agreement
from gradclock.errors import counted
from gradclock.host import Machine
from gradclock.results.memory import Outlook
from gradclock.results.outcomes import Role, Status
from gradclock.results.records import Row
from gradclock.results.run_record import VariantOutcome
from gradclock.runner.cases import Edit, PlannedCase, Sampling, Target, WorkloadInfo
from gradclock.runner.training.messages import Followed, Led, Pace, Rushed, Strictness, never_taken

Reply = TypeVar("Reply")


@dataclass_transform()
class Request(Generic[Reply]):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(cls)

    def merged(self, replies: Sequence[Reply]) -> Reply:
        """One reply for those of several ranks, which come in their order."""
        return replies[0]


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
        found = counted(count, f"{kind.upper()} device") if count else f"no {kind.upper()} devices"
        missing = f"torch finds {found} on this machine"
        return "" if self.device(name) else self.faults.get(name.removesuffix(":0"), missing)


class TakeInventory(Request[Inventory]):
    pass


class Preload(Request[int | None]):
    """Call a factory once. A worker that can then fork safely replies with the batch size.

    It then starts the workers for just these arguments, as a factory may keep state between calls.
    """

    target: Target
    batch_size: int | None
    args: str

    @staticmethod
    def of(planned: PlannedCase) -> "Preload":
        return Preload(
            replace(planned.target, edit=Edit()), planned.case.batch_size, planned.case.args
        )


class InspectWorkload(Request[WorkloadInfo]):
    target: Target
    batch_size: int | None
    args: str
    seed: int
    device: str
    quantities: tuple[str, ...]
    settings: dict[str, object]


class Standing(NamedTuple):
    """How a variant stands to the first."""

    outcome: VariantOutcome
    evidence: str
    rel_error: float | None = None  # if the gradients agree as far as they were compared


class CompareVariants(Request[list[Standing]]):
    first: PlannedCase
    variants: list[PlannedCase]


class Begun(NamedTuple):
    device: str
    threads: int
    samples: int  # in a step, or 0 with no loader
    passes: int  # backward ones, for each update
    period: int  # the steps in an epoch, or 0
    workers: int  # of its loader
    ahead: int  # the batches that those may have ready
    first_s: float  # from the model's first call, with any compiling
    room: float = math.inf  # how many more such processes its device has memory for
    batch_size: int = 0  # of its loader
    ranks: int = 1


class BeginLoop(Request[Begun]):
    """Start a loop, and take its first steps."""

    planned: PlannedCase
    sandbox: Path

    def merged(self, replies: Sequence[Begun]) -> Begun:
        return replies[0]._replace(
            samples=sum(each.samples for each in replies),
            first_s=max(each.first_s for each in replies),
            room=min(each.room for each in replies),
            ranks=len(replies),
        )


class BeginCheck(BeginLoop):
    """Start a loop for the check. Without a role to follow in, it leads."""

    strictness: Strictness
    follows_as: Role | None
    setback_at: int  # the update after which a leader undoes its training, or 0


class Lead(Request[Led]):
    """Record at most `most` updates, for about `seconds`."""

    file: Path
    pace: Pace
    seconds: float
    most: int
    stops: tuple[int, ...]  # of the followers

    def merged(self, replies: Sequence[Led]) -> Led:
        return Led.of_ranks(replies)


class Follow(Request[Followed]):
    file: Path

    def merged(self, replies: Sequence[Followed]) -> Followed:
        return Followed.of_ranks(replies)


class Taken(NamedTuple):
    seconds: list[float]
    compiling_s: float
    samples: list[int]  # that a loader gave in each step
    phases: dict[str, float]  # seconds in all those steps, if they were asked for
    longest: Sequence[float] = ()  # of the host's time and the device's, with the untimed steps


class TakeSteps(Request[Taken]):
    count: int
    by_phase: bool
    lead_in: int = 0  # untimed steps before those, which bring its queues to their usual state

    def merged(self, replies: Sequence[Taken]) -> Taken:
        """The slowest rank's times, and the samples of all."""
        samples = zip(*(each.samples for each in replies), strict=False)
        slowest = max(replies, key=lambda each: sum(each.seconds))
        return slowest._replace(samples=list(map(sum, samples)))


class TimeCollections(Request[float]):
    """After the timed steps: the seconds that full collections of garbage would add to each."""

    def merged(self, replies: Sequence[float]) -> float:
        return max(replies)


class Peaked(NamedTuple):
    nbytes: int  # on the CPU, with its loader's workers
    before: int  # the same, before these steps
    available: int  # that it could have come to
    has_epoch_ends: bool  # whether it got past one, or to the script's end
    epochs: int  # whose ends it got past, or 0 if it came to the script's end


class ReachPeak(Request[Peaked]):
    """Go past an epoch's end, or where no loader can be cut short, on for some steps.

    That spoils the loop.
    """

    most_steps: int
    most_s: float  # for those steps
    validating_s: float  # after which a validation's loader is cut short
    most_epochs: int = 1  # whose ends it goes past, for no longer than `validating_s`

    def merged(self, replies: Sequence[Peaked]) -> Peaked:
        return max(replies)


class FollowGrowth(Request[Outlook]):
    """Take more steps, and then some short epochs."""

    seconds: float  # the setting

    def merged(self, replies: Sequence[Outlook]) -> Outlook:
        return max(replies, key=lambda each: sum(addition.rate for addition in each.growing))


class RushToEnd(Request[Rushed]):
    """Run a script by itself, for at most `seconds` after its first step."""

    planned: PlannedCase
    sandbox: Path
    seconds: float
    pace: Pace

    def merged(self, replies: Sequence[Rushed]) -> Rushed:
        return max(replies, key=lambda each: (bool(each.shortfall), each.nbytes))._replace(
            kept=max(each.kept for each in replies),
            branches=never_taken([each.branches for each in replies]),
        )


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
