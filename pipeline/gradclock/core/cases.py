"""What to measure, as plain data that passes from the configuration to the workers."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from gradclock.core.outcomes import Role
from gradclock.core.run_record import WorkloadRecord

SCRIPT = "script"  # the method of a loop that is the user's own
Edit = tuple[str, ...]  # a function of `workloads.edits`, and its arguments
LAYOUTS = ("as_built", "contiguous", "permuted", "strided", "channels_last")
PRECISIONS = ("as_built", "fp32", "tf32", "bf16")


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


@dataclass(frozen=True)
class Source:
    """Where a factory comes from: `location:attribute`, or its pickle. Or else a script."""

    label: str
    location: str = ""  # the absolute path of a file, or a module's name
    attribute: str = ""
    pickled: bytes = field(default=b"", repr=False)
    fix: tuple[str, ...] = ()  # a change from `workloads.fixes` and its arguments
    argv: tuple[str, ...] | None = None  # a script's own arguments; None for a factory
    tree: tuple[str, str] | None = None  # a repository, and the copy of a revision that replaces it

    def __str__(self) -> str:
        return self.label

    @property
    def is_ours(self) -> bool:
        return self.location.startswith("gradclock.")


@dataclass(frozen=True)
class MethodSpec:
    """A file of `conf/method/`. Without a `target`, it is the workload's own method `base`."""

    name: str
    base: str = ""
    target: str = ""
    quantities: tuple[str, ...] = ()
    options: dict[str, object] = field(default_factory=dict)
    compile: bool = False
    graph: bool = False
    requires: str = ""
    order: int = 100
    listed: bool = True  # whether a run takes it without its being named
    listed_with: tuple[str, ...] = ()  # the suffixes with which a run takes it, too
    checks_itself: bool = False
    yardstick: bool = False  # shown beside the others, and never named as the winner
    usage: str = ""
    targets: dict[str, str] = field(default_factory=dict)  # for quantities that need other code
    compiles_itself: bool = False

    @property
    def compiles(self) -> bool:
        return self.compile or self.compiles_itself


@dataclass(frozen=True)
class PlannedCase:
    """A case with the means to build it. Cases of one `group` share a baseline: the first."""

    id: int
    case: Case
    source: Source
    method: MethodSpec
    group: int = 0
    role: Role = Role.CASE
    named: bool = True  # whether the user asked for this method by name
    skip: str = ""  # why it is skipped, where that is known beforehand
    seed: int = 0
    settings: dict[str, object] = field(default_factory=dict)  # those of the quantities

    @property
    def on_cpu(self) -> bool:
        return self.case.device == "cpu"

    def changed(self, **axes: Any) -> "PlannedCase":
        return replace(self, case=replace(self.case, **axes))


@dataclass(frozen=True)
class Sampling:
    seconds: float = 1.0
    workers: int = 5
    timeout: float = 120.0
    compile_timeout: float = 900.0
    phases: bool = False


@dataclass(frozen=True)
class Comparison:
    """Cases that take turns. If `isolated`, each has its own worker, and must match the first."""

    id: int
    cases: tuple[PlannedCase, ...]
    isolated: bool = False


@dataclass(frozen=True)
class WorkloadInfo:
    """What one trial call of a factory showed."""

    batch_size: int
    resizable: bool  # whether the factory takes a batch size
    own_methods: tuple[str, ...]
    imports: dict[str, str]  # the user's files that it imported, with their digests
    record: WorkloadRecord
    has_loader: bool = False
