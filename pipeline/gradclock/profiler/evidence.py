"""What was seen of a few passes. Kinds and detectors work from this, never from source text."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from gradclock.profiler.charges import Charge, Proof, Site, Spot
from gradclock.profiler.ranks.balance import Balance
from gradclock.profiler.traces.activity import Activity
from gradclock.quantities import Quantity
from gradclock.torch_ext.frames import Line

Item = TypeVar("Item")
OCCASIONAL = "occasional"  # the phase of what only some steps do, spread over all
VALIDATION = "validation"  # that of passes between `eval()` and `train()`
MODEL_PHASES = "forward", "backward", "other", OCCASIONAL, VALIDATION
_GATHERS = re.compile("reduce|gather|barrier")
MANY = 8  # repeats that make a loop
EARLIER = -1  # in place of an operator's index: it was there before the pass


class Zeros(NamedTuple):
    share: float = 0.0
    in_rows: bool = False  # whether the share is of whole rows, along some axis
    is_blank: bool = False  # whether every element was seen to be zero


class Operand(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    device: str
    storage: int  # 0 for a sparse tensor
    held: int = 0  # the elements that it really holds, however it is expanded
    nbytes: int = 0  # of those
    source: int = EARLIER  # the operator that last wrote to its storage
    value: int = 0  # the same for operands that are known to be equal
    is_weight: bool = False
    zeros: Zeros = Zeros()
    denormal: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Again(Enum):
    """Why an operator's result was known already."""

    STEP = auto()  # an earlier one in its step gave it
    ALWAYS = auto()  # every step gives it
    EPOCH = auto()  # it depends on each sample alone, which may come again
    WALK = auto()  # an earlier backward pass went through the same node
    CHECKPOINT = auto()  # backward runs it again, to save memory


class Samples(NamedTuple):
    in_a_batch: int = 0
    in_all: int = 0  # the rows of the table that they are taken from, or 0 for a loader's


class Repeat(NamedTuple):
    when: Again
    first: "Op | None" = None
    samples: Samples = Samples()
    kept_bytes: int = 0  # of its results that would have to be kept for this batch


@dataclass(slots=True, eq=False)
class Op:
    """One ATen operator that ran. Operators refer to each other by their index in the pass."""

    name: str
    spot: Spot
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]  # neither is kept for a view
    is_view: bool = False
    flops: float = 0
    nbytes: int = 0
    seconds: float = 0
    forward: int | None = None  # in backward, the operator whose gradient it helps to take
    node: int | None = None  # the number of the autograd node that it made
    runs: int | None = None  # that of the node for which it runs
    records: bool = False  # whether autograd was on
    walk: int = 0  # the backward passes that its step has begun
    repeats: Repeat | None = None
    unused: float = 0  # how much of its work is for results that nothing reads
    trains: bool = False  # whether its result reaches a loss that is differentiated
    collective: Line | None = None  # that called it, if it is an exchange between ranks
    steers: bool = False  # whether such a one's result reaches a loss, a gradient or a weight
    has_idle_node: bool = False  # whether no backward pass reaches its node

    @property
    def site(self) -> Site:
        return self.spot.site

    @property
    def backward(self) -> bool:
        return self.spot.phase == "backward"

    @property
    def is_recomputed(self) -> bool:
        """Whether it is a forward operator that runs in backward, as in a checkpoint."""
        return self.backward and self.records

    @property
    def in_model(self) -> bool:
        return self.spot.phase in MODEL_PHASES

    @property
    def output(self) -> Operand | None:
        return self.outputs[0] if self.outputs else None

    @property
    def largest(self) -> int:
        return max((x.size for x in (*self.inputs, *self.outputs)), default=0)


class Node(NamedTuple):
    """An autograd node that ran. Its source is the nearest node before it that is not a view."""

    name: str
    site: Site
    taken: int  # elements of the gradient that it received
    given: int  # elements of the dense gradient that it passed on
    source: int
    source_name: str
    source_users: frozenset[str]  # the kinds of all the nodes that give that source a gradient


@dataclass
class Loop:
    """One run of a loop, or of a line that calls the same function again and again."""

    site: Site
    starts: list[int]  # the first operator of each round
    end: int
    callee: str = ""  # what each round calls
    inside: str = ""  # the place in a library, where the loop itself is not at `site`


class Gradient(NamedTuple):
    """One that nothing reads."""

    size: int
    is_weight: bool
    is_cleared: bool  # if not, nothing ever reads that tensor's


@dataclass
class Trace:
    """All that one pass ran."""

    ops: list[Op] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    calls: dict[tuple[str, int], int] = field(default_factory=dict)  # by file and line
    functions: dict[Spot, object] = field(default_factory=dict)  # where a line of Python ran
    reads: dict[Site, int] = field(default_factory=dict)  # single elements that the code asked for
    unread: list[Gradient] = field(default_factory=list)
    backwards: list[Site] = field(default_factory=list)  # the line of each backward pass
    summed: int = 0  # of those, the ones that only add to the gradients of the pass before
    callees: dict[Line, set[str]] = field(default_factory=dict)  # the functions under each line
    spans: dict[Line, list[range]] = field(default_factory=dict)  # and the operators under each
    picked: Samples = Samples()  # the rows that it takes of a constant table
    has_sequel: bool = False  # whether its values were followed into the next step
    has_woken: bool = False  # whether a gradient that was all zeros in it has since become more

    @property
    def occasions(self) -> set[Line]:
        return {spot.site.occasion for spot in self.functions if spot.site.occasion}


class Part(NamedTuple):
    """The user's loader or optimizer."""

    name: str
    site: Site  # where it was built
    nbytes: int  # the least that it must read and write for one step
    workers: int = 0  # a loader's processes
    restarts: bool = False  # whether those end with each epoch
    options: Sequence[str] = ()  # an optimizer's faster kernels that are not in use
    is_fused: bool = False  # whether it has the fastest already


class Occasion(NamedTuple):
    """A line that only some steps run."""

    rate: float  # the share of the steps that do
    runs_model: bool


class Callee(NamedTuple):
    """What a line's time outside torch goes to."""

    name: str  # the function with the most of it, if there is one
    nbytes: int  # the memory that the line fills in a pass, outside torch


@dataclass
class Evidence:
    goal: Quantity
    on_gpu: bool = False  # whether the device's work runs behind Python's
    can_capture: bool = False
    wall: dict[Spot, float] = field(default_factory=dict)  # with kernels: theirs, and idle time
    cost: dict[Spot, float] = field(default_factory=dict)  # the kernels', or else the same
    activity: Activity | None = None  # if the device's profiler timed its kernels
    saves: set[tuple[str, int]] = field(default_factory=set)  # the lines that wrote a checkpoint
    op_seconds: dict[tuple[Site, str], float] = field(default_factory=dict)
    allocated: dict[Spot, int] = field(default_factory=dict)
    hidden_copies: dict[Site, int] = field(default_factory=dict)  # inside products' kernels
    trace: Trace = field(default_factory=Trace)  # of the method that is followed
    plain: Trace = field(default_factory=Trace)  # of plain backward, which may be the same
    graph_sizes: list[int] = field(default_factory=list)  # nodes, pass by pass
    old_nodes: dict[Site, int] = field(default_factory=dict)  # from earlier passes, by their link
    embeddings: set[str] = field(default_factory=set)  # modules that can have sparse gradients
    anomaly_mode: bool = False
    anomaly_site: Site | None = None  # where it was turned on
    anomaly_seconds: tuple[float, float] | None = None  # a step with it, and one without
    compiled: bool = False  # then the trace is not of the operators that were timed
    recompiling_s: list[float] = field(default_factory=list)  # later calls that compiled again
    vmap_fallbacks: dict[tuple[Site, str], float] = field(default_factory=dict)  # to its share
    occasions: dict[Line, Occasion] = field(default_factory=dict)
    rare: list[Trace] = field(default_factory=list)  # of steps that ran the costliest of those
    at_epochs: dict[Spot, float] = field(default_factory=dict)  # the part of `wall` at their start
    epoch_steps: float = 0  # if that is known
    all_steps: float = math.inf  # if the loop ended by itself
    samples_recur: bool | None = False  # whether the loader's come again; None if that is unknown
    may_vary: bool = False  # whether some steps may change the samples, or weights that stood still
    is_unfinished: bool = False  # whether a part of the loop may be missing from its time
    callees: dict[Line, Callee] = field(default_factory=dict)
    crowding: float = 1  # its time over what it would take with a core to itself
    later_steps: Line | None = None  # that has yet to run, and may use other gradients
    later_backward: Line | None = None  # of the loop, that has yet to run
    later_write: str = ""  # why a line that has not run may change a tensor in place
    page_faults: float = 0  # in a second of plain steps, before our records fill the heap
    loader_wait_s: float | None = None  # for a loader's workers, in a step that is not traced
    batches_ahead: int = 0  # that those may have ready
    loader: Part | None = None
    optimizer: Part | None = None
    balance: Balance | None = None  # between the ranks, if there are several
    averaged_passes: int = 0  # the backward passes of an update that exchange gradients
    searching_ddp: Line | None = None  # that builds one with `find_unused_parameters`

    @property
    def has_kernels(self) -> bool:
        return self.activity is not None

    @property
    def ops(self) -> list[Op]:
        """The model's own operators in plain backward."""
        return [op for op in self.plain.ops if op.in_model]

    @property
    def idle_collectives(self) -> set[Line]:
        """The lines that only wait for the other ranks, or gather what training does not use."""
        ops = [op for trace in (self.trace, *self.rare) for op in trace.ops if op.collective]
        needed = {op.collective for op in ops if op.steers or not _GATHERS.search(op.name)}
        return {op.collective for op in ops if op.collective and op.collective not in needed}

    def calls_of(self, file: str, line: int) -> int | None:
        """In a step that runs the line. None if no such step was recorded."""
        counts = (trace.calls.get((file, line)) for trace in (self.trace, *self.rare))
        is_usual = any(s.site[:2] == (file, line) and not s.site.occasion for s in self.wall)
        return next(filter(None, counts), 1 if is_usual and self.trace.ops else None)

    def come_again(self, samples: Samples) -> bool | None:
        """Whether the loop takes these samples again. None if that is not known."""
        if self.may_vary and (samples.in_all or self.samples_recur):
            return None
        if samples.in_all:
            return self.all_steps * samples.in_a_batch >= 2 * samples.in_all
        return self.samples_recur

    def share(self, where: Callable[[Spot], object], wall: bool = False) -> float:
        times = self.wall if wall else self.cost
        return sum(s for spot, s in times.items() if where(spot)) / (sum(times.values()) or 1)

    def share_of(self, sites: Iterable[Site], wall: bool = False) -> float:
        chosen = set(sites)
        return self.share(lambda spot: spot.site in chosen, wall)

    def costliest(self, sites: Iterable[Site] | None = None, phase: str = "") -> Site:
        chosen = None if sites is None else set(sites)
        totals: dict[Site, float] = dict.fromkeys(chosen or (), 0.0)
        for spot, seconds in (dict.fromkeys(self.wall, 0.0) | self.cost).items():
            if (chosen is None or spot.site in chosen) and phase in ("", spot.phase):
                totals[spot.site] = totals.get(spot.site, 0) + seconds
        return max(totals, key=totals.__getitem__)


@dataclass(eq=False)
class Clue:
    """What a kind's measure or a detector saw. The first has `charges`, and the second `sites`."""

    cause: str
    site: Site
    share: float
    evidence: str
    fix: str
    proof: Proof = Proof.NEVER
    sites: Iterable[Site] = ()  # where its time goes, beside `site`
    charges: Sequence[Charge] = ()
    is_specific: bool = False  # whether its fix says more than that of a change that applies
    is_overlap: bool = False  # whether it would only hide time that is charged elsewhere
    comes_last: bool = False  # whether sharper clues come first, whatever their shares
    rank: int | None = None  # that it blames


def grouped(items: Iterable[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def by_site(items: Iterable[Item]) -> dict[Site, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.site].append(item)  # type: ignore[attr-defined]
    return groups
