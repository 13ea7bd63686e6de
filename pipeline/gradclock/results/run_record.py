"""What `run.json` holds."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from gradclock.host import Machine
from gradclock.results.likeness import TrainingMatch

VariantOutcome = Literal["same", "differs", "not compared"]


class Commit(TypedDict):
    commit: str
    dirty: bool


class WorkloadRecord(TypedDict):
    loss: str  # as a line of Python
    lone_input: bool  # whether its inputs are one tensor
    item: NotRequired[str]  # the Python names that an item of its loader unpacks to
    parts: NotRequired[str]  # Python for the inputs and targets of an item that is a dict
    switches: dict[str, object]  # process-wide settings, as the factory left them


class MethodRecord(TypedDict):
    base: str
    own: bool
    compiled: bool
    captured: bool
    usage: str


class VariantRecord(TypedDict):
    """How the gradient with `args` stands to that with the arguments `against`."""

    workload: str
    quantity: str
    against: str
    args: str
    outcome: VariantOutcome
    evidence: str


class Span(TypedDict):
    """The steps of a script that each repeat timed."""

    steps: int
    period: int  # the length of the epochs or rounds that they make up, or 0 if they do not


class SizeTried(TypedDict):
    batch_size: int
    fits: bool
    peak_bytes: int  # or 0 if it failed
    first_bytes: int  # the peak of its first few steps
    failure: str  # if that was not for want of memory


class LargestBatch(TypedDict):
    workload: str
    device: str
    args: str
    batch_size: int
    limit_bytes: int
    has_all_samples: bool  # whether its data ended before its memory did
    has_epoch_ends: bool  # whether what lies between two epochs was tried too
    epochs: NotRequired[int]  # whose ends it went past, unless it came to the script's end
    tried: list[SizeTried]
    growth_bytes: NotRequired[int]  # in a step, at the first size that fitted
    filling_bytes: NotRequired[int]  # that buffers with a bound will add at that size


class RunRecord(TypedDict):
    id: str
    kind: str  # run, compare, explain or tune
    job: int
    command: str
    name: str
    study: str
    question: str
    started: str
    config: dict[str, object]
    machine: Machine
    libraries: dict[str, str]
    git: Commit | None
    variables: dict[str, str]
    load: float
    workloads: dict[str, WorkloadRecord]
    methods: dict[str, MethodRecord]
    warnings: list[str]
    complete: bool
    joint_ratios: bool  # whether its ratios come from one fit, or pair by pair
    settings: NotRequired[dict[str, object]]  # those given to the quantities
    sweep: NotRequired[str]
    lost_jobs: NotRequired[str]
    variants: NotRequired[list[VariantRecord]]
    largest: NotRequired[list[LargestBatch]]  # what `batch_size=max` found
    max_slowdown: NotRequired[float]  # this and the rest are from `compare`
    max_memory: NotRequired[float]
    growth_bytes: NotRequired[list[int]]  # under that gate: each script's, in a step
    skipped_steps: NotRequired[
        int
    ]  # on the way to the scripts' ends, if their peaks are from there
    runs_out: NotRequired[str]  # the second side, if it ran out of memory on the way there
    not_weighed: NotRequired[str]  # what did not run under that gate, and so leaves it in doubt
    outgrows_in: NotRequired[int]  # the steps over which growth fails that gate, or may
    growth_steps: NotRequired[list[int]]  # that growth was followed for, and weighed over
    outgrows_by: NotRequired[str]  # then what grows most
    over_memory: NotRequired[bool]  # whether only that kept it from passing
    imports: NotRequired[dict[str, list[str]]]
    caveats: NotRequired[list[str]]
    passed: NotRequired[bool]
    unchecked: NotRequired[bool]  # whether only the lack of a check kept it from passing
    check: NotRequired[TrainingMatch]  # of two scripts, or of the changes that `tune` recommends
    timed: NotRequired[Span]
    revisions: NotRequired[dict[str, str]]  # the commit of each side that was not the working tree
