"""Deciding which loop skips ahead next, and how far."""

from collections.abc import Sequence

from gradclock.runner.training.loops import MOST_SKIPPED, Loop, Loops, Skip


def _room(loop: Loop, asked: Sequence[int]) -> int:
    """How many of its rounds may be skipped, so that those around each stop still run."""
    position, stops = loop.lookout.position, [*loop.lookout.stops.values(), *asked]
    ahead = [stop - 2 - position for stop in stops if stop >= position]
    if loop.is_endless and not ahead:
        return 0
    return max(0, min([MOST_SKIPPED, *ahead]))


def order_next(loops: Loops, whole_epochs: bool, asked: Sequence[int] = ()) -> Skip | None:
    """Go to the next stop, or to the loop's last update. `asked` are stops beside its own."""
    for is_outer in (True, False) if whole_epochs else (False,):
        loop = loops.to_skip(is_outer)
        count = min(loops.world.gather(_room(loop, asked) if loop else 0))  # all ranks skip alike
        if loop and count:
            return loops.order(loop, count, is_outer)
    return None
