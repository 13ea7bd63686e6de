"""Holding a method to plain autograd on the caller's own model, which is left as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradclock.errors import Unsupported, Wrong
from gradclock.methods.discrepancy import (
    DOUBLE,
    ROUGH,
    SINGLE,
    Discrepancy,
    by_name,
    by_sample,
    discrepancy,
)
from gradclock.methods.independence import (
    all_alike,
    few_samples,
    in_float64,
    padded,
    require_independent,
)
from gradclock.methods.loop import each_sample, norm
from gradclock.methods.problem import Builder, Gradients, Problem
from gradclock.methods.reverse import Backward
from gradclock.results.records import PER_SAMPLE
from gradclock.torch_private import has_gradient_hooks
from gradclock.workloads import batch
from gradclock.workloads.randomness import Frozen


def expected_rows(problem: Problem, inputs: Any, targets: Any) -> Iterator[Gradients]:
    """From plain autograd: each sample's gradient or norm, or else the batch's gradient."""
    if problem.quantity not in PER_SAMPLE:
        yield Backward(problem)(inputs, targets)
        return
    like = next(iter(problem.trainable().values()))
    for gradients in each_sample(problem, inputs, targets):
        wants_norm = problem.quantity == "per_sample_norm"
        yield {"norm": norm(gradients.values(), like)} if wants_norm else gradients


def found_rows(problem: Problem, result: Any, inputs: Any, targets: Any) -> Iterator[Gradients]:
    """A method's result in the same form."""
    names = ["norm"] if problem.quantity == "per_sample_norm" else list(problem.leaves()(inputs)[1])
    if problem.quantity not in PER_SAMPLE:
        return iter([by_name(result, names)])
    return by_sample(by_name(result, names), batch.batch_size(inputs, targets))


@contextmanager
def _awake(problem: Problem) -> Iterator[None]:
    """Give values to the weights that are all zero, as they hide the layers before them."""
    asleep = [p for p in problem.trainable().values() if p.dim() and not p.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for p in asleep:
            p.data.copy_(0.02 * torch.randn(p.shape, generator=generator, device="cpu"))
        yield
    finally:
        for p in asleep:
            p.data.zero_()


class Proof:
    """For one batch. It runs at the weights' own precision, and without randomness."""

    def __init__(self, problem: Problem, inputs: Any, targets: Any) -> None:
        like = next((p for p in problem.model.parameters() if p.is_floating_point()), None)

        def own(tensor: Tensor) -> Tensor:
            if problem.autocast and like is not None and tensor.is_floating_point():
                return batch.as_leaf(tensor.to(like.dtype), tensor)
            return batch.as_leaf(tensor, tensor)

        self.problem = replace(problem, autocast="")
        self.data = batch.map_tensors(own, (inputs, targets))
        self.few: tuple[Any, Any] | None = None
        self.general = True  # false where this batch says too little of later ones
        if problem.quantity != "input_gradient" and not problem.trainable():
            raise Unsupported("The model has no trainable parameter. Unfreeze one.")
        if any(p.is_inference() for p in problem.model.parameters()):
            raise Unsupported("The model was built under inference_mode. Build it outside.")
        if problem.quantity in PER_SAMPLE:
            with _awake(problem):
                self.general = require_independent(self.problem, *self.data)
                self.few = few_samples(*self.data)
                if self._fails_padded(
                    lambda x, y: require_independent(self.problem, x, y), Unsupported
                ):
                    require_independent(self.problem, self.data[0], self.data[1], whole=True)

    def _fails_padded(self, test: Callable[[Any, Any], object], failure: type[Exception]) -> bool:
        """Padding that first comes in a later batch may mix samples, or trip a method."""
        assert self.few is not None
        with suppress(Exception):  # the model may refuse such a batch
            try:
                if self.problem.varying:
                    test(*padded(*self.few))
            except failure:
                self.general = False
                return True
        return False

    def prepare(self) -> None:
        """Pick the samples. A failure of plain autograd is the caller's to see, as it is."""
        if self.few is None:
            with suppress(Exception), self.problem.restored():  # not every batch can be cut
                Backward(self.problem)(*batch.cloned(few := few_samples(*self.data)))
                self.few = few
        if self.few is None:
            with self.problem.restored():
                Backward(self.problem)(*batch.cloned(self.data))
            self.few = self.data

    def lasts(self, method: Any) -> bool:
        """Whether agreeing on a few samples says anything of other values. A hook may clamp."""
        hooked = any(map(has_gradient_hooks, self.problem.trainable().values()))
        return not (hooked or hasattr(method, "proved_each_call"))

    def hold(self, build: Builder) -> bool:
        """Raise unless the method agrees. Returns whether it could have failed to."""
        assert self.few is not None
        with _awake(self.problem):
            if not self.lasts(build) or not self._agrees(build, self.few):
                return self._agrees(build, self.data)
            if self._fails_padded(lambda *data: self._agrees(build, data), Wrong):
                return self._agrees(build, self.data)
            if self.problem.quantity in PER_SAMPLE:  # in case the model sorts its batch
                count = batch.batch_size(*self.few)
                self._agrees(build, batch.cut_out(self.few, list(reversed(range(count))), count))
        return True

    def _agrees(self, build: Builder, data: tuple[Any, Any]) -> bool:
        def differ(problem: Problem, *data: Any) -> Discrepancy:
            problem = replace(problem, work=replace(problem.work, inputs=data[0], targets=data[1]))
            with problem.restored():
                found = found_rows(problem, build(problem)(*batch.cloned(data)), *data)
            with problem.restored():
                return discrepancy(found, expected_rows(problem, *batch.cloned(data)))

        with Frozen():
            difference = differ(self.problem, *data)
            agrees = difference.within(SINGLE) or (
                difference.whole <= ROUGH and in_float64(self.problem, differ, *data).within(DOUBLE)
            )
        if not agrees:
            plain = "the loop" if self.problem.quantity in PER_SAMPLE else "backward"
            raise Wrong(f"it disagrees with {plain}: {difference.worst(SINGLE)}")
        return not (difference.blindness() or all_alike(*data))
