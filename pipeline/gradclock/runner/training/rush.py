"""Taking a script to its end, with nothing recorded, for its peak of memory."""

import time
from contextlib import ExitStack
from itertools import accumulate, pairwise
from typing import Any

from gradclock.errors import BadInput
from gradclock.runner.loops import hurrying, limits
from gradclock.runner.loops.steps import Ended, Listener, Steps, Stopped
from gradclock.runner.training import branches, counters, rewriting, skipping
from gradclock.runner.training.loops import Loops
from gradclock.runner.training.messages import Kept, Pace, Rushed
from gradclock.runner.training.variables import Variable, search, user_scopes
from gradclock.runner.workers import heap

_SHORT_EPOCHS = 4  # after which the tests at an epoch's end are known, and whole ones are skipped
_WORKERS_S = 0.25  # between two looks at the memory of the loaders' workers
_LEAST_RISE = 128 << 10
_TOO_LONG = "it took too long. Raise budget=, or give the script its own flags for a shorter run"


def _kept(levels: list[tuple[int, int]], skipped_steps: int, skipped_epochs: int) -> Kept:
    """From the bytes in use and the epochs that had ended, at each step.

    The largest rise may have come only once, as with an import. The others may come in each step
    that was skipped, or in each epoch if they came only at the end of one.
    """
    floors = [*accumulate((nbytes for nbytes, _ in reversed(levels)), min)][::-1]
    steps = pairwise(zip(floors, (epochs for _, epochs in levels), strict=True))
    rises = sorted((b[0] - a[0], b[1] > a[1]) for a, b in steps if b[0] - a[0] > _LEAST_RISE)
    again = sum(rise for rise, _ in rises[:-1])
    rounds = skipped_epochs if all(at_an_end for _, at_an_end in rises[:-1]) else skipped_steps
    return Kept(sum(rise for rise, _ in rises), again, again // max(1, len(rises) - 1) * rounds)


class Rush(Listener):
    """Each step counts as an update. Its hooks stay for the rest of the process."""

    def __init__(self, steps: Steps, pace: Pace) -> None:
        self.steps, self.pace, self.stack = steps, pace, ExitStack()
        self.loops = Loops(steps)
        self.numbers: list[Variable] = []
        self.levels: list[tuple[int, int]] = []
        self.epochs = self.in_workers = 0
        self.next_look = 0.0
        self.stack.enter_context(steps.watching())
        if pace == Pace.EVERY_STEP:
            heap.collect_in_full()
        else:
            rewriting.follow_loops(self.stack)
            self.loops.watch_loaders(self.stack)

    def leave(self, phase: str, result: Any) -> None:
        if phase == "data" and time.monotonic() > self.next_look:
            self.in_workers = max(self.in_workers, limits.in_workers())
            self.next_look = time.monotonic() + _WORKERS_S

    def stop(self) -> None:
        if self.pace == Pace.EVERY_STEP:
            self.steps.guard_the_network()
            return
        count = len(self.steps.history)
        if count.bit_count() <= 1 or self.epochs < min(self.loops.epochs, _SHORT_EPOCHS):
            self.numbers = counters.among(search(user_scopes({})))
        if self.epochs < self.loops.epochs:
            heap.collect()  # as the skipped steps would have had Python do
        self.epochs = self.loops.epochs
        self.levels.append((limits.in_use(self.steps.device), self.epochs))
        self.loops.note_update(self.numbers)
        if count == 1:
            hurrying.validate_soon()
        whole_epochs = self.pace == Pace.FINISHING and self.epochs >= _SHORT_EPOCHS
        skipping.order_next(self.loops, whole_epochs)

    def run(self, seconds: float) -> Rushed:
        """The `seconds` count from its first step. Running out of memory raises."""
        steps, loops, shortfall, has_failed = self.steps, self.loops, _TOO_LONG, False
        began = time.monotonic()
        try:
            steps.advance(self)
            began = time.monotonic()
            while not steps.world.on_any(time.monotonic() > began + seconds):
                steps.advance(self)
        except Stopped as stop:
            shortfall = f"it was stopped at {stop.place}, which uses the network or another program"
        except Ended:
            shortfall = ""
        except BadInput as error:
            if limits.is_out_of_memory(error):
                raise
            shortfall, has_failed = f"it failed: {str(error).strip().splitlines()[-1]}", True
        skipped_epochs = sum(skip.taken or 0 for skip in loops.carried_out if skip.is_outer)
        return Rushed(
            nbytes=steps.device.peak_bytes() + self.in_workers * (steps.device.kind == "cpu"),
            shortfall=shortfall,
            needs_every_step=has_failed and bool(loops.skipped),
            steps=len(steps.history),
            skipped=loops.skipped,
            may_end_sooner=loops.may_have_passed_an_exit,
            seconds=(spent_s := time.monotonic() - began),
            skipped_epochs_s=spent_s * skipped_epochs / max(1, self.epochs),
            kept=_kept(self.levels[: len(steps.history)], loops.skipped, skipped_epochs),
            branches=branches.by_code(with_what_it_uses=True),
        )
