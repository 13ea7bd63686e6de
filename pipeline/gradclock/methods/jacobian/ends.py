"""Which input a Jacobian is by, and which output it is of."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.ownership.alone import sample_rows
from gradclock.methods.ownership.backward import follow_backward
from gradclock.methods.ownership.places import Place
from gradclock.methods.ownership.refusals import mixed
from gradclock.methods.ownership.tracker import Indices, Tracker
from gradclock.methods.ownership.trial import Traced
from gradclock.methods.problem import Problem
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import is_tracing


def subject(inputs: Any) -> Tensor:
    """The input to differentiate by."""
    if isinstance(inputs, Tensor) and inputs.dim() and inputs.is_floating_point():
        return inputs
    found = batch.tensors(inputs)
    chosen = batch.distinct([found[i] for i in batch.differentiable(inputs)])
    if len(chosen) != 1 or not chosen[0].dim() or chosen[0].is_complex():
        shapes = ", ".join(str(tuple(t.shape)) for t in chosen) or "none"
        raise Unsupported(
            f"A Jacobian is by one real input with a row for each sample. The batch has: {shapes}. "
            "Of several, call requires_grad_() on the one that you want. For token ids, pass their "
            "embeddings."
        )
    return chosen[0]


def rows_of(output: Any, size: int | None) -> Tensor:
    """The output to differentiate: its one tensor of floats, or its `logits`."""
    if isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    found = [t for t in batch.distinct(output) if t.is_floating_point()]
    found = [t for t in found if t.dim()] or found
    if len(found) != 1:
        raise Unsupported(
            f"The model returns {len(found)} tensors of floats, and a Jacobian is of one. Wrap it "
            "in a module that returns the one that you want."
        )
    if 0 in found[0].shape[1:]:
        raise Unsupported(f"The output has shape {tuple(found[0].shape)}, which holds no number.")
    if size is None or found[0].shape[:1] == (size,):
        return found[0]
    if size == 1:  # the model squeezes
        return found[0][None]
    raise Unsupported(
        f"The output has shape {tuple(found[0].shape)}, not a row for each of the {size} samples. "
        "Put the batch first in the input and in the output."
    )


def output_at(problem: Problem, inputs: Any, point: Tensor) -> Tensor:
    """With `point` for the subject. The model gets a copy, which it may change."""
    return rows_of(
        problem.forward(batch.replaced(inputs, [subject(inputs)], [point.clone()])), len(point)
    )


def _traced(problem: Problem, inputs: Any, point: Tensor, tracker: Tracker) -> Traced:
    inputs = batch.replaced(inputs, [subject(inputs)], [point.clone()])
    inputs = tracker.given(inputs, problem.with_rows(inputs, len(point)))
    output = rows_of(tracker.run(problem.forward, inputs), len(point))
    tracker.trace.end_of_model()
    return Traced(tracker.trace, output)


class Followed:
    """`output_at`, or a refusal if a row of it is not what its sample would have alone."""

    def __init__(self, problem: Problem, kernels: AbstractContextManager[Any]) -> None:
        self.problem, self.kernels, self.captured = problem, kernels, False
        self.indices: Indices = []  # that steered the samples in the latest call

    def _again(self, problem: Problem, inputs: Any, _: Any) -> Traced:
        point = subject(inputs).detach().requires_grad_()
        with self.kernels:
            return _traced(problem, inputs, point, Tracker(len(point)))

    def __call__(self, inputs: Any, point: Tensor) -> Tensor:
        problem, recording = self.problem, self.captured or is_tracing()
        tracker = Tracker(len(point), self.indices if recording else None, problem)
        with self.kernels:
            traced = _traced(problem, inputs, point, tracker)
        self.indices = self.indices if recording else tracker.indices
        if len(point) == 1:
            return traced.result
        trace, output = traced
        if not (trace.mixing(output) or trace.labels.has_rows(output)):
            raise mixed(problem, trace, [Place("", problem.model)])
        sample_rows(problem, self._again, traced, (inputs, None), recording)
        if not recording and traced.has_own_backward():
            follow_backward(tracker, output, [point])
        return output
