"""Gathering the evidence from a loop: which probes to take, and what they add up to."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import median

import torch

from gradclock import host
from gradclock.errors import BadInput, Moved
from gradclock.profiler import pace, unsynchronised, words
from gradclock.profiler.charges import Site
from gradclock.profiler.evidence import VALIDATION, Occasion
from gradclock.profiler.memory import unkept
from gradclock.profiler.parts import (
    follow_workers,
    gives_the_same_again,
)
from gradclock.profiler.probes import IN_A_ROW, MOST_IN_A_ROW, Probes
from gradclock.profiler.ranks import view
from gradclock.profiler.rounds import Rounds
from gradclock.profiler.traces import live
from gradclock.profiler.tracing_cost import TracingCost
from gradclock.profiler.whole_loop import WholeLoop
from gradclock.runner.loops import limits
from gradclock.runner.loops.steps import Ended, Steps

LEAST_STEPS = 3  # one to warm up, one to time the lines, and one to record the operators
_WARM, _MEETING, _WAITING = 2, 2, 4  # each takes up to so many times the setting `seconds`
_MOST_PASSES, _TRACED_TOGETHER = 16, 8
_MOST_OF_A_SCRIPT = 5000  # steps
_MOST_FOR_A_VALIDATION_S = 2.0  # after which its loader is cut short
_WORTH_A_WORD = 0.05  # of the time
_MOST_TO_RETIME = 20_000  # more operators than this even out their own noise
CROWDED = (
    "It had to fight for cores, which can make any operator look slow. Stop other work, and run "
    "it again."
)
CROWDED_RANKS = (
    "Its ranks had to fight for cores, which can make any operator look slow. Their exchanges have "
    "threads of their own, so leave a core free for each rank."
)
COMPILED = (
    "torch.compile runs kernels of its own, so no operator was held to its floor. "
    "Explain the model without it to see those."
)
CUT_FAILED = (
    "The script failed after we had cut a loader short to reach the end of an epoch or of a "
    "validation. What it does from there on is not in these shares."
)
NO_KERNELS = (
    "Our profiler timed no kernel, as happens where the device has none, the loop runs its own, or "
    "it has few steps. So each line waited for the device, and what hides behind what is a guess."
)


class Observer(Probes):
    """It takes the probes in order of their worth, as a script may end at any step."""

    def __init__(
        self, steps: Steps, default: Site, seconds: float = 0.5, is_disposable: bool = False
    ) -> None:
        super().__init__(steps, default, seconds, is_disposable)
        self.whole = WholeLoop(self, self.memory, records=False)
        self.meetings = view.Meetings(steps)

    @contextmanager
    def _optional(self, cause: str) -> Iterator[None]:
        try:
            yield
        except Moved as error:
            self.warnings.append(f"{cause} was not looked for. {error}")

    def warm_up(self) -> None:
        """Stop early if the steps are slow, or if they are so quick that they may be few."""
        with self.steps.apart():
            self._warm_up()

    def _warm_up(self) -> None:
        self.steps.advance()
        end = time.monotonic() + (0 if self.steps.device.queues_work else _WARM * self.seconds)
        faults, first = host.page_faults(), len(self.steps.history)
        while len(self.steps.history) < 3 or (
            len(self.steps.history) < 6 and time.monotonic() < end
        ):
            self.meetings.step()
        if spent_s := sum(step.seconds for step in self.steps.history[first:]):
            self.evidence.page_faults = (host.page_faults() - faults) / spent_s
        last = self.steps.history[-1]
        if self.steps.is_usual(last) and not (
            self.steps.device.queues_work or self.waits_for_workers
        ):
            self.plain_s.append(last.seconds - last.blocked)

    def _meet(self, seconds: float) -> None:
        """Plain steps that all ranks take side by side."""
        if self.steps.world.size > 1:
            with self.steps.apart():
                self.meetings.take(seconds)

    def _gather(self) -> None:
        if not self.meetings.found:  # as a short loop may have ended by the next time
            self._meet(0)
        with self.steps.apart():
            is_recorded = self._probe()
        with self.steps.apart():  # so that all ranks watch the same steps
            self._watch_in_a_row(records=is_recorded and not self.evidence.on_gpu)
            self.memory.look(now=True)
            if not self.evidence.has_kernels:
                self.time_more_lines(_MOST_PASSES)
                self.memory.look(now=True)
        self._meet(_MEETING * self.seconds)
        if self.evidence.has_kernels and self.steps.world.size > 1:
            with self.steps.apart():
                if activity := self.trace(_TRACED_TOGETHER):
                    self.meetings.enter_activity(activity)
        if self.is_disposable and self.factory:
            self._gather_the_rest()
        elif self.is_disposable:  # a library may leave its validation out of a short epoch
            self.whole.reach_epochs(unless=3 if self.later and self.later.has_own_loop else 1)
        with self.steps.apart():
            if self.is_disposable and self.has_time():
                self.memory.unkept_rate = unkept.rate_in_every_step(self.memory)

    def _probe(self) -> bool:
        """Returns whether a step's operators were recorded."""
        seen, self.began = self.evidence, time.monotonic()
        cores = host.core_times(os.getpid())
        self.describe()
        self.time_lines()
        recorder = None
        if seen.compiled:  # under a recorder it runs uncompiled, and rounds otherwise
            self.warnings.append(COMPILED)
            with self._optional("Recompilation"):
                self.count_compilations()
        else:
            recorder = self.record()
            self.track_memory()
        if seen.on_gpu:
            self.pace = pace.measure(self.steps)
        else:
            self.plain_s.append(self.usual(self.plain))
        if self.pace and self.steps.device.profiles_kernels:
            self.time_kernels(self.pace)
        elif self.factory:  # for the copies that a CPU's kernels hide
            self.trace(1)
        if not seen.has_kernels:
            self.time_more_lines()
            if host.was_crowded(os.getpid(), cores):
                self._make_room(can_retime=bool(recorder) and not seen.on_gpu)
        self.memory.look(now=True)
        if recorder and self.has_time() and len(recorder.ops) < _MOST_TO_RETIME:
            self.retime(recorder)
            self.find_callees()
        if seen.on_gpu:
            self.misread = unsynchronised.misreadings(self.steps)
        if self.waits_for_workers and self.has_time():
            seen.loader_wait_s = pace.wait_for_workers(self.steps, _WAITING * self.seconds)
        if self.is_disposable and not self.factory:
            self._gather_the_rest()
        return bool(recorder)

    def _make_room(self, can_retime: bool) -> None:
        if self.steps.world.size > 1:
            self.warnings.append(CROWDED_RANKS)
        elif self.is_disposable and torch.get_num_threads() > 1 and can_retime:
            self.time_on_one_thread()
        else:
            self.warnings.append(CROWDED)

    def _watch_in_a_row(self, records: bool) -> None:
        self.whole = WholeLoop(self, self.memory, records and not self.factory)
        self.whole.recorded = self.evidence.trace.occasions
        if not self.factory:
            self.whole.in_a_row(2 * IN_A_ROW * self.seconds, _MOST_OF_A_SCRIPT)
        elif not self.evidence.has_kernels:
            self.whole.in_a_row(IN_A_ROW * self.seconds, MOST_IN_A_ROW)

    def _gather_the_rest(self) -> None:
        """What would disturb a loop that is still of use."""
        seen = self.evidence
        with self._optional("A loop inside vmap"):
            self.find_vmap_fallbacks()
        if seen.compiled:
            self.record()
            self.track_memory()
        if self.factory and self.factory.use_plain_backward():
            seen.plain = self.record_usual_step()[0]

    def _weigh(self, cost: TracingCost) -> None:
        """Enter the time of the whole run's mean step."""
        seen, passes = self.evidence, self.passes[1:] or self.passes
        mean = self.whole.mean_step(cost, passes, self.plain_s)
        seen.wall, seen.at_epochs, seen.rare = mean.wall, mean.at_epochs, self.whole.rare
        seen.occasions = {
            o: Occasion(rate, o in self.with_models) for o, rate in mean.rates.items()
        }
        seen.epoch_steps = self.steps.iterations.steps_in_an_epoch()
        seen.may_vary = mean.has_random_branches
        seen.callees = self.whole.callees | seen.callees
        seen.is_unfinished = self.whole.is_unfinished
        if seen.activity:
            live.enter_times(seen, seen.activity)
            return
        seen.crowding = 1 if seen.on_gpu else self.whole.crowding
        if seen.on_gpu:
            self.warnings.append(NO_KERNELS)
            if self.pace and not seen.compiled:
                seen.wall = pace.without_hidden(seen, self.pace)
        if seen.loader_wait_s is not None:
            seen.wall, seen.batches_ahead = (
                pace.with_wait(seen, seen.loader_wait_s),
                self.steps.iterations.workers[1],
            )
        seen.cost = seen.wall
        for line, seconds in mean.once.items():
            if seconds * mean.rates[line] > _WORTH_A_WORD * sum(seen.wall.values()):
                self.warnings.append(
                    f"{words.place(line)} ran only once, for {words.duration(seconds)}. It is "
                    f"taken to run in {words.how_often(mean.rates[line])}, which is a guess."
                )

    def _samples_recur(self) -> bool | None:
        if not self.evidence.loader:
            return False
        if not self.is_disposable:  # fetching a sample may change the loop's random numbers
            return None
        if not gives_the_same_again(self.loader):
            return False
        has_epochs = self.factory or len(self.steps.iterations.main_epochs()) > 1
        return True if has_epochs else False if self.steps.ended else None

    def _read_what_did_not_run(self) -> None:
        seen = self.evidence
        if not self.later:
            return
        ran = {spot.site[:2] for spot in seen.wall} | seen.trace.calls.keys()
        seen.may_vary |= bool(self.later.may_vary(ran))
        seen.later_write = self.later.may_write(ran)
        seen.later_steps = self.later.may_step(self.steps.optimizers)
        passes = (
            each for each in self.later.not_yet_run({"backward", "grad"}, ran) if each.is_called
        )
        seen.later_backward = next((each.line for each in passes), None)
        if seen.all_steps == math.inf and (line := self.later.next_training()):
            seen.is_unfinished, seen.later_steps = True, seen.later_steps or line
            self.warnings.append(
                f"Only the loop that ran first was watched, and more training may follow it, at "
                f"{words.place(line)}. To explain that, have the script skip this loop."
            )
        validates = any(each.runs_model for each in seen.occasions.values())
        validates |= any(spot.phase == VALIDATION for spot in seen.wall)
        if not validates and seen.all_steps == math.inf and (doubt := self.later.may_validate(ran)):
            seen.is_unfinished = True
            self.warnings.append(
                f"These shares hold no validation, as none came in {len(self.steps.history):,} "
                f"steps. There may be one: {doubt.removesuffix(' suggests otherwise')}."
            )

    def gather(self) -> bool:
        """After at least one step. Returns whether the loop went on for long enough."""
        seen, iterations, cost = self.evidence, self.steps.iterations, TracingCost.measured()
        if self.is_disposable:
            iterations.most_s = _MOST_FOR_A_VALIDATION_S
        try:
            with suppress(Ended):
                self._gather()
        except BadInput as error:
            if not iterations.was_cut or limits.is_out_of_memory(error):
                raise
            self.warnings.append(CUT_FAILED)
            self.whole.is_unfinished = True
        self._weigh(cost)
        if self.steps.ended and not iterations.was_cut:
            seen.all_steps = len(self.steps.history)
        self.readers.update(closes=True)
        for settle in self.settlements:
            settle()
        if any(op.repeats for op in seen.trace.ops):
            seen.samples_recur = self._samples_recur()
        self._read_what_did_not_run()
        seen.anomaly_site = Site(*self.anomaly.line, "") if self.anomaly.line else None
        if self.without_anomaly_s:
            seen.anomaly_seconds = median(self.plain_s), median(self.without_anomaly_s)
        if self.is_disposable and seen.loader and seen.loader.workers:
            follow_workers(seen, self.loader, Rounds({}, self.default, ()), seen.loader.site)
        timed = max(1, len(self.passes) - 1) + len(self.whole.tallies)
        if timed < 3 and self.steps.ended and not seen.activity:
            self.warnings.append(
                f"The loop ended after {len(self.steps.history)} steps, so the lines were timed in "
                f"only {timed}. About 20 steps give steadier times."
            )
        return bool(self.passes and (seen.trace.ops or seen.compiled))
