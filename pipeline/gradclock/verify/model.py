"""Holding a method to plain autograd on the caller's own model, which is left as it was."""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradclock.errors import Unsupported, Wrong
from gradclock.methods.loop import each_sample
from gradclock.methods.problem import Builder, Problem
from gradclock.methods.reverse import few_that_run, holds_weights
from gradclock.torch_private import gradient_hooks
from gradclock.verify.difference import Difference, difference_of
from gradclock.verify.independence import require_independent
from gradclock.verify.rule import judge, rounding_of
from gradclock.workloads import batch
from gradclock.workloads.randomness import Frozen
from gradclock.workloads.samples import all_alike, few_samples


@contextmanager
def _awake(problem: Problem) -> Iterator[None]:
    """Give values to the weights that are all zero, as they hide the layers before them."""
    asleep = [p for p in problem.trainable().values() if not p.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for p in asleep:
            p.data.copy_(0.02 * torch.randn(p.shape, generator=generator, device="cpu"))
        yield
    finally:
        for p in asleep:
            p.data.zero_()


def _figures(build: Builder, problem: Problem, *data: Any) -> Difference:
    """The losses and norms that come with a result. Clipping would hide a wrong scale."""
    with problem.restored():
        found = problem.per_sample.figures(build(problem)(*batch.cloned(data)))
    with problem.restored():
        alone = [
            {"loss": g.loss, "norm": g.norm()} for g in each_sample(problem, *batch.cloned(data))
        ]
    rows = [{name: figure[i] for name, figure in found.items()} for i in range(len(alone))]
    return difference_of(rows, alone)


class ModelVerifier:
    """For one batch. It runs at the weights' own precision, and without randomness."""

    def __init__(self, problem: Problem, inputs: Any, targets: Any) -> None:
        like = next((p for p in problem.model.parameters() if p.is_floating_point()), None)

        def own(tensor: Tensor) -> Tensor:
            if problem.autocast and like is not None and tensor.is_floating_point():
                return batch.as_leaf(tensor.to(like.dtype), tensor)
            return batch.as_leaf(tensor, tensor)

        self.problem = replace(problem, autocast="", given={})  # the caller's may be zero
        self.data = batch.map_tensors(own, (inputs, targets))
        self.few: tuple[Any, Any] | None = None
        self.stays_apart: bool | None = (
            None  # whether samples do in every batch, once that is tried
        )
        if not problem.goal.of_inputs and not problem.trainable():
            raise Unsupported("The model has no trainable parameter. Unfreeze one.")
        if any(p.is_inference() for p in problem.model.parameters()):
            raise Unsupported("The model was built under inference_mode. Build it outside.")
        with _awake(problem):
            problem.goal.require_defined(self.problem, *self.data)
        if problem.goal.per_sample:
            self.require_independent()

    def require_independent(self) -> None:
        if self.stays_apart is None:
            with _awake(self.problem):
                self.stays_apart = require_independent(self.problem, *self.data)
            self.few = few_samples(*self.data)

    def prepare(self) -> None:
        """Pick the samples. A failure of plain autograd is the caller's to see, as it is."""
        self.few = self.few or few_that_run(self.problem, *self.data)

    def verify(self, build: Builder, once: bool, news: Set[Any]) -> bool:
        """Raise unless the method agrees. Returns whether that speaks for later batches too.

        `news` is what the method has to learn of this batch, which a few samples may not show.
        """
        assert self.few is not None
        hooked = gradient_hooks(self.problem.trainable().values())  # it may clamp
        with _awake(self.problem):
            if hooked or not once or not self._agrees(build, *self.few):
                return self._agrees(build, *self.data) and once and not hooked
            return news <= self.problem.learnt.keys() or self._agrees(build, *self.data)

    def _agrees(self, build: Builder, inputs: Any, targets: Any) -> bool:
        """Raises `Wrong`, or returns whether it could have."""
        problem, goal = replace(self.problem, learnt=dict(self.problem.learnt)), self.problem.goal

        def differ(problem: Problem, *data: Any) -> Difference:
            problem = replace(problem, work=replace(problem.work, inputs=data[0], targets=data[1]))
            with problem.restored():
                found = goal.rows(problem, build(problem)(*batch.cloned(data)), *data)
            with problem.restored():
                return difference_of(found, goal.reference(problem, *batch.cloned(data)))

        def second_look() -> Difference:
            with problem.restored():
                if holds_weights(problem, inputs, targets):  # both sides would lose that term
                    raise TypeError("its weights cannot be swapped for float64 copies")
            return problem.in_float64(differ, inputs, targets)

        rounding = rounding_of([*problem.model.parameters(), *batch.tensors((inputs, targets))])
        try:
            with Frozen():
                first = differ(problem, inputs, targets)
                judge(first, rounding, second_look)
                if goal.per_sample and problem.per_sample.has_losses and not first.blindness():
                    figures = partial(_figures, build)
                    wide = partial(problem.in_float64, figures, inputs, targets)
                    judge(figures(problem, inputs, targets), rounding, wide)
        except Wrong as wrong:
            plain = "the loop" if goal.per_sample else goal.baseline
            raise Wrong(f"it disagrees with {plain}: {wrong}") from None
        self.problem.learnt |= problem.learnt  # only what has passed
        return not (first.blindness() or all_alike(inputs, targets))
