"""Charging the profiler's events to the lines that caused them."""

from collections import Counter, defaultdict
from collections.abc import Callable

from gradclock.profiler.charges import Site
from gradclock.profiler.evidence import Evidence, Spot
from gradclock.torch_ext import private

_PRODUCTS = {f"aten::{name}" for name in ("mm", "bmm", "addmm", "baddbmm", "convolution")}


def charge(
    evidence: Evidence, events: list[private.Event], spot_at: Callable[[int], Spot | None]
) -> None:
    """Charge each event to the line that was running, and a kernel to the one that launched it."""
    launchers = {e.id: e for e in events if e.id and not (e.on_gpu or e.launched_by)}
    kernels: dict[Spot, float] = defaultdict(float)
    op_seconds: dict[tuple[Site, str], float] = defaultdict(float)
    allocated: Counter[Spot] = Counter()
    copies: Counter[Site] = Counter()
    product_ends = 0
    evidence.has_kernels = any(e.on_gpu and e.launched_by in launchers for e in events)
    for event in events:
        cause = launchers.get(event.launched_by) if event.on_gpu else event
        if cause is None or (spot := spot_at(cause.start)) is None:
            continue
        if event.name == "[memory]":
            allocated[spot] += max(event.nbytes, 0)
            continue
        if event.on_gpu:
            kernels[spot] += event.duration / 1e9
        if event.on_gpu == evidence.has_kernels:
            op_seconds[spot.site, cause.name.removeprefix("aten::")] += event.duration / 1e9
        if event.name in _PRODUCTS:
            product_ends = max(product_ends, event.start + event.duration)
        elif event.name == "aten::clone" and event.start < product_ends:
            copies[spot.site] += 1
    evidence.cost = dict(kernels)
    evidence.op_seconds, evidence.allocated = dict(op_seconds), dict(allocated)
    evidence.hidden_copies = dict(copies)
