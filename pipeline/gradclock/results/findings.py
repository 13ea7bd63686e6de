"""What `findings.json` holds. Times are in seconds, and a share is of one call's time."""

from typing import NotRequired, TypedDict

from gradclock.results.fields import Record
from gradclock.results.memory import Memory

FLOOR, UNEXPLAINED = "floor", "unexplained"
KINDS = {
    FLOOR: "the least that the needed arithmetic and memory take here",
    "overhead": "many small operations",
    "zeros": "values that are mostly zero, or ignored",
    "inflated": "an intermediate far larger than what it comes from",
    "slow_kernel": "operators far slower than this machine can be",
    "unused": "results or gradients that nothing reads",
    "repeated": "work whose result was already computed",
    "validation": "passes between the training steps, as in validation",
    "loader": "waiting for data",
    "optimizer": "the update of the weights",
    "python": "work outside torch",
    "sync": "waiting for the device, or copying to and from it",
    "communication": "exchanging tensors between ranks, or waiting for another rank",
    "host": "operators on the CPU or calls to the device's runtime, while the device is idle",
    "setting": "a switch, a precision or a layout",
    UNEXPLAINED: "above the floor, with no cause found",
}
# Why a device is idle.
IDLE_CAUSES = {
    "launches": "the host launches kernels more slowly than they run",
    "python": "the host is at work outside torch for a millisecond or more",
    "loader": "the host waits for a batch",
    "wait": "the host has waited for the device, and has nothing queued",
    "rank": "the host waits for another rank",
    "saving": "the host writes a checkpoint",
    "unrecorded": "or else at work from before the trace began",
    "host": "an operator on the CPU, or a call such as cudaMalloc, keeps the host",
}
# Any other cause is named after its kind.
KIND_OF = {
    "select_in_loop": "zeros",
    "cat_in_loop": "inflated",
    "inplace_write_loop": "inflated",
    "growing_graph": "overhead",
    "dense_embedding": "zeros",
    "strided_operand": "setting",
    "broadcast_matmul": "inflated",
    "memory_format": "setting",
    "denormals": "setting",
    "float64": "setting",
    "anomaly_mode": "setting",
    "unneeded_gradients": "unused",
    "cleared_gradients": "unused",
    "unused_results": "unused",
    "unused_graph": "unused",
    "constant_work": "repeated",
    "same_every_epoch": "repeated",
    "repeated_backward": "repeated",
    "checkpointing": "repeated",
    "worker_restarts": "loader",
    "rare_work": UNEXPLAINED,
    "scalar_reads": "overhead",
    "host_copies": "sync",
    "host_wait": "sync",
    "blocking_save": "python",
    "launch_overhead": "overhead",
    "vmap_fallback": "overhead",
    "recompilation": "setting",
    "occasional_work": "python",
    "unwaited_timing": "sync",
    "slow_rank": "communication",
    "uneven_steps": "communication",
    "synced_accumulation": "communication",
    "find_unused_parameters": "communication",
    "logging_collective": "communication",
}


def kind_of(cause: str, on_gpu: bool) -> str:
    """A cause that a project's own fix brings is a `setting`, unless it is named after a kind."""
    if on_gpu and cause == "scalar_reads":
        return "sync"
    return cause if cause in KINDS else KIND_OF.get(cause, "setting")


class Place(Record):
    file: str
    line: int
    module: str
    calls: int | None  # how often the line ran in one pass, if that was counted


class Finding(Place):
    """A cause of slowness, with its line: `finding.cause` and `finding["cause"]` are the same.

    One that blames a rank also has that `rank`.
    """

    cause: str
    kind: str
    share: float  # the most that mending it could save
    evidence: str
    fix: str
    confirmed_speedup: float | None  # old time over new, where the fix was tried


class LineCost(Place):
    """The time that a source line takes, and the memory that it allocates."""

    forward_s: float
    backward_s: float
    share: float
    forward_bytes: int
    backward_bytes: int


DROPPED = "It was dropped, as it took"  # how the outcome of a clear loser begins


class Change(Record):
    """What came of one. A timed one also has `error` and `difference`, and compiling its cost.

    One that is safe only if something holds that could not be shown has that `condition`.
    """

    name: str
    where: str
    code: str
    keeps_result: bool
    recommended: bool
    speedup: float | None  # old time over new, with this change alone
    interval: list[float] | None
    outcome: str  # "faster", "no clear gain", or why it has no time


class OperatorCost(TypedDict):
    name: str
    seconds: float  # of its kernels in a step, or without a device its own
    share: float


class StepTimeline(TypedDict):
    seconds: float
    host: list[tuple[str, float]]  # each phase, with the part of the step at which it begins
    device: list[float]  # how busy it is, in equal parts of the step


class TraceFacts(TypedDict):
    steps: int  # 0 if it marks none
    device: str


class LoopFacts(TypedDict):
    steps: int  # that were watched
    samples: int  # in a step, or 0 if that is not known
    batch_size: int  # of its loader, or 0 if the samples are rows that it takes of a tensor
    epoch_steps: float  # or 0 if that is not known
    has_epoch_ends: bool  # whether what happens between two epochs was seen


class RankCost(TypedDict):
    """One rank's step."""

    rank: int
    own_s: float
    exchange_s: float  # of tensors, once all ranks are there
    waiting_s: float  # for a slower rank
    peak_bytes: int  # or 0 if that is not known


class Explanation(TypedDict):
    findings: list[Finding]
    lines: list[LineCost]
    modules: dict[str, float]
    phases: dict[str, float]
    call_s: float
    on_gpu: bool  # whether lines are charged their kernels' time
    workload: str
    dropped: list[dict[str, str]]  # the cause, and the outcome of trying its fix
    sources: dict[str, dict[str, str]]  # by file and line number
    layers: NotRequired[dict[str, float]]  # as `modules`, with numbered blocks joined: `h.*.mlp`
    quantity: NotRequired[str]
    method: NotRequired[str]
    kinds: NotRequired[dict[str, float]]  # the whole time, by the keys of `KINDS`
    near_floor: NotRequired[float]  # the share that goes to operators near their floor
    rates: NotRequired[dict[str, float]]  # the machine's `flops_per_s` and `bytes_per_s`
    device_busy: NotRequired[float]  # the share of a step in which a kernel or a copy runs
    idle: NotRequired[dict[str, float]]  # the rest, by the keys of `IDLE_CAUSES`
    operators: NotRequired[list[OperatorCost]]  # costliest first
    timeline: NotRequired[StepTimeline]
    loop: NotRequired[LoopFacts]  # if it explains a script, or a loop under `observe`
    memory: NotRequired[Memory]
    ranks: NotRequired[list[RankCost]]  # if there are several
    explained_rank: NotRequired[int]  # whose lines, shares and memory these are
    trace: NotRequired[TraceFacts]  # if it explains a stored one
    changes: NotRequired[list[Change]]  # this and the rest are from `tune`
    combined_speedup: NotRequired[float | None]
    patch_folder: NotRequired[str]  # in which `tune.patch` applies, from where the command ran
    budget_needed: NotRequired[int]  # seconds, if the budget left something undecided
