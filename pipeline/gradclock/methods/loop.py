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


def norms(gradients: Iterable[Tensor]) -> Tensor:
    """Shape (B,), from tensors of shape (B, ...)."""
    parts = [torch.linalg.vector_norm(g.reshape(len(g), -1), dim=1) for g in gradients]
    return torch.linalg.vector_norm(torch.stack(parts), dim=0)


def loop(problem: Problem) -> Call:
    weights, gather = problem.trainable(), problem.per_sample.gather
    return lambda *data: gather(weights, each_sample(problem, *data), batch.batch_size(*data))
