"""Holding a method to plain autograd on the caller's own model, which is left as it was."""

from collections.abc import Iterator, Set
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradclock import quantities
from gradclock.checks.difference import Difference, difference_of
from gradclock.checks.independence import require_cut, require_independent
from gradclock.checks.rule import judge, rounding_of
from gradclock.errors import Unsupported, Wrong
from gradclock.methods.base import Method
from gradclock.methods.loop import OwnGradient, each_sample
from gradclock.methods.problem import Builder, Gradients, Problem
from gradclock.methods.reverse import few_that_run, holds_weights
from gradclock.quantities.per_sample import BySample
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import gradient_hooks, has_backward_hooks
from gradclock.torch_ext.randomness import ConstantDraws
from gradclock.torch_ext.samples import all_alike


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


def _differences(build: Builder, problem: Problem, *data: Any) -> list[Difference]:
    """Of the result, and of any losses and norms in it, as clipping would hide a wrong scale."""
    goal, alone = quantities.of(problem), list[Gradients]()
    problem = replace(problem, work=replace(problem.work, inputs=data[0], targets=data[1]))

    def noted(gradients: OwnGradient) -> OwnGradient:
        alone.append({"loss": gradients.loss, "norm": gradients.norm})
        return gradients

    with problem.restored(), ConstantDraws() as frozen:
        result = build(problem)(*batch.cloned(data))
    with (
        problem.restored(),
        ConstantDraws() if frozen.draws or not goal.per_sample else nullcontext(),
    ):
        found = goal.rows(problem, result, *data)
        if not (isinstance(goal, BySample) and goal.has_losses):
            return [difference_of(found, goal.reference(problem, *batch.cloned(data)))]
        samples = map(noted, each_sample(problem, *batch.cloned(data)))
        first = difference_of(found, goal.reference_of(problem.trainable(), samples))
    figures = goal.figures(result)
    rows = [{name: figure[i] for name, figure in figures.items()} for i in range(len(alone))]
    return [first] if first.why_vacuous() else [first, difference_of(rows, alone)]


class ModelVerifier:
    """For one batch. It runs at the weights' own precision, and without randomness."""

    def __init__(self, problem: Problem, inputs: Any, targets: Any) -> None:
        like = next((p for p in problem.model.parameters() if p.is_floating_point()), None)

        def own(tensor: Tensor) -> Tensor:
            if problem.autocast and like is not None and tensor.is_floating_point():
                return batch.as_leaf(tensor.to(like.dtype), tensor)
            return batch.as_leaf(tensor, tensor)

        # What the caller has given may be zero.
        self.problem = replace(problem, autocast="", given={}, is_in_check=True)
        self.data = batch.map_tensors(own, (inputs, targets))
        self.few: tuple[Any, Any] | None = None
        self.stays_apart: bool | None = None  # in every batch, as far as that has been tried
        if not problem.goal.of_inputs and not problem.trainable():
            raise Unsupported("The model has no trainable parameter. Unfreeze one.")
        if any(p.is_inference() for p in problem.model.parameters()):
            raise Unsupported("The model was built under inference_mode. Build it outside.")
        with _awake(problem):
            quantities.of(problem).require_defined(self.problem, *self.data)
        if problem.goal.per_sample:
            self.few = require_cut(self.problem, *self.data)

    def require_independent(self, method: Method) -> None:
        """Unless the method will itself follow the samples up to the loss."""
        by_parts = self.problem.goal.per_sample or method.cuts_batch
        sees = method.follows_samples and self.problem.work.loss_fn is None
        if by_parts and not sees and self.stays_apart is None:
            with _awake(self.problem):
                self.stays_apart = require_independent(self.problem, *self.data)

    def prepare(self) -> None:
        """Pick the samples. A failure of plain autograd is the caller's to see, as it is."""
        self.few = self.few or few_that_run(self.problem, *self.data)

    def verify(self, build: Builder, once: bool, news: Set[Any]) -> bool:
        """Raise unless the method agrees. Returns whether that speaks for later batches too.

        `news` is what the method has to learn of this batch, which a few samples may not show.
        """
        assert self.few is not None
        hooked = bool(gradient_hooks(self.problem.trainable().values()))  # it may clamp
        hooked |= self.problem.goal.per_sample and has_backward_hooks(self.problem.model)
        with _awake(self.problem):
            if hooked or not once or not self._agrees(build, *self.few):
                return self._agrees(build, *self.data) and once and not hooked
            return news <= self.problem.cache.keys() or self._agrees(build, *self.data)

    def _agrees(self, build: Builder, inputs: Any, targets: Any) -> bool:
        """Raises `Wrong`, or returns whether it could have."""
        problem, goal = replace(self.problem, cache=dict(self.problem.cache)), self.problem.goal

        @cache
        def second_look() -> list[Difference]:
            with problem.restored(), ConstantDraws():
                if holds_weights(problem, inputs, targets):  # both sides would lose that term
                    raise TypeError("its weights cannot be swapped for float64 copies")
            return problem.in_float64(partial(_differences, build), inputs, targets)

        rounding = rounding_of([*problem.model.parameters(), *batch.tensors((inputs, targets))])
        try:
            first, *figures = _differences(build, problem, inputs, targets)
            judge(first, rounding, lambda: second_look()[0])
            for difference in figures:
                judge(difference, rounding, lambda: second_look()[1])
        except Wrong as wrong:
            plain = "the loop" if goal.per_sample else goal.baseline
            raise Wrong(f"it disagrees with {plain}: {wrong}") from None
        self.problem.cache |= problem.cache  # only what has passed
        return not (first.why_vacuous() or all_alike(inputs, targets))
