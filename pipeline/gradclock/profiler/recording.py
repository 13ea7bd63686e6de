"""Recording a few steps in a row, operator by operator, and settling what each one needed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradclock.profiler.evidence import Gradient, Trace
from gradclock.profiler.flow import readers, repeats, unseen
from gradclock.profiler.flow.constants import Constants
from gradclock.profiler.flow.values import Flow, Write
from gradclock.profiler.following import Following
from gradclock.profiler.operators import Recorder
from gradclock.profiler.stepper import Stepper
from gradclock.runner.loops.steps import Ended, Step
from gradclock.torch_ext import private


class Recorded(NamedTuple):
    step: Step
    recorder: Recorder
    following: Following


def _is_awake(leaf: Tensor) -> bool | None:
    """Whether its gradient is more than zeros. None if it has no dense one."""
    gradient = private.gradient_of(leaf)
    return None if gradient is None or gradient.is_sparse else bool(gradient.any())


class Recording:
    """Each step's results are followed into the next, which also shows what is the same in both.

    `batch` is what a factory's every call takes, if it does not train. It then stands for new
    samples each time, and the caller reads whatever a call leaves.
    """

    def __init__(self, stepper: Stepper, batch: Any = None) -> None:
        self.stepper, self.batch, self.taken = stepper, batch, list[Recorded]()
        self.flow = Flow(stepper.readers.learns)
        self.gradients: dict[Write, Tensor] = {}  # that last, with their leaves
        self.extensions = unseen.extensions()

    def _take(self, describes: bool = True) -> Recorded:
        stepper, flow = self.stepper, self.flow

        def on_batch(item: Any) -> None:
            following.batches.append(item)
            with recorder.timeline.pause():
                flow.fetched(item)

        flow.step = len(self.taken)
        flow.fetched(self.batch)
        recorder = Recorder(stepper.rounds, stepper.steps.device.wait, flow)
        recorder.describes = describes
        following = Following(recorder.timeline, stepper.makers, stepper.steps)
        following.on_batch, following.on_backward = on_batch, recorder.note_backward
        with (
            stepper.anomaly.held_off(),
            stepper.readers.telling(recorder.note_gradient_read),
            recorder.watching(),
            unseen.watching(self.extensions, recorder.note_unseen_reader),
        ):
            step = stepper.advance(following)
        recorder.retime([])
        recorder.place_operators()
        self.taken.append(Recorded(step, recorder, following))
        if self.batch is not None:
            self._note_what_lasts()
        return self.taken[-1]

    def until(self, is_wanted: Callable[[Recorded], bool], most: int) -> Recorded:
        """Up to a wanted step, or else the last, and one more. Raises `Ended` if there is none."""
        began = self.stepper.spent_s()
        try:
            chosen = self._take()
            while not is_wanted(chosen) and len(self.taken) < most and self.stepper.has_time():
                chosen = self._take()
            if self.stepper.may_spend((self.stepper.spent_s() - began) / len(self.taken) / 2):
                self._take(describes=False)
        except Ended:
            for act in self.flow.acts:  # what follows the last step may be anything's reason
                act.has_effect |= act.step == len(self.taken)
            if not self.taken:
                raise
        return chosen

    def _note_what_lasts(self) -> None:
        """A later step may read it. Whether one reads a gradient is settled at the end."""
        leaves = {id(x): x for each in self.taken for x, _ in each.recorder.graph.leaves}.values()
        gradients = ((leaf, private.gradient_of(leaf)) for leaf in leaves)
        self.gradients |= {self.flow.current(g): leaf for leaf, g in gradients if g is not None}
        for _, write in self.flow.lasting():
            write.leaves |= write not in self.gradients

    def trace(self, chosen: Recorded) -> Trace:
        """Of one of the steps, with a verdict on each operator. Call it as soon as they end."""
        self._note_what_lasts()
        read = {read.write for act in self.flow.acts for read in act.reads}
        lasting = (each for each in self.flow.lasting() if each[1] in read)
        self.constants = Constants((o, w) for o, w in lasting if not (w.act or w.learns or w.batch))
        self.chosen, self.traced = chosen, chosen.recorder.trace()
        self.asleep = [leaf for leaf in set(self.gradients.values()) if _is_awake(leaf) is False]
        self.settle()
        self.stepper.settlements.append(self.settle)
        return self.traced

    def settle(self) -> None:
        """Give the verdicts by all that the loop has done so far."""
        flow, trace, recorder = self.flow, self.traced, self.chosen.recorder
        number, known = self.taken.index(self.chosen), self.stepper.readers
        ends = {write for write, leaf in self.gradients.items() if known.is_read(leaf)}
        if known.are_unseen:
            ends.update(write for each in self.taken for _, write in each.recorder.graph.leaves)
        for act in flow.acts:
            act.op.unused, act.op.repeats = 0, None
        read = readers.mark_unused(flow.acts, ends)
        losses = {write for each in self.taken for write in each.recorder.losses}
        readers.mark_training(flow.acts, losses)
        readers.mark_steering(flow.acts, losses)
        own = [act for act in flow.acts if act.step == number]
        others = [act for act in flow.acts if act.step != number and act.step < len(self.taken)]
        trace.picked = repeats.mark_repeats(
            own, others, recorder.summed, self.constants.unchanged()
        )
        trace.has_woken = any(map(_is_awake, self.asleep))
        trace.has_sequel = number + 1 < len(self.taken)
        walked = {node for each in self.taken for node in each.recorder.graph.walked}
        for op in trace.ops:
            op.has_idle_node = op.node is not None and op.node not in walked and trace.has_sequel
        unread = {id(leaf): leaf for leaf, write in recorder.graph.leaves if write not in read}
        trace.unread = [self._gradient(leaf) for leaf in unread.values()]

    def _gradient(self, leaf: Tensor) -> Gradient:
        is_cleared = self.stepper.readers.is_read(leaf)
        return Gradient(leaf.numel(), isinstance(leaf, nn.Parameter), is_cleared)
