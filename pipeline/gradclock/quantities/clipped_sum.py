"""The sum of the samples' gradients, each scaled down to a norm of at most `max_norm`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradclock.errors import BadInput
from gradclock.methods.layerwise.samples import Clipped, SampleGradients
from gradclock.methods.loop import OwnGradient
from gradclock.methods.problem import Gradients, Problem
from gradclock.quantities import by_name
from gradclock.quantities.per_sample import LazyGradients


@dataclass(frozen=True)
class ClippedSum(LazyGradients):
    max_norm: float = 1.0

    def __post_init__(self) -> None:
        if not self.max_norm > 0 or isinstance(self.max_norm, bool):
            raise BadInput(f"max_norm={self.max_norm} cannot be used. Give a number above 0.")

    def of_samples(self, samples: SampleGradients) -> Clipped:
        return samples.clipped(self.max_norm)

    def gather(self, weights: Gradients, samples: Iterable[OwnGradient], size: int) -> Clipped:
        total, norms, losses = {name: torch.zeros_like(p) for name, p in weights.items()}, [], []
        for gradients in samples:
            norms.append(gradients.norm)
            losses.append(gradients.loss)
            factor = (self.max_norm / norms[-1]).clamp(max=1)
            for name, g in gradients.items():
                if g is not None:
                    total[name].addcmul_(g, factor.to(g.device))
        return Clipped(total, torch.stack(norms), torch.stack(losses))

    def reference_of(
        self, weights: Gradients, samples: Iterable[OwnGradient]
    ) -> Iterator[Gradients]:
        yield self.gather(weights, samples, 0).total

    def rows(self, problem: Problem, result: Any, inputs: Any, targets: Any) -> Iterator[Gradients]:
        total = result.total if isinstance(result, Clipped) else result
        return iter([by_name(total, list(problem.trainable()))])

    def figures(self, result: Clipped) -> dict[str, Tensor]:
        return {"loss": result.losses, "norm": result.norms}
