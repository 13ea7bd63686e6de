"""The loss that each sample would have alone, from one forward pass on the whole batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradclock.errors import Unsupported
from gradclock.methods.ownership.alone import sample_rows
from gradclock.methods.ownership.outcomes import UNKNOWN, Kind, kind_of
from gradclock.methods.ownership.totals import class_counts
from gradclock.methods.ownership.tracker import Indices, Tracker
from gradclock.methods.ownership.trial import Traced
from gradclock.methods.problem import Problem
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import has_hooks, is_tracing

_KNOWN = nn.MSELoss, nn.CrossEntropyLoss


def _by_row(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).sum(1) if tensor.dim() > 1 else tensor


def _with_slopes(
    problem: Problem, losses: Tensor, rows: list[Tensor], leaves: list[Tensor]
) -> Tensor:
    """Losses with the values and slopes that these have by the leaves, and a graph of the rows."""
    pairs = [(t, leaf) for t, leaf in zip(rows, leaves, strict=True) if t.requires_grad]
    wanted = [*(leaf for _, leaf in pairs), *problem.trainable().values()]
    slopes = torch.autograd.grad(losses.sum(), wanted, allow_unused=True)
    if any(slope is not None for slope in slopes[len(pairs) :]):
        raise Unsupported("The loss uses a weight, and vmap cannot run it. Use method=loop.")
    used = ((t, s) for (t, _), s in zip(pairs, slopes, strict=False) if s is not None)
    zeros = (_by_row((t - t.detach()).where(t.isfinite(), 0) * slope) for t, slope in used)
    return sum(zeros, losses.detach())


def _is_plain(tracker: Tracker, tensor: Tensor) -> bool:
    """Whether cutting it by its shape gives each sample its own part."""
    labels = tracker.trace.labels
    is_shared = kind_of(labels.owners(tensor)) is Kind.SHARED
    if batch.is_batched(tensor, tracker.trace.size):
        is_lost = any(doubt.cause == UNKNOWN for doubt in tracker.trace.doubts)
        return (is_lost or not is_shared) and labels.has_rows(tensor)
    return is_shared


class SampleLosses:
    """Rescaling the batch's loss would be wrong wherever padding or class weights enter it.

    The caller's loss runs on each sample's row of the output. Where that cannot be, or the model
    has its own, it runs `joined`: on the whole batch, and its totals are redone for each sample.
    """

    def __init__(
        self,
        problem: Problem,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
        joined: bool = False,
    ) -> None:
        """The model runs in the `context`."""
        self.problem, self.context = problem, context
        self.loss_fn: Any = problem.work.loss_fn
        self.joined, self.vectorised, self.captured = joined or self.loss_fn is None, True, False
        self.indices: Indices = []  # that steered the samples in the latest call

    def tracker(self, size: int) -> Tracker:
        return Tracker(size, self.indices if self.captured or is_tracing() else None, self.problem)

    def __call__(self, inputs: Any, targets: Any, tracker: Tracker, forward: Any = None) -> Tensor:
        """Shape (B,). `forward` stands in for the model."""
        problem, recording = self.problem, tracker.recorded is not None
        if tracker.trace.size == 1:
            return problem.loss_from((forward or problem.forward)(inputs), targets)[None]
        traced = self.traced(problem, inputs, targets, tracker, forward)
        self.indices = self.indices if recording else tracker.indices
        return sample_rows(problem, self.traced, traced, (inputs, targets), recording)

    def traced(
        self,
        problem: Problem,
        inputs: Any,
        targets: Any,
        tracker: Tracker | None = None,
        forward: Any = None,
    ) -> Traced:
        """One pass. The problem may be a copy in another precision."""
        tracker = tracker or Tracker(batch.batch_size(inputs, targets))
        trace, data = tracker.trace, (inputs, targets)
        inputs, targets = tracker.given(data, problem.with_rows(data, trace.size))
        with self.context():
            output = tracker.run(forward or problem.forward, inputs)
        if self.loss_fn is not None:
            trace.end_of_model()
        if not self.joined and trace.size == 1:
            return Traced(trace, problem.loss_from(output, targets))
        if not self.joined and all(_is_plain(tracker, t) for t in batch.distinct(output)):
            losses = self.of_output(problem, output, targets, trace.size, tracker)
            if losses is not None:
                return Traced(trace, losses)
        self.joined = True
        return Traced(trace, tracker.run(problem.loss_from, output, targets))

    def of_output(
        self, problem: Problem, output: Any, targets: Any, size: int, tracker: Tracker | None = None
    ) -> Any:
        """From a row for each sample. None if the tracker sees the loss reach past its row."""
        known = problem.cast(self._known, output, targets)
        if known is not None:
            return known
        rows = batch.batched((output, targets), size)

        def alone(sample: list[Tensor]) -> Tensor:
            return problem.loss_from(*batch.sample_of((output, targets), sample, size))

        def run(function: Callable[..., Tensor], given: list[Tensor]) -> Tensor | None:
            return tracker.run_by_sample(function, given) if tracker else function(given)

        if self.vectorised:
            try:
                return run(torch.vmap(alone, randomness="different"), rows)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                self.vectorised = False

        def one_by_one(leaves: list[Tensor]) -> Tensor:
            samples = zip(*(t.unbind() for t in leaves), strict=True)
            return torch.stack([alone(list(sample)) for sample in samples])

        losses = run(one_by_one, leaves := [batch.as_leaf(t, t) for t in rows])
        return None if losses is None else _with_slopes(problem, losses, rows, leaves)

    def total(self, output: Tensor, targets: Any) -> Tensor:
        """Their sum, in one operator where that can be."""
        loss_fn, kind = self.loss_fn, type(self.loss_fn)
        if kind in _KNOWN and isinstance(targets, Tensor) and not has_hooks([loss_fn]):
            if kind is nn.MSELoss and output.shape == targets.shape == (len(output), 1):
                return F.mse_loss(output, targets, reduction="sum")
            if kind is nn.CrossEntropyLoss and output.dim() == 2 and loss_fn.weight is None:
                settings = loss_fn.ignore_index, None, "sum", loss_fn.label_smoothing
                return F.cross_entropy(output, targets, None, None, *settings)
        return self.of_output(self.problem, output, targets, len(output)).sum()

    def _known(self, output: Any, targets: Any) -> Tensor | None:
        """The commonest losses, without the fixed cost of `vmap`."""
        loss_fn, kind = self.loss_fn, type(self.loss_fn)
        if not (isinstance(output, Tensor) and isinstance(targets, Tensor)):
            return None
        if kind not in _KNOWN or has_hooks([loss_fn]) or loss_fn.reduction == "none":
            return None
        is_mean = loss_fn.reduction == "mean"
        if kind is nn.MSELoss and output.shape == targets.shape:
            each = F.mse_loss(output, targets, reduction="none").reshape(len(output), -1)
            return each.mean(1) if is_mean else each.sum(1)
        if kind is nn.CrossEntropyLoss and output.dim() > 1 and not targets.is_floating_point():
            weight, ignored = loss_fn.weight, loss_fn.ignore_index
            settings = weight, None, ignored, None, "none", loss_fn.label_smoothing
            each = _by_row(F.cross_entropy(output, targets, *settings))
            return each / _by_row(class_counts(targets, ignored, weight)) if is_mean else each
        return None
