"""A loop in its worker: a user's script, or a factory's call again and again."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from gradclock.results.outcomes import Role
from gradclock.runner.cases import PlannedCase
from gradclock.runner.clock import Laps
from gradclock.runner.loops import garbage, limits, peaks, scripts
from gradclock.runner.loops.factory import FactoryLoop
from gradclock.runner.loops.phases import PhaseTimer
from gradclock.runner.loops.roots import watching_roots
from gradclock.runner.loops.steps import Ended, Step, Steps
from gradclock.runner.ranks import groups
from gradclock.runner.training.follower import Follower
from gradclock.runner.training.leader import Leader
from gradclock.runner.training.messages import Followed, Led, Rushed
from gradclock.runner.training.rush import Rush
from gradclock.runner.workers import requests
from gradclock.torch_ext import private

OnModel = Callable[[int, nn.Module], None]
_FIRST_STEPS = 4  # which may compile or fill caches
LEAST_STEPS = _FIRST_STEPS + 2  # one more to warm up, and one to time


def start(planned: PlannedCase, steps: Steps, sandbox: Path) -> FactoryLoop | None:
    """Make `steps` run the case's target. A script's writes go to the new folder `sandbox`."""
    limits.apply(planned)
    if not planned.target.is_script:
        return FactoryLoop(planned, steps)
    scripts.start(planned, steps, sandbox)
    return None


def follow_thread_variable() -> OnModel:
    """A script may set one before it imports torch, which its worker had done already."""

    def wanted() -> str:
        return os.environ.get("MKL_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")

    before = wanted()

    def follow(number: int, root: nn.Module) -> None:
        if not number and (now := wanted()) != before and now.isdigit():
            torch.set_num_threads(int(now))

    return follow


class _Loop:
    """A target as a loop. This process is that loop's for good."""

    def __init__(self, request: requests.BeginLoop, finds_ends: bool = True) -> None:
        self.target, self.steps = request.planned.target, Steps(finds_ends=finds_ends)
        self.first_calls: list[float] = []  # when each model was first called
        self.factory = start(request.planned, self.steps, request.sandbox)
        self.on_models = [follow_thread_variable()]

    def _on_root(self, number: int, root: nn.Module) -> None:
        self.first_calls.append(time.perf_counter())
        for on_model in self.on_models:
            on_model(number, root)

    def _too_few(self) -> Exception:
        return scripts.too_few(self.target.label, len(self.steps.history), LEAST_STEPS)

    def _begin(self, first_steps: Callable[[], object]) -> requests.Begun:
        try:
            first_steps()
        except Ended:
            if len(self.steps.history) < LEAST_STEPS:
                raise self._too_few() from None
        groups.require_one(self.steps.world, self.target.label)
        self.steps.device.wait()
        now, steps = time.perf_counter(), self.steps
        kind, index = steps.device.kind, steps.device.index
        device = f"{kind}:{index}" if index else kind
        first_s = now - min(self.first_calls, default=now)
        return requests.Begun(
            device,
            torch.get_num_threads(),
            steps.feeding.samples,
            steps.passes,
            steps.feeding.period,
            *steps.iterations.workers,
            first_s,
            steps.device.room(),
            steps.feeding.batch_size,
        )


class Stepping(_Loop):
    """A loop that is timed. A factory's runs with no hook on it."""

    def __init__(self, request: requests.BeginLoop) -> None:
        super().__init__(request, finds_ends=request.planned.target.is_script)
        self.hooks = ExitStack()
        self.young = 0  # collections of garbage, in the steps that were taken
        if self.target.is_script:
            self.hooks.enter_context(self.steps.watching())

    def begin(self) -> requests.Begun:
        count = _FIRST_STEPS if self.target.is_script or self.target.compiles else 1
        if self.factory:
            self.factory.build()
        with watching_roots(self._on_root):
            return self._begin(lambda: [self.steps.advance() for _ in range(count)])

    def _advance(self, count: int, timer: PhaseTimer | None) -> Iterator[tuple[Step, bool]]:
        """Each step until the loop ends, and whether what we had compiled was compiled again."""
        with suppress(Ended):
            for _ in range(count):
                before = self.target.compiles and private.compilations()
                young, step = garbage.young_collections(), self.steps.advance(timer)
                self.young += garbage.young_collections() - young
                yield step, self.target.compiles and private.compilations() > before

    def take(self, count: int, by_phase: bool, lead_in: int = 0) -> requests.Taken:
        """A step that compiles again is part of the cost of compiling."""
        device, timer = self.steps.device, PhaseTimer(self.steps) if by_phase else None
        if device.queues_work:
            laps, taken = Laps(device.wait, device.mark), []
            with timer.timing_transfers() if timer else nullcontext():
                for each in self._advance(lead_in + count, timer):
                    laps.end_one()
                    taken.append(each)
            times = laps.seconds()
        else:
            taken = [*self._advance(lead_in, None), *self._advance(count, timer)]
            times = [step.seconds for step, _ in taken]
        seconds, samples, longest, compiling_s = [], [], [], 0.0
        for number, ((step, has_compiled), lasted) in enumerate(zip(taken, times, strict=True)):
            longest.append(0 if has_compiled else max(lasted, step.seconds))
            if has_compiled:
                compiling_s += lasted
            elif number >= lead_in:
                seconds.append(lasted)
                samples.append(step.number_of("samples"))
        phases = dict(timer.seconds) if timer else {}
        return requests.Taken(seconds, compiling_s, samples, phases, longest)

    def full_collections_s(self) -> float:
        with self.steps.apart():
            return garbage.full_collections_s(self.steps, self.young)

    def reach_peak(self, request: requests.ReachPeak) -> requests.Peaked:
        """A factory's steps are all alike."""
        request = request if self.target.is_script else replace(request, most_steps=0)
        return peaks.reach_peak(self.steps, _FIRST_STEPS, request)


class Checking(_Loop):
    """A loop that leads or follows in the check."""

    def __init__(self, request: requests.BeginCheck) -> None:
        super().__init__(request)
        self.recorder: Leader | Follower
        if request.follows_as:
            is_control = request.follows_as == Role.CONTROL
            self.recorder = Follower(self.steps, request.strictness, is_control)
        else:
            self.recorder = Leader(self.steps, request.strictness, request.setback_at)
        self.on_models.append(self.recorder.note_model)
        self.roots = ExitStack()
        torch.autograd.set_multithreading_enabled(False)  # only this thread can be paused

    def begin(self) -> requests.Begun:
        """Run up to the first update."""
        if self.factory:
            self.factory.build()
        self.roots.enter_context(watching_roots(self._on_root))
        return self._begin(self.recorder.run)

    def _stop_watching(self) -> None:
        """A timed loop watches for new models no longer than this."""
        if len(self.steps.history) >= _FIRST_STEPS:
            self.roots.close()

    def lead(self, request: requests.Lead) -> Led:
        assert isinstance(self.recorder, Leader)
        self._stop_watching()
        led = self.recorder.lead(
            request.file, request.pace, request.seconds, request.most, request.stops
        )
        if led.has_ended and led.steps < LEAST_STEPS:
            raise self._too_few()
        return led

    def follow(self, file: Path) -> Followed:
        assert isinstance(self.recorder, Follower)
        self._stop_watching()
        return self.recorder.follow(file)


def rush(request: requests.RushToEnd) -> Rushed:
    steps = Steps()
    start(request.planned, steps, request.sandbox)
    return Rush(steps, request.pace).run(request.seconds)
