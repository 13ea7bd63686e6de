"""Running the passes that gather the evidence. Each observer has a pass, so none slows another."""

import os
import re
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.utils.data import DataLoader

from gradclock import host, quantities, torch_private
from gradclock.built import BuiltCase
from gradclock.core.cases import PlannedCase
from gradclock.core.charges import Site
from gradclock.diagnose.evidence import Evidence, Spot, Trace
from gradclock.diagnose.operators import Recorder, Stopwatch
from gradclock.diagnose.parts import (
    Makers,
    follow_workers,
    loader_part,
    loader_trials,
    optimizer_part,
)
from gradclock.diagnose.rounds import Rounds
from gradclock.diagnose.timeline import Timeline, medians
from gradclock.errors import Moved
from gradclock.heartbeat import beat
from gradclock.measure.clock import Clock
from gradclock.methods.reverse import Backward
from gradclock.methods.training import Trainer
from gradclock.verify.independence import require_independent
from gradclock.workloads import batch
from gradclock.workloads.frames import first_line
from gradclock.workloads.importing import find_factory
from gradclock.workloads.step_fixes import held_by

_PRODUCTS = {f"aten::{name}" for name in ("mm", "bmm", "addmm", "baddbmm", "convolution")}
CROWDED = (
    "It had to fight for cores, which can make any operator look slow. Stop other work, and run "
    "it again."
)
ONE_THREAD = (
    "Its threads had to fight for cores, so the lines were timed on one thread. Stop other work "
    "to time them on all."
)
COMPILED = (
    "torch.compile runs kernels of its own, so no operator was held to its floor. "
    "Explain the model without it to see those."
)
_TIMING_S = 2.0
_MOST_TO_RETIME = 20_000  # more operators than this even out their own noise


class Observer:
    def __init__(self, planned: PlannedCase) -> None:
        followed = quantities.kind(planned.case.quantity).explained_as or planned.case.quantity
        self.makers = makers = Makers()
        self.compiled_before = 0
        with suppress(Moved):  # `_watch_compiler` says so
            self.compiled_before = torch_private.compilations()
        with makers.watching():
            self.built = built = BuiltCase(planned.changed(quantity=followed))
            if built.goal.per_sample:
                require_independent(built.problem, *built.problem.data)
            self.method = built.start().inner
        self.clock = Clock(built.device.wait)
        self.default = Site(*(first_line(find_factory(planned.source)) or ("", 0)), "")
        self.warnings: list[str] = []
        named = list(built.work.model.named_modules())
        self.modules = {
            id(module): makers.site(module, self.default, name)
            for name, module in [*named, ("loss", built.work.loss_fn)]
        }
        self.homes: dict[str, Site] = {}  # by phase: the line that has torch's own time in it
        self.trainer = trainer = self.method if isinstance(self.method, Trainer) else None
        if trainer:
            self.homes["data"] = makers.site(trainer.source, self.default)
            self.homes["optimizer"] = makers.site(trainer.optimizer, self.default)
        self.evidence = Evidence(
            built.goal,
            on_gpu=built.device.queues_work,
            can_capture=built.device.captures,
            embeddings={n for n, m in named if isinstance(m, nn.Embedding | nn.EmbeddingBag)},
            anomaly_mode=built.switches.anomaly_mode,
        )

    def _pass(self, timeline: Timeline | None = None) -> Timeline:
        beat()
        problem, work = self.built.problem, self.built.work
        timeline = timeline or Timeline(self.modules, self.default)
        loss, has_phases = problem.loss, self.method.has_phases

        def end(phase: str) -> None:
            self.clock.wait()
            timeline.end(phase, self.homes.get(phase))

        def watched(forward: Any, *data: Any) -> torch.Tensor:
            if has_phases:
                return timeline.watch_backward(forward(*data))
            end("backward")  # a per-sample method's time outside the forward pass
            value = timeline.watch_backward(forward(*data), releases=True)
            end("forward")
            return value

        def call() -> None:
            if has_phases:
                for phase in self.method.phases(work.inputs, work.targets):
                    end(phase)
            else:
                self.method(work.inputs, work.targets)
                end("backward")

        vars(problem).update(loss=partial(watched, loss), root=watched)
        try:
            with torch.autograd.set_multithreading_enabled(False):  # a trace sees one thread
                return timeline.run(call)
        finally:
            del vars(problem)["loss"], vars(problem)["root"]

    def _plain_call(self) -> float:
        beat(compiling=True)  # the model may compile itself
        work = self.built.work
        return self.clock.block(lambda: self.method(work.inputs, work.targets))

    @contextmanager
    def _optional(self, cause: str) -> Iterator[None]:
        try:
            yield
        except Moved as error:
            self.warnings.append(f"{cause} was not looked for. {error}")

    def _watch_compiler(self) -> None:
        """A second compilation is usual; a third is a habit."""
        self.evidence.compiled = torch_private.compilations() > self.compiled_before
        if self.evidence.compiled:
            self.warnings.append(COMPILED)
        for call in range(3 * self.evidence.compiled):
            before, seconds = torch_private.compilations(), self._plain_call()
            if call and torch_private.compilations() > before:
                self.evidence.recompiling_s.append(seconds)

    def _time(self) -> bool:
        """Returns whether it had to fight for cores."""
        passes: list[dict[Spot, float]] = []
        self.evidence.graph_sizes = []
        waits = self.evidence.on_gpu and not self.evidence.has_kernels
        if waits:
            self.warnings.append(
                "The device's profiler timed no kernel, so each line waited for the device and is "
                "charged its wall time."
            )
        end, cores = time.monotonic() + _TIMING_S, host.core_times(os.getpid())
        while len(passes) < 3 or (len(passes) < 15 and time.monotonic() < end):
            timeline = Timeline(self.modules, self.default, self.clock.wait if waits else None)
            untraced_s, _ = self._plain_call(), self._pass(timeline)
            passes.append(timeline.seconds(untraced_s))
            self.evidence.graph_sizes.append(timeline.graph_size)
            self.evidence.old_nodes = dict(timeline.old_nodes)
        self.evidence.wall = medians(passes)
        self.evidence.cost = self.evidence.cost or self.evidence.wall
        return host.was_crowded(os.getpid(), cores)

    def _profile(self) -> None:
        with self.built.device.profiled() as events:
            timeline = self._pass()
        charge(self.evidence, events, timeline.spot_at)

    def _reader(self) -> Callable[[torch.Tensor], bool]:
        """Whether anything reads a leaf's gradient."""
        if not self.method.has_phases:
            return lambda leaf: True
        if self.built.goal.of_inputs:
            return lambda leaf: not isinstance(leaf, nn.Parameter)
        read = self.built.problem.trainable().values()
        return set(held_by(self.trainer.optimizer) if self.trainer else read).__contains__

    def _record(self, again: int = 0) -> Trace:
        """An operator's time is the median of this pass and `again` more, if they run the same."""
        wait = self.clock.wait
        recorder = Recorder(self.modules, self.default, wait, self._reader())
        # Anomaly mode's own search for NaN would pass for the model's work.
        with torch.autograd.set_detect_anomaly(False):
            with recorder.watching():
                self._pass(recorder.timeline)
            watches = [
                Stopwatch(wait) for _ in range(again * (len(recorder.ops) < _MOST_TO_RETIME))
            ]
            for watch in watches:
                with watch:
                    self._pass()
        recorder.retime(watches)
        return recorder.trace()

    def _record_plainly(self) -> Trace:
        """Plain backward, on as many samples as the method takes at a time."""
        work = self.built.work
        if self.built.planned.method.base == "loop":
            data = work.inputs, work.targets
            work.inputs, work.targets = batch.take(data, slice(1), batch.batch_size(*data))
        self.method = Backward(self.built.problem)
        return self._record()

    def _describe_parts(self, trainer: Trainer) -> None:
        work, seen = self.built.work, self.evidence
        if work.loader and not trainer.resident:
            spare = host.usable_cores() - self.built.planned.case.threads
            trials, data = loader_trials(trainer.source, spare), self.built.problem.data
            seen.loader = loader_part(trainer.source, self.homes["data"], data, trials)
            if seen.loader.workers:
                rounds = Rounds({}, self.default, ())
                follow_workers(seen, cast(DataLoader, trainer.source), rounds, self.homes["data"])
        if work.optimizer:
            seen.optimizer = optimizer_part([trainer.optimizer], self.homes["optimizer"])

    def find_vmap_fallbacks(self) -> None:
        timeline = Timeline(self.modules, self.default)
        seen = set()

        def note(message: Any, *_: Any, **__: Any) -> None:
            if found := re.search(r"batching rule for (\S+?)\.?\s", str(message)):
                seen.add((timeline.site, found[1]))

        torch_private.warn_of_vmap_fallbacks(True)
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = note
            self._pass(timeline)
        seconds = Evidence(self.built.goal, cost=timeline.seconds())
        self.evidence.vmap_fallbacks = {(s, op): seconds.share_of([s]) for s, op in seen}

    def trace_only(self, again: int = 0) -> Evidence:
        seen = self.evidence
        seen.trace = self._record(again)
        seen.plain = seen.trace if self.method.has_phases else self._record_plainly()
        if self.trainer:
            self._describe_parts(self.trainer)
        return seen

    def observe(self) -> Evidence:
        self._plain_call()
        with self._optional("Recompilation"):
            self._watch_compiler()
        self._profile()
        seen, is_crowded = self.evidence, self._time()
        if is_crowded and torch.get_num_threads() > 1 and not (seen.on_gpu or seen.compiled):
            # Every parallel operator waits for its last thread, which would pass for a slow kernel.
            torch.set_num_threads(1)
            self._profile()
            self._time()
            self.warnings.append(ONE_THREAD)
        elif is_crowded:
            self.warnings.append(CROWDED)
        with self._optional("A loop inside vmap"):
            self.find_vmap_fallbacks()
        return self.trace_only(again=2)


def charge(
    evidence: Evidence, events: list[torch_private.Event], spot_at: Callable[[int], Spot | None]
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
