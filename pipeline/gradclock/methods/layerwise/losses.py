"""The sum of the losses that the samples would have alone, from the whole batch's output."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradclock.errors import Unsupported
from gradclock.methods.problem import Problem
from gradclock.methods.weighting import ELEMENTWISE
from gradclock.workloads import batch


class SummedLoss:
    """Rescaling the batch's loss would be wrong wherever padding or class weights enter it."""

    def __init__(self, problem: Problem) -> None:
        if problem.work.loss_fn is None:
            raise Unsupported(
                "The model computes its own loss, which hides how it weights the samples. "
                "Have it return its predictions, and pass a loss_fn."
            )
        self.problem, self.vectorised = problem, True

    def __call__(self, output: Any, targets: Any, size: int) -> Tensor:
        known = self._known(output, targets)
        if known is not None:
            return known
        rows, made = batch.batched((output, targets), size), batch.tensors(output)
        cut = [batch.is_batched(tensor, size) for tensor in made]
        if any(t.requires_grad and not t.dim() for t in made):
            raise Unsupported(
                "The model returns a number for the whole batch, which hides each sample's part "
                "of it. Have it return one for each sample, or use method=vmap."
            )
        if size > 1 and self.problem.learnt.setdefault(("outputs", len(made)), cut) != cut:
            raise Unsupported(
                f"An output that the samples shared so far now seems to have a row for each of the "
                f"{size}. Use method=vmap."
            )

        def alone(sample: Any) -> Tensor:
            return self.problem.loss_from(*batch.sample_of((output, targets), sample, size))

        if self.vectorised:
            try:
                return torch.vmap(alone, randomness="different")(rows).sum()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                self.vectorised = False
        return torch.stack([alone(s) for s in zip(*(t.unbind() for t in rows), strict=True)]).sum()

    def _known(self, output: Any, targets: Any) -> Tensor | None:
        """The common losses, without the fixed cost of `vmap`."""
        loss_fn: Any = self.problem.work.loss_fn
        if (
            not (isinstance(output, Tensor) and isinstance(targets, Tensor))
            or self.problem.autocast
        ):
            return None
        if type(loss_fn) in ELEMENTWISE and output.shape == targets.shape:
            if type(loss_fn) is nn.MSELoss and output.numel() == len(output):
                return F.mse_loss(output, targets, reduction="sum")
            loss = loss_fn(output, targets)
            return loss * len(output) if loss_fn.reduction == "mean" else loss
        if type(loss_fn) is nn.CrossEntropyLoss and output.dim() == 2 and loss_fn.weight is None:
            ignored, smoothing = loss_fn.ignore_index, loss_fn.label_smoothing
            return F.cross_entropy(
                output, targets, ignore_index=ignored, reduction="sum", label_smoothing=smoothing
            )
        return None
