"""What the per-sample methods may ask of the quantity that they compute."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradclock.methods.layerwise.samples import SampleGradients
from gradclock.methods.loop import OwnGradient
from gradclock.methods.problem import Goal, Gradients
from gradclock.torch_ext import batch


class SampleGoal(Goal):
    """Ways to a result from the samples' gradients, in whichever form a method has them."""

    norms_suffice = False  # whether the result needs no more of a gradient than its norm
    has_losses = False  # whether the result holds each sample's loss too

    def of_sample(self, gradients: Gradients) -> Any:
        """A row of the result, from that sample's gradient: a dict by parameter, or one tensor."""
        raise NotImplementedError

    def of_rows(self, gradients: Gradients) -> Any:
        """The result, from all the samples' gradients at once."""
        return torch.vmap(self.of_sample)({n: g for n, g in gradients.items() if g is not None})

    def gather(self, weights: Gradients, samples: Iterable[OwnGradient], size: int) -> Any:
        """The result, from one sample's gradient after another."""
        rows = [self.of_sample(filled(gradients, weights)) for gradients in samples]
        return batch.refill(rows[0], map(torch.stack, zip(*map(batch.tensors, rows), strict=True)))

    def of_samples(self, samples: SampleGradients) -> Any:
        """The result, from gradients that may never have been formed."""
        return self.of_rows(samples.dense())

    def with_losses(self, weights: Gradients, result: Any, losses: Tensor) -> Any:
        """The last step after `of_sample` or `of_rows`, for a quantity that `has_losses`."""
        return result


def filled(gradients: Gradients, weights: Gradients) -> Gradients:
    """With zeros for each gradient that is None."""
    return {n: torch.zeros_like(weights[n]) if g is None else g for n, g in gradients.items()}
