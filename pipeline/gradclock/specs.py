"""What to measure, as plain data that passes from the configuration to the workers."""

from dataclasses import dataclass, field
from typing import Any

from gradclock.results.records import Case


@dataclass(frozen=True)
class Source:
    """Where a factory comes from: `location:attribute`, or its pickle."""

    label: str
    location: str = ""  # the absolute path of a file, or a module's name
    attribute: str = ""
    pickled: bytes = field(default=b"", repr=False)
    fix: tuple[str, ...] = ()  # a change from `workloads.fixes` and its arguments


@dataclass(frozen=True)
class Method:
    """A file of `conf/method/`. Without a `target`, it is the workload's own method `base`."""

    name: str
    base: str = ""
    target: str = ""
    quantities: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    compile: bool = False
    graph: bool = False
    requires: str = ""
    order: int = 100
    listed: bool = True  # whether a run takes it without its being named
    checks_itself: bool = False
    yardstick: bool = False  # shown beside the others, and never named as the winner
    usage: str = ""


@dataclass(frozen=True)
class Entry:
    """A case with the means to build it. Cases of one `group` share a baseline: the first."""

    id: int
    case: Case
    source: Source
    method: Method
    group: int = 0
    role: str = "case"
    named: bool = True  # whether the user asked for this method by name
    skip: str = ""  # why it is skipped, where that is known beforehand
    seed: int = 0


@dataclass(frozen=True)
class Sampling:
    seconds: float = 1.0
    workers: int = 5
    timeout: float = 120.0
    compile_timeout: float = 900.0
    phases: bool = False


@dataclass(frozen=True)
class Comparison:
    """Cases that take turns. With `sides`, each has a worker and must match the first."""

    id: int
    entries: tuple[Entry, ...]
    sides: bool = False


@dataclass(frozen=True)
class Probe:
    """What one trial call of a factory showed."""

    batch_size: int
    resizable: bool  # whether the factory takes a batch size
    loss: str  # its loss as a line of Python
    lone_input: bool  # whether its inputs are one tensor
    item: str  # the Python names that an item of its loader unpacks to
    own_methods: tuple[str, ...]
    imports: dict[str, str]  # the user's files that it imported, with their digests
    switches: dict[str, Any]  # process-wide settings, as the factory left them
