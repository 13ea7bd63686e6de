"""Per-sample gradients by their definition: a backward pass for each sample."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from gradclock.methods.problem import Call, Gradients, Problem
from gradclock.methods.reverse import Backward
from gradclock.workloads import batch


def each_sample(problem: Problem, inputs: Any, targets: Any) -> Iterator[Gradients]:
    backward, size = Backward(problem), batch.batch_size(inputs, targets)
    for i in range(size):
        gradients = backward(*batch.cut_out((inputs, targets), slice(i, i + 1), size))
        yield {name: g if g is None else g.to_dense() for name, g in gradients.items()}


def norm(gradients: Iterable[Tensor | None], like: Tensor) -> Tensor:
    """The L2 norm of one sample's gradient."""
    parts = [torch.linalg.vector_norm(g) for g in gradients if g is not None]
    return torch.linalg.vector_norm(torch.stack(parts)) if parts else like.new_zeros(())


def norms(gradients: Iterable[Tensor]) -> Tensor:
    """Shape (B,), from tensors of shape (B, ...)."""
    parts = [torch.linalg.vector_norm(g.reshape(len(g), -1), dim=1) for g in gradients]
    return torch.linalg.vector_norm(torch.stack(parts), dim=0)


def loop(problem: Problem) -> Call:
    parameters = problem.trainable()

    def call(inputs: Any, targets: Any) -> Any:
        samples = each_sample(problem, inputs, targets)
        if problem.quantity == "per_sample_norm":
            like = next(iter(parameters.values()))
            return torch.stack([norm(gradients.values(), like) for gradients in samples])
        size = batch.batch_size(inputs, targets)
        result = {name: p.new_empty(size, *p.shape) for name, p in parameters.items()}
        for i, gradients in enumerate(samples):
            for name, gradient in gradients.items():
                result[name][i] = 0 if gradient is None else gradient
        return result

    return call
