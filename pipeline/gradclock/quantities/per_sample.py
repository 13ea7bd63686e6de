"""Each sample's own gradient: `{parameter name: Tensor[B, *shape]}`."""

from collections.abc import Iterable, Iterator
from typing import Any, final

import torch
from torch import Tensor

from gradclock.errors import Wrong
from gradclock.methods.layerwise.samples import SampleGradients
from gradclock.methods.loop import OwnGradient, each_sample
from gradclock.methods.problem import Gradients, Problem
from gradclock.methods.sample_goal import SampleGoal, filled
from gradclock.quantities import Quantity, by_name
from gradclock.torch_ext import batch


class BySample(SampleGoal, Quantity):
    """Something of each sample's gradient. A subclass needs only `of_sample`."""

    baseline, yardstick, per_sample = "loop", "gradient", True
    label = "result"  # the name of a result that is one tensor

    def figures(self, result: Any) -> dict[str, Tensor]:
        """Each sample's `loss` and `norm`, if the result has them beside its rows."""
        return {}

    def not_compared(self) -> str:
        return "The whole batch's gradient was compared, not each sample's."

    def reference(self, problem: Problem, inputs: Any, targets: Any) -> Iterator[Gradients]:
        return self.reference_of(problem.trainable(), each_sample(problem, inputs, targets))

    def reference_of(
        self, weights: Gradients, samples: Iterable[OwnGradient]
    ) -> Iterator[Gradients]:
        for gradients in samples:
            row = self.of_sample(filled(gradients, weights))
            yield {self.label: row} if isinstance(row, Tensor) else row

    def rows(self, problem: Problem, result: Any, inputs: Any, targets: Any) -> Iterator[Gradients]:
        weights, size = problem.trainable(), batch.batch_size(inputs, targets)
        row = self.of_sample(batch.map_tensors(Tensor.detach, weights))
        named = by_name(result, [self.label] if isinstance(row, Tensor) else list(row))
        for name, t in named.items():
            if t is not None and t.shape[:1] != (size,):
                raise Wrong(
                    f"{name} has shape {tuple(t.shape)}, not a row for each of {size} samples"
                )
        return ({n: t if t is None else t[i] for n, t in named.items()} for i in range(size))


class LazyGradients(BySample):
    """By default `SampleGradients`: the losses, and gradients that are formed only on demand."""

    has_losses = True

    def of_sample(self, gradients: Gradients) -> Gradients:
        return gradients

    of_rows = of_sample

    def of_samples(self, samples: SampleGradients) -> Any:
        return samples

    def with_losses(self, weights: Gradients, result: Gradients, losses: Tensor) -> Any:
        return self.of_samples(SampleGradients.from_dense(weights, result, losses))

    def gather(self, weights: Gradients, samples: Iterable[OwnGradient], size: int) -> Any:
        kept = list(samples)
        rows = super().gather(weights, kept, size)
        return self.with_losses(weights, rows, torch.stack([sample.loss for sample in kept]))

    def rows(self, problem: Problem, result: Any, inputs: Any, targets: Any) -> Iterator[Gradients]:
        return super().rows(problem, result.dense(), inputs, targets)

    def figures(self, result: Any) -> dict[str, Tensor]:
        return {"loss": result.losses, "norm": result.norms()}


@final
class PerSample(BySample):
    def of_sample(self, gradients: Gradients) -> Gradients:
        return gradients

    of_rows = of_sample

    def gather(self, weights: Gradients, samples: Iterable[OwnGradient], size: int) -> Gradients:
        result = {name: p.new_empty(size, *p.shape) for name, p in weights.items()}
        for i, gradients in enumerate(samples):
            for name, gradient in gradients.items():
                result[name][i] = 0 if gradient is None else gradient
        return result

    def result_bytes(self, problem: Problem) -> int:
        return problem.batch_size * sum(p.nbytes for p in problem.trainable().values())
