"""The L2 norm of each sample's gradient, over all trainable weights: `Tensor[B]`."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradclock.methods.loop import each_sample, norms
from gradclock.methods.problem import Gradients, Problem
from gradclock.quantities import by_name
from gradclock.quantities.per_sample import PerSample, by_sample
from gradclock.workloads import batch


def _norm(gradients: Gradients, weights: Gradients) -> Tensor:
    parts = [torch.linalg.vector_norm(g) for g in gradients.values() if g is not None]
    return torch.linalg.vector_norm(
        torch.stack(parts or [next(iter(weights.values())).new_zeros(())])
    )


class PerSampleNorm(PerSample):
    norms_suffice = True

    def of_sample(self, gradients: Gradients) -> Tensor:
        return _norm(gradients, gradients)

    def of_rows(self, gradients: Gradients) -> Tensor:
        return norms(g for g in gradients.values() if g is not None)

    def gather(self, weights: Gradients, samples: Iterable[Gradients], size: int) -> Tensor:
        return torch.stack([_norm(gradients, weights) for gradients in samples])

    def reference(self, problem: Problem, inputs: Any, targets: Any) -> Iterator[Gradients]:
        weights = problem.trainable()
        return ({"norm": _norm(g, weights)} for g in each_sample(problem, inputs, targets))

    def rows(self, problem: Problem, result: Any, inputs: Any, targets: Any) -> Iterator[Gradients]:
        return by_sample(by_name(result, ["norm"]), batch.batch_size(inputs, targets))

    def result_bytes(self, problem: Problem) -> int:
        return 0
