"""What a job is to do, as plain data: its settings, and the cases that follow from them."""

import math
from dataclasses import dataclass
from typing import Any

from gradclock.results.axes import AXES
from gradclock.results.run_record import LargestBatch
from gradclock.runner.cases import Comparison, PlannedCase, Sampling, Target, WorkloadInfo
from gradclock.runner.workers.requests import Inventory

MAX = 0  # as a batch size: the largest that fits


@dataclass(frozen=True)
class Listed:
    """A workload. If it has a `quantity`, that is its default, and what its own methods return."""

    target: Target
    quantity: str = ""


@dataclass(frozen=True)
class Grid:
    """Every combination of these values. An empty axis takes a default that the plan knows."""

    workload: tuple[Listed, ...]
    quantity: tuple[str, ...]
    method: tuple[str, ...]
    device: tuple[str, ...]
    batch_size: tuple[int, ...]
    layout: tuple[str, ...]
    precision: tuple[str, ...]
    threads: tuple[int, ...]
    ranks: tuple[int, ...]
    args: tuple[str, ...]
    given: frozenset[str]  # the axes that were set, and not left to their defaults
    only_on: tuple[str, ...]  # a study's grid may be for some devices alone

    def axes(self) -> dict[str, tuple[object, ...]]:
        return {axis: values for axis, values in vars(self).items() if axis in AXES}

    def fewest_cases(self) -> int:
        return math.prod(max(1, len(values)) for values in self.axes().values())


@dataclass(frozen=True)
class Settings:
    study: str
    question: str
    name: str
    grids: tuple[Grid, ...]
    compare_by: tuple[str, ...]
    explain: str
    sampling: Sampling
    seed: int
    max_slowdown: float
    tracking: bool
    report: bool
    of_quantities: dict[str, object]
    config: dict[str, Any]
    revisions: tuple[str, ...] = ()
    debug: bool = False
    max_memory: float | None = None
    memory: int = 0  # the limit in bytes, or 0 for none


@dataclass(frozen=True)
class Plan:
    settings: Settings
    comparisons: tuple[Comparison, ...]
    inventory: Inventory
    workloads: dict[str, WorkloadInfo]
    code: dict[str, str]  # the user's files, with their digests
    largest: tuple[LargestBatch, ...] = ()

    @property
    def cases(self) -> list[PlannedCase]:
        return [planned for comparison in self.comparisons for planned in comparison.cases]
