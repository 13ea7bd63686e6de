"""What was seen of a few passes. Detectors work from this alone, never from source text."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from gradclock.quantities import Quantity

Item = TypeVar("Item")


class Site(NamedTuple):
    file: str
    line: int
    module: str


class Spot(NamedTuple):
    """Where time goes: a site, in a phase, and in backward an autograd node's kind."""

    site: Site
    phase: str
    node: str = ""


class Operand(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: str
    device: str
    storage: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def distinct(self) -> int:
        """The elements that it really holds, however it is expanded."""
        return math.prod(n for n, step in zip(self.shape, self.stride, strict=True) if step)


class Op(NamedTuple):
    name: str
    site: Site
    backward: bool
    inputs: tuple[Operand, ...]
    output: Operand | None
    denormal: bool = False


class Node(NamedTuple):
    """An autograd node that ran. Its source is the nearest node before it that is not a view."""

    name: str
    site: Site
    taken: int  # elements of the gradient that it received
    given: int  # elements of the dense gradient that it passed on
    source: int
    source_name: str


@dataclass
class Evidence:
    goal: Quantity
    on_gpu: bool = False  # whether the device's work runs behind Python's
    has_kernels: bool = False  # whether its profiler timed that work
    can_capture: bool = False
    wall: dict[Spot, float] = field(default_factory=dict)  # seconds on the host
    cost: dict[Spot, float] = field(default_factory=dict)  # the kernels', or else the same
    op_seconds: dict[tuple[Site, str], float] = field(default_factory=dict)
    allocated: dict[Spot, int] = field(default_factory=dict)
    hidden_copies: dict[Site, int] = field(default_factory=dict)  # inside products' kernels
    ops: list[Op] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    graph_sizes: list[int] = field(default_factory=list)  # nodes, pass by pass
    old_nodes: dict[Site, int] = field(default_factory=dict)  # from earlier passes, by their link
    embeddings: set[str] = field(default_factory=set)  # modules that can have sparse gradients
    trainable: int = 0
    anomaly_mode: bool = False
    recompiling_s: list[float] = field(default_factory=list)  # later calls that compiled again
    vmap_fallbacks: dict[tuple[Site, str], float] = field(default_factory=dict)  # to its share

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


@dataclass
class Clue:
    """What a detector saw. It may name an `experiment` or a `method` that would confirm it."""

    cause: str
    site: Site
    share: float
    evidence: str
    fix: str
    experiment: tuple[str, ...] = ()
    method: str = ""


def by_site(items: Iterable[Item]) -> dict[Site, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.site].append(item)  # type: ignore[attr-defined]
    return groups
