"""A loop in its worker: a user's script, or a factory's call again and again."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from gradclock import torch_private
from gradclock.built import BuiltCase
from gradclock.core.cases import PlannedCase
from gradclock.core.outcomes import Likeness
from gradclock.verify import training
from gradclock.workers import requests
from gradclock.workloads import edits, scripts
from gradclock.workloads.roots import watching_roots
from gradclock.workloads.steps import Ended, Steps

LEAST_STEPS = training.STEPS + 3  # the checked ones and one more, one to warm up, and one to time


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


class Stepping:
    def __init__(self, request: requests.BeginLoop) -> None:
        self.request, self.steps, self.stack = request, Steps(), ExitStack()
        self.file = request.scratch / "first-steps.pt"

    def begin(self) -> requests.Begun:
        request, steps, began = self.request, self.steps, list[float]()
        start(request.planned, steps, request.scratch / str(os.getpid()))
        changes = follow_thread_variable(), edits.apply(request.edits)

        def on_root(number: int, root: nn.Module) -> None:
            began.append(time.perf_counter())
            for change in changes:
                change(number, root)

        self.stack.enter_context(steps.watching())
        try:
            with watching_roots(on_root):
                self.record = training.record(steps)
            first_s = time.perf_counter() - min(began, default=time.perf_counter())
            step = steps.advance()
        except Ended:
            label = request.planned.source.label
            raise scripts.too_few(label, len(steps.history), LEAST_STEPS) from None
        if request.leads:
            torch.save(self.record, self.file)
        device = steps.device.kind + f":{steps.device.index}" * bool(steps.device.index)
        samples = dict(step.shape).get("samples", 0)
        threads = torch.get_num_threads()
        return requests.Begun(device, threads, samples, first_s, step.seconds, [])

    def likeness(self) -> Likeness:
        return training.likeness(self.record, torch.load(self.file, weights_only=False))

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
                compiling_s += step.seconds
            else:
                seconds.append(step.seconds)
        return requests.Taken(seconds, compiling_s, bool(self.steps.ended))
