"""Per-sample gradients by their definition: a backward pass for each sample."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradclock.methods.layerwise.shares import squares_of
from gradclock.methods.problem import Call, Problem
from gradclock.methods.reverse import Backward
from gradclock.methods.snapshot import guarding
from gradclock.methods.state import has_state
from gradclock.torch_ext import batch


class OwnGradient(dict[str, Any]):
    """One sample's, by parameter."""

    loss: Tensor

    @cached_property
    def norm(self) -> Tensor:
        squares = (squares_of(g[None]).to(self.loss.device) for g in self.values() if g is not None)
        return sum(squares, torch.zeros(1, device=self.loss.device)).sqrt()[0]


def each_sample(problem: Problem, inputs: Any, targets: Any) -> Iterator[OwnGradient]:
    """Each starts from the same state of the model, as with spectral norm's buffers."""
    backward, size = Backward(problem), batch.batch_size(inputs, targets)
    state = problem.state() if problem.dynamic or has_state(problem, inputs) else None
    for i in range(size):
        if state and i:
            state.restore()
        *sample, wanted = backward.leaves(*batch.cut_out((inputs, targets), slice(i, i + 1), size))
        with guarding(state):
            loss = problem.loss(*sample)
        found = backward.differentiate([loss], wanted)
        gradients = OwnGradient(
            {name: g if g is None else g.to_dense() for name, g in found.items()}
        )
        gradients.loss = loss.detach()
        yield gradients


def norms(gradients: Iterable[Tensor]) -> Tensor:
    """Shape (B,), from tensors of shape (B, ...)."""
    parts = [torch.linalg.vector_norm(g.reshape(len(g), -1), dim=1) for g in gradients]
    return torch.linalg.vector_norm(torch.stack(parts), dim=0)


def loop(problem: Problem) -> Call:
    weights, gather = problem.trainable(), problem.per_sample.gather
    return lambda *data: gather(weights, each_sample(problem, *data), batch.batch_size(*data))
