"""What a script pays for Python's full collections of garbage, which a frozen heap spares it."""

import gc
from contextlib import suppress

from gradclock.runner.loops.steps import Ended, Steps
from gradclock.runner.workers import heap

_OFTEN = 50_000  # containers that outlive a young collection, in a second
_OWN = 20  # of those, that our record of a step may have
_LONGEST_S = 2.0  # from one full collection to the next. Rarer ones cost a few percent at most.


def young_collections() -> int:
    return gc.get_stats()[0]["collections"]


def full_collections_s(steps: Steps, young: int) -> float:
    """For each step, from one full collection to the next, with all objects thawed.

    The loop's steps so far have had so many `young` collections.
    """
    made = young * gc.get_threshold()[0] - _OWN * len(steps.history)
    if not gc.get_freeze_count() or made < _OFTEN * sum(step.seconds for step in steps.history[1:]):
        return 0
    moments, count, spent_s = list[float](), 0, 0.0

    def note(phase: str, info: dict[str, int]) -> None:
        if info["generation"] == 2:
            moments.append(steps.now())

    heap.collect_in_full()
    gc.callbacks.append(note)
    with suppress(Ended):
        while not moments and spent_s < _LONGEST_S:
            count, spent_s = count + 1, spent_s + steps.advance().seconds
    gc.callbacks.remove(note)
    gc.freeze()
    return (moments[1] - moments[0]) / count if moments and count else 0
