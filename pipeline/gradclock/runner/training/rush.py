"""Taking a script to its end by skipping ahead, with nothing recorded, for its peak of memory."""

import time
from contextlib import ExitStack
from typing import Any

from gradclock.errors import BadInput
from gradclock.runner.loops import hurrying, limits
from gradclock.runner.loops.steps import Ended, Listener, Steps, Stopped
from gradclock.runner.training import branches, counters, rewriting, skipping
from gradclock.runner.training.loops import Loops
from gradclock.runner.training.variables import Variable, search, user_scopes
from gradclock.runner.workers.requests import Rushed

_SHORT_EPOCHS = 4  # after which the tests at an epoch's end are known, and whole ones are skipped
_WORKERS_S = 0.25  # between two looks at the memory of the loaders' workers
_TOO_LONG = "it took too long. Raise budget=, or give the script its own flags for a shorter run"


class Rush(Listener):
    """Each step counts as an update. Its hooks stay for the rest of the process."""

    def __init__(self, steps: Steps, skips: bool) -> None:
        self.steps, self.skips, self.stack = steps, skips, ExitStack()
        self.loops = Loops(steps.history, steps.guard_the_network)
        self.numbers: list[Variable] = []
        self.epochs = self.in_workers = 0
        self.next_look = 0.0
        rewriting.follow_loops(self.stack)
        self.stack.enter_context(steps.watching())
        self.loops.watch_loaders(self.stack)

    def leave(self, phase: str, result: Any) -> None:
        if phase == "data" and time.monotonic() > self.next_look:
            self.in_workers = max(self.in_workers, limits.in_workers())
            self.next_look = time.monotonic() + _WORKERS_S

    def stop(self) -> None:
        count = len(self.steps.history)
        if count.bit_count() <= 1 or self.epochs < min(self.loops.epochs, _SHORT_EPOCHS):
            self.numbers = counters.among(search(user_scopes({})))
        self.epochs = self.loops.epochs
        self.loops.note_update(self.numbers)
        if not self.skips:
            self.steps.guard_the_network()
            return
        if count == 1:
            hurrying.validate_soon()
        skipping.order_next(self.loops, whole_epochs=self.epochs >= _SHORT_EPOCHS)

    def run(self, seconds: float) -> Rushed:
        """The `seconds` count from its first step. Running out of memory raises."""
        steps, shortfall, has_failed = self.steps, _TOO_LONG, False
        try:
            steps.advance(self)
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                steps.advance(self)
        except Stopped as stop:
            shortfall = f"it was stopped at {stop.place}, which uses the network or another program"
        except Ended:
            shortfall = ""
        except BadInput as error:
            if limits.is_out_of_memory(error):
                raise
            shortfall, has_failed = f"it failed: {str(error).strip().splitlines()[-1]}", True
        return Rushed(
            nbytes=steps.device.peak_bytes() + self.in_workers * (steps.device.kind == "cpu"),
            shortfall=shortfall,
            needs_every_step=has_failed and bool(self.loops.skipped),
            steps=len(steps.history),
            all_steps=len(steps.history) + self.loops.skipped,
            may_end_sooner=self.loops.may_have_passed_an_exit,
            branches=branches.by_code(with_what_it_uses=True),
        )
