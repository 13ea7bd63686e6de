"""A loop in its worker: a user's script, or a factory's call again and again."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from gradclock import torch_private
from gradclock.built import BuiltCase
from gradclock.core.cases import PlannedCase
from gradclock.core.outcomes import Role
from gradclock.core.training import Followed, Led
from gradclock.verify.training.follower import Follower
from gradclock.verify.training.leader import Leader
from gradclock.workers import requests
from gradclock.workloads import edits, scripts
from gradclock.workloads.roots import watching_roots
from gradclock.workloads.steps import Ended, Steps

_FIRST_STEPS = 4  # which may compile or fill caches
LEAST_STEPS = _FIRST_STEPS + 2  # one more to warm up, and one to time


def start(planned: PlannedCase, steps: Steps, sandbox: Path) -> None:
    """Make `steps` run the case's loop. A script's writes go to the new folder `sandbox`."""
    if planned.source.argv is not None:
        scripts.start(planned.source, steps, sandbox, planned.seed)
        return

    def train() -> Exception:
        try:
            built = BuiltCase(planned).start()
            while True:
                built()
        except Exception as error:
            return error

    steps.run(train)


def follow_thread_variable() -> edits.OnRoot:
    """A script may set it before it imports torch, which its worker had done already."""
    before = os.environ.get("OMP_NUM_THREADS")

    def follow(number: int, root: nn.Module) -> None:
        if (
            not number
            and (now := os.environ.get("OMP_NUM_THREADS", "")) != before
            and now.isdigit()
        ):
            torch.set_num_threads(int(now))

    return follow


class _Loop:
    """A loop with `tune`'s changes made to it. This process is that loop's for good."""

    def __init__(self, request: requests.BeginLoop) -> None:
        self.request, self.steps, self.stack = request, Steps(), ExitStack()
        self.first_calls: list[float] = []  # when each model was first called
        start(request.planned, self.steps, request.sandbox)
        self.changes = [follow_thread_variable(), edits.apply(request.edits)]

    def _on_root(self, number: int, root: nn.Module) -> None:
        self.first_calls.append(time.perf_counter())
        for change in self.changes:
            change(number, root)

    def _too_few(self) -> Exception:
        label = self.request.planned.source.label
        return scripts.too_few(label, len(self.steps.history), LEAST_STEPS)

    def _begin(self, first_steps: Callable[[], object]) -> requests.Begun:
        try:
            first_steps()
        except Ended:
            if len(self.steps.history) < LEAST_STEPS:
                raise self._too_few() from None
        now, steps = time.perf_counter(), self.steps
        device = steps.device.kind + f":{steps.device.index}" * bool(steps.device.index)
        first_s = now - min(self.first_calls, default=now)
        return requests.Begun(device, torch.get_num_threads(), steps.samples, first_s)


class Stepping(_Loop):
    """A loop that is timed."""

    def begin(self) -> requests.Begun:
        self.stack.enter_context(self.steps.watching())
        with watching_roots(self._on_root):
            return self._begin(lambda: [self.steps.advance() for _ in range(_FIRST_STEPS)])

    def take(self, count: int) -> requests.Taken:
        """Where we had it compiled, a step that compiles again is part of that cost."""
        is_ours = any(edit[0] == "compiled" for edit in self.request.edits)
        seconds, compiling_s = [], 0.0
        for _ in range(count):
            before = is_ours and torch_private.compilations()
            try:
                step = self.steps.advance()
            except Ended:
                break
            if is_ours and torch_private.compilations() > before:
                compiling_s += step.seconds + step.validation_s
            else:
                seconds.append(step.seconds + step.validation_s)
        return requests.Taken(seconds, compiling_s)


class Checking(_Loop):
    """A loop that leads or follows in the check."""

    def __init__(self, request: requests.BeginCheck) -> None:
        super().__init__(request)
        self.recorder: Leader | Follower
        if request.follows_as:
            is_control = request.follows_as == Role.CONTROL
            self.recorder = Follower(self.steps, request.strictness, is_control)
        else:
            self.recorder = Leader(self.steps, request.strictness)
        self.changes.append(self.recorder.note_model)
        self.roots = ExitStack()

    def begin(self) -> requests.Begun:
        """Run up to the first update."""
        self.roots.enter_context(watching_roots(self._on_root))
        return self._begin(self.recorder.run)

    def _stop_changing(self) -> None:
        """Only the models that a timed loop would have changed are changed."""
        if len(self.steps.history) >= _FIRST_STEPS:
            self.roots.close()

    def lead(self, request: requests.Lead) -> Led:
        assert isinstance(self.recorder, Leader)
        self._stop_changing()
        led = self.recorder.lead(
            request.file, request.pace, request.seconds, request.most, request.stops
        )
        if led.has_ended and led.steps < LEAST_STEPS:
            raise self._too_few()
        return led

    def follow(self, file: Path) -> Followed:
        assert isinstance(self.recorder, Follower)
        self._stop_changing()
        return self.recorder.follow(file)
