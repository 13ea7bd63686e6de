"""Gathering the evidence from a loop. Each probe has its own step, so none slows another."""

import gc
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean, median
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradclock import host, quantities
from gradclock.errors import BadInput, Moved
from gradclock.profiler import occasional, pace, unsynchronised
from gradclock.profiler.anomaly import AnomalySwitch
from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.evidence import Evidence
from gradclock.profiler.following import Following
from gradclock.profiler.operators import Recorder, Stopwatch
from gradclock.profiler.parts import Makers, follow_workers, loader_part, optimizer_part
from gradclock.profiler.readers import Readers
from gradclock.profiler.rounds import Rounds
from gradclock.profiler.timeline import Timeline, medians
from gradclock.profiler.traces import live
from gradclock.profiler.traces.activity import Activity, Pace
from gradclock.runner.loops.factory import FactoryLoop
from gradclock.runner.loops.steps import Ended, Listener, Step, Steps, alive, gradient_reads
from gradclock.torch_ext import batch, private

Seen = TypeVar("Seen")
LEAST_STEPS = 3  # one to warm up, one to time the lines, and one to record the operators
_TRIES = 4  # for a step like the others
_WARM, _TIMING, _IN_A_ROW = 2, 4, 10  # each takes up to so many times the setting `seconds`
_ENOUGH_S = 18.0
_MOST_IN_A_ROW = 250
_LEAST_TRACED, _MOST_TRACED = 3, 50_000  # steps, and operators
_MOST_TO_RETIME = 20_000  # more operators than this even out their own noise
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
NO_KERNELS = (
    "Our profiler timed no kernel, as happens where the device has none, the loop runs its own, or "
    "it has few steps. So each line waited for the device, and what hides behind what is a guess."
)


class Observer:
    """It takes the steps in order of their worth, as a script may end at any one.

    `default` has the time of no other line. With `is_disposable`, the loop runs only for our sake,
    so looking at it may change its results.
    """

    def __init__(
        self, steps: Steps, default: Site, seconds: float = 0.5, is_disposable: bool = False
    ) -> None:
        self.steps, self.default, self.seconds = steps, default, seconds
        self.is_disposable = is_disposable
        self.factory: FactoryLoop | None = None  # if the loop is one
        self.makers, self.readers, self.anomaly = Makers(), Readers(), AnomalySwitch()
        self.evidence = Evidence(quantities.named("step"))
        self.warnings: list[str] = []
        self.modules: dict[int, Site] = {}
        self.plain_s: list[float] = []
        self.without_anomaly_s: list[float] = []
        self.passes: list[dict[Spot, float]] = []
        self.in_a_row: list[dict[Spot, float]] = []
        self.misread: list[unsynchronised.Misreading] = []
        self.pace: Pace | None = None
        self.loader: object = None
        self.loader_name = ""
        self.has_host_batches = False
        self.began = time.monotonic()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around all of the loop that is to be seen, from before its models are built."""
        with (
            self.makers.watching(),
            gradient_reads(self.readers.note),
            self.anomaly.watching(),
            self.steps.watching(),
        ):
            yield

    @contextmanager
    def _optional(self, cause: str) -> Iterator[None]:
        try:
            yield
        except Moved as error:
            self.warnings.append(f"{cause} was not looked for. {error}")

    def _has_time(self) -> bool:
        return time.monotonic() - self.began + 3 * self.steps.history[-1].seconds < _ENOUGH_S

    def _usual(self, take: Callable[[], tuple[Step, Seen]]) -> Seen:
        for _ in range(_TRIES):
            step, seen = take()
            if self.steps.is_usual(step) or not self._has_time():
                break
        return seen

    def _plain(self) -> tuple[Step, float]:
        """A step by itself, with all the device's work for it."""
        wait, now = self.steps.device.wait, self.steps.now
        wait()
        step, ended = self.steps.advance(), now()
        wait()
        return step, step.seconds + (now() - ended if self.evidence.on_gpu else 0)

    def _timeline(self, waits: bool) -> Timeline:
        """If it `waits`, each line has the time of its own work on the device."""
        wait = self.steps.device.wait if waits and self.evidence.on_gpu else None
        return Timeline(self.modules, self.default, wait)

    def _follow(self, timeline: Timeline) -> tuple[Step, Following]:
        following = Following(timeline, self.makers, self.steps)
        step = self._advance(following)
        self.evidence.saves |= following.saves
        return step, following

    def _advance(self, listener: Listener) -> Step:
        with torch.autograd.set_multithreading_enabled(False):  # a trace sees one thread
            return self.steps.advance(listener)

    def _name_modules(self) -> None:
        """Give each module its name within its model, and the line that built it."""
        modules = [module for module in alive(nn.Module) if hasattr(module, "training")]
        children = {id(child) for module in modules for child in module.children()}
        roots = [("", module) for module in modules if id(module) not in children]
        if self.factory:
            work = self.factory.built.work
            own = [("", work.model), ("loss", work.loss_fn)]
            roots[:0] = [(name, root) for name, root in own if isinstance(root, nn.Module)]
        for prefix, root in roots:
            for name, module in root.named_modules(prefix=prefix):
                self.modules.setdefault(id(module), self.makers.site(module, self.default, name))
                if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                    self.evidence.embeddings.add(name)

    def _time_lines(self) -> None:
        seen = self.evidence
        following = self._usual(lambda: self._follow(self._timeline(waits=True)))
        timeline, seen.compiled = following.timeline, following.ran_compiled
        self.passes.append(timeline.seconds(median(self.plain_s) if self.plain_s else None))
        seen.graph_sizes.append(timeline.graph_size)
        seen.old_nodes = dict(timeline.old_nodes)

    def _time_more_lines(self) -> None:
        end = time.monotonic() + _TIMING * self.seconds
        while len(self.passes) < (16 if time.monotonic() < end else 4 if self._has_time() else 2):
            self.plain_s.append(self._usual(self._plain))
            self._time_lines()
            if self.evidence.anomaly_mode:
                with self.anomaly.held_off():
                    self.without_anomaly_s.append(self._usual(self._plain))

    def _time_on_one_thread(self) -> None:
        """Every parallel operator waits for its last thread, which would pass for a slow kernel."""
        torch.set_num_threads(1)
        self.plain_s = [self._usual(self._plain)]
        earlier, self.passes, self.without_anomaly_s = self.passes, [], []
        try:
            self._time_more_lines()
            self.warnings.append(ONE_THREAD)
        finally:
            self.passes = self.passes or earlier

    def _record_once(self) -> tuple[Step, tuple[Recorder, Following]]:
        wait = self.steps.device.wait

        def is_read(leaf: Tensor) -> bool:
            return following.is_aimed or self.readers.is_read(leaf)

        def on_batch(item: Any) -> None:
            following.batches.append(item)
            recorder.note_new(item)

        recorder = Recorder(self.modules, self.default, wait, is_read)
        following = Following(recorder.timeline, self.makers, self.steps)
        following.on_batch = on_batch
        with self.anomaly.held_off(), recorder.watching():
            step = self._advance(following)
        recorder.retime([])
        return step, (recorder, following)

    def record(self) -> Recorder:
        """Record each operator of a step, and describe the loader and the optimizer."""
        self.readers.close()
        recorder, following = self._usual(self._record_once)
        seen, homes = self.evidence, following.homes
        seen.trace = seen.plain = recorder.trace()
        for op in seen.trace.ops:
            seen.op_seconds[op.site, op.name] = (
                seen.op_seconds.get((op.site, op.name), 0) + op.seconds
            )
            made = (x.nbytes for x in op.outputs if all(x.storage != y.storage for y in op.inputs))
            seen.allocated[op.spot] = seen.allocated.get(op.spot, 0) + sum(made)
        self.loader, self.loader_name = following.loader, following.loader_name
        self.has_host_batches = any(tensor.is_cpu for tensor in batch.tensors(following.batches))
        ours = self.factory.our_phases() if self.factory else set()
        if "data" in homes.keys() - ours:
            seen.loader = loader_part(self.loader, homes["data"], following.batches)
        if "optimizer" in homes.keys() - ours:
            seen.optimizer = optimizer_part(self.steps.optimizers, homes["optimizer"])
        return recorder

    def _retime(self, recorder: Recorder) -> None:
        watches = [Stopwatch(self.steps.device.wait) for _ in range(2)]
        for watch in watches:
            with self.anomaly.held_off(), watch:
                self._advance(Listener())
        recorder.retime(watches)

    def _trace(self, most: int) -> Activity | None:
        """Up to so many steps in a row under the profiler, unless the loop runs one of its own."""
        seen, device, taken = self.evidence, self.steps.device, dict[Timeline, Step]()
        if private.is_profiling():
            return None
        with tempfile.TemporaryDirectory() as folder:
            with device.traced(path := Path(folder, "trace.json")), suppress(Ended):
                for timeline in self._in_a_row(waits=False, least=_LEAST_TRACED, most=most):
                    taken[timeline] = self.steps.history[-1]
                device.wait()
            timelines = list(taken)
            unusual = {timeline for timeline in taken if not self.steps.is_usual(taken[timeline])}
            try:
                activity = live.followed(path, timelines, unusual, seen.saves) if taken else None
            except BadInput:  # torch can write a trace that is not JSON
                return None
        if activity:
            live.charge(seen, activity)
            seen.graph_sizes += [timeline.graph_size for timeline in timelines]
            seen.old_nodes = dict(timelines[-1].old_nodes)
        return activity

    def _time_kernels(self, true: Pace) -> None:
        """A profiler may slow all later steps, so the `true` pace is from before it."""
        seen = self.evidence
        most = _MOST_TRACED // max(len(seen.trace.ops), _MOST_TRACED // _MOST_IN_A_ROW)
        activity = self._trace(max(_LEAST_TRACED, most))
        if activity and activity.launches.any():
            if seen.loader:
                true = pace.once_drained(self.steps, true, self._has_time)
            seen.activity = activity.as_untraced(true)

    def _count_compilations(self) -> None:
        """A second compilation is usual, so the steps that count come after the warm-up."""
        for _ in range(2):
            before, step = private.compilations(), self.steps.advance()
            if private.compilations() > before:
                self.evidence.recompiling_s.append(step.seconds)

    def find_vmap_fallbacks(self) -> None:
        """Note each operator that `vmap` runs once for each sample."""
        timeline, found = Timeline(self.modules, self.default), set()

        def note(message: Any, *_: Any, **__: Any) -> None:
            if operator := re.search(r"batching rule for (\S+?)\.?\s", str(message)):
                found.add((timeline.site, operator[1]))

        private.warn_of_vmap_fallbacks(True)
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = note
            self._follow(timeline)
        step = Evidence(self.evidence.goal, cost=timeline.seconds())
        self.evidence.vmap_fallbacks = {(s, op): step.share_of([s]) for s, op in found}

    def _in_a_row(
        self, waits: bool, least: int = 0, most: int = _MOST_IN_A_ROW
    ) -> Iterator[Timeline]:
        """The collector runs between the steps, lest our own garbage pass for the loop's work."""
        end, collects = time.monotonic() + _IN_A_ROW * self.seconds, gc.isenabled()
        gc.disable()
        try:
            for count in range(most):
                if count >= least and not (self._has_time() and time.monotonic() < end):
                    return
                yield self._follow(self._timeline(waits))[1].timeline
                gc.collect(1)
        finally:
            if collects:
                gc.enable()

    def warm_up(self) -> None:
        """Stop early if the steps are slow, or if they are so quick that they may be few."""
        self.steps.advance()
        end = time.monotonic() + (0 if self.steps.device.queues_work else _WARM * self.seconds)
        while len(self.steps.history) < 3 or (
            len(self.steps.history) < 6 and time.monotonic() < end
        ):
            self.steps.advance()
        last = self.steps.history[-1]
        if self.steps.is_usual(last) and not self.steps.device.queues_work:
            self.plain_s.append(last.seconds)

    def describe(self) -> None:
        """After the first step: note the device, the quantity and the modules."""
        seen, device = self.evidence, self.steps.device
        seen.on_gpu, seen.anomaly_mode = device.queues_work, self.anomaly.is_used
        if self.factory:
            seen.goal, seen.can_capture = self.factory.built.goal, device.captures
        self._name_modules()

    def _gather(self) -> None:
        seen, self.began = self.evidence, time.monotonic()
        self.describe()
        self._time_lines()
        recorder = None
        if seen.compiled:  # under a recorder it runs uncompiled, and rounds otherwise
            self.warnings.append(COMPILED)
            with self._optional("Recompilation"):
                self._count_compilations()
        else:
            recorder = self.record()
        if seen.on_gpu:
            self.pace = pace.measure(self.steps)
        else:
            self.plain_s.append(self._usual(self._plain))
        if self.pace and self.steps.device.profiles_kernels:
            self._time_kernels(self.pace)
        elif self.factory:  # for the copies that a CPU's kernels hide
            self._trace(1)
        cores = host.core_times(os.getpid())
        if not seen.has_kernels:
            self._time_more_lines()
        if host.was_crowded(os.getpid(), cores) and not seen.has_kernels:
            if self.is_disposable and torch.get_num_threads() > 1 and recorder and not seen.on_gpu:
                self._time_on_one_thread()
            else:
                self.warnings.append(CROWDED)
        if recorder and self._has_time() and len(recorder.ops) < _MOST_TO_RETIME:
            self._retime(recorder)
        if seen.on_gpu:
            self.misread = unsynchronised.misreadings(self.steps)
        for timeline in () if seen.has_kernels else self._in_a_row(waits=True):
            self.in_a_row.append(timeline.seconds())
        if self.is_disposable:
            self._gather_the_rest()

    def _gather_the_rest(self) -> None:
        """What would disturb a loop that is still of use."""
        seen = self.evidence
        with self._optional("A loop inside vmap"):
            self.find_vmap_fallbacks()
        if seen.compiled:
            self.record()
        if self.factory and self.factory.use_plain_backward():
            seen.plain = self._record_once()[1][0].trace()

    def gather(self) -> bool:
        """After at least one step. Returns whether the loop went on for long enough."""
        with suppress(Ended):
            self._gather()
        seen, passes = self.evidence, self.passes[1:] or self.passes
        seen.wall = medians(passes)
        if activity := seen.activity:
            seen.wall = activity.by_spot(activity.queued + activity.idle)
        elif seen.on_gpu:
            self.warnings.append(NO_KERNELS)
            if self.pace and not seen.compiled:
                seen.wall = pace.without_hidden(seen, self.pace)
        occasional.add(seen, self.in_a_row)
        seen.cost = activity.by_spot(activity.queued) if activity else seen.wall
        seen.anomaly_site = Site(*self.anomaly.line, "") if self.anomaly.line else None
        if self.without_anomaly_s:
            seen.anomaly_seconds = median(self.plain_s), median(self.without_anomaly_s)
        if self.is_disposable and seen.loader and seen.loader.workers:
            follow_workers(seen, self.loader, Rounds({}, self.default, ()), seen.loader.site)
        if len(passes) < 3 and self.steps.ended and not activity:
            self.warnings.append(
                f"The loop ended after {len(self.steps.history)} steps, so the lines were timed in "
                f"only {len(passes)}. About 20 steps give steadier times."
            )
        if validation_s := fmean([step.validation_s for step in self.steps.history] or [0]):
            whole_s = validation_s + sum(seen.wall.values())
            self.warnings.append(
                f"{validation_s * 1e3:,.1f} ms a step, between eval() and train(), was taken for "
                f"validation and left out. That is {validation_s / whole_s:.0%} of the loop's time."
            )
        return bool(passes and (seen.trace.ops or seen.compiled))
