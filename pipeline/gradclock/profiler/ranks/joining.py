"""The ranks' evidence, joined in the one that stands for all."""

from statistics import median_low

from torch.nn.parallel import DistributedDataParallel

from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.observer import Observer
from gradclock.profiler.ranks.balance import Balance, RankView, balance
from gradclock.profiler.ranks.view import view_of
from gradclock.results.records import COMMUNICATION
from gradclock.runner.loops.steps import alive


def _decide(views: list[RankView | None]) -> Balance | None:
    whole = list(filter(None, views))
    return balance(whole) if len(whole) == len(views) else None


def _averaged_passes(observer: Observer) -> int:
    """A loop that reads the gradients between its passes may need their average.

    FSDP2 reads them itself, so that tells nothing there.
    """
    history = observer.steps.history
    counts = (s.number_of("averaged") // max(1, s.number_of("updates")) for s in history)
    passes = median_low(counts)
    if alive(DistributedDataParallel):
        return min(passes, 1 + observer.evidence.trace.summed)
    return passes


def _enter(observer: Observer, found: Balance) -> None:
    seen = observer.evidence
    seen.balance, seen.wall = found, dict(seen.wall)
    for (_, line), each in found.blocked.items():
        spot = Spot(Site(*line, ""), COMMUNICATION)
        seen.wall[spot] = seen.wall.get(spot, 0) + each.exchange_s + each.waiting_s
    seen.cost = seen.cost if seen.has_kernels else seen.wall
    seen.averaged_passes = _averaged_passes(observer)
    for model in alive(DistributedDataParallel):
        if getattr(model, "find_unused_parameters", False) and not model.static_graph:
            seen.searching_ddp = observer.makers.site(model, observer.default)[:2]


def join(observer: Observer, is_enough: bool) -> int | None:
    """After `gather` on every rank. Returns the one to explain, or None if any saw too little."""
    seen, world = observer.evidence, observer.steps.world
    if world.size == 1:
        return 0 if is_enough else None
    if seen.activity:
        for spot, seconds in seen.activity.by_spot(seen.activity.blocked).items():
            for times in (seen.wall, seen.cost):
                times[spot] = max(0, times.get(spot, 0) - seconds)
    view = view_of(seen, observer.meetings, observer.whole.tallies) if is_enough else None
    found = world.settle(view, _decide)
    if found:
        _enter(observer, found)
    return found and found.explained
