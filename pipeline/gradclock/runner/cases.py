"""What to measure, as plain data that passes from the configuration to the workers."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from gradclock.methods.catalogue import MethodSpec
from gradclock.results.axes import Case
from gradclock.results.outcomes import Role
from gradclock.results.records import Row
from gradclock.results.run_record import WorkloadRecord

NOTEBOOK = ".ipynb"
CODE_SUFFIXES = ".py", NOTEBOOK


def traces_in(folder: Path) -> list[Path]:
    """Those that TensorBoard's handler wrote, or else all that may be traces."""
    others = [] if (folder / "__main__.py").exists() else ["*.json", "*.json.gz"]
    return sorted(folder.glob("*.pt.trace.json*")) or sorted(
        f for x in others for f in folder.glob(x)
    )


class Edit(NamedTuple):
    """What some fixes make of a target's files. See `edits.py`."""

    names: tuple[str, ...] = ()  # of the fixes
    sources: tuple[tuple[str, bytes], ...] = ()  # each edited file, whole
    keeps_result: bool = True  # if not, it is timed even where a check finds a difference
    compiles: bool = False
    by_gradient: bool = True  # whether one gradient of a factory can show that it is right


@dataclass(frozen=True)
class Target:
    """The user's code: a factory, at `location:attribute` or as a pickle, or else a script."""

    label: str
    location: str = ""  # the absolute path of a file, or a module's name
    attribute: str = ""
    pickled: bytes = field(default=b"", repr=False)
    edit: Edit = field(default=Edit(), repr=False)
    argv: tuple[str, ...] | None = None  # a script's own arguments; None for a factory
    folder: str = ""  # where a script runs, if not here
    tree: tuple[str, str] | None = None  # a repository, and the copy of a revision that replaces it
    is_trace: bool = False  # then it is a profiler's trace or a folder of them, for `explain`
    is_launched: bool = False  # whether torch's launcher starts the script, as its case's ranks

    def __str__(self) -> str:
        return self.label

    @property
    def is_script(self) -> bool:
        return self.argv is not None

    @property
    def is_file(self) -> bool:
        """As opposed to a module's name."""
        return self.location.endswith(CODE_SUFFIXES)

    @property
    def compiles(self) -> bool:
        """Whether its edit does."""
        return self.edit.compiles

    @property
    def is_ours(self) -> bool:
        return self.location.startswith("gradclock.")


@dataclass(frozen=True)
class PlannedCase:
    """A case with the means to build it. Cases of one `group` share a baseline: the first."""

    id: int
    case: Case
    target: Target
    method: MethodSpec
    group: int = 0
    role: Role = Role.CASE
    named: bool = True  # whether the user asked for this method by name
    skip: str = ""  # why it is skipped, where that is known beforehand
    seed: int = 0
    settings: dict[str, object] = field(default_factory=dict)  # those of the quantities
    memory: float = 0  # its limit in bytes. Infinity is what is free, and 0 is no limit.

    @property
    def on_cpu(self) -> bool:
        return self.case.device == "cpu"

    def row(self) -> Row:
        """Its line of `cases.csv`, as yet without figures."""
        return Row(**vars(self.case), case=self.id, group=self.group, role=self.role)

    def with_method(self, method: MethodSpec) -> "PlannedCase":
        return replace(self.changed(method=method.name), method=method)

    def changed(self, **axes: Any) -> "PlannedCase":
        return replace(self, case=replace(self.case, **axes))


@dataclass(frozen=True)
class Sampling:
    seconds: float = 1.0
    workers: int = 5
    timeout: float = 120.0
    compile_timeout: float = 900.0
    phases: bool = False
    budget: float = 300.0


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
