"""Reverse mode on the whole batch: the three ways that torch offers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradclock.methods.problem import Call, Gradients, Problem, substituted
from gradclock.workloads import batch


class Backward:
    """`loss.backward()`, which also fills in gradients that nobody asked for.

    Each `.grad` is put back afterwards. This is the reference for every other method.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.leaves = problem, problem.leaves()
        self.parameters = list(problem.trainable().values())

    def __call__(self, inputs: Any, targets: Any) -> Gradients:
        inputs, wanted = self.leaves(inputs)
        return self.differentiate([self.problem.loss(inputs, targets)], wanted)

    def phases(self, inputs: Any, targets: Any) -> Iterator[str]:
        inputs, wanted = self.leaves(inputs)
        loss = self.problem.loss(inputs, targets)
        yield "forward"
        self.differentiate([loss], wanted)
        yield "backward"

    def differentiate(self, losses: Any, wanted: dict[str, Tensor]) -> Gradients:
        """The gradient of the losses' sum, from one backward pass each."""
        kept = [p.grad for p in self.parameters]
        for p, grad in zip(self.parameters, kept, strict=True):
            if grad is not None:
                p.grad = None
        try:
            for loss in losses:
                if loss.requires_grad:
                    loss.backward()
            return {name: tensor.grad for name, tensor in wanted.items()}
        finally:
            for p, grad in zip(self.parameters, kept, strict=True):
                p.grad = grad


def autograd(problem: Problem) -> Call:
    """`torch.autograd.grad`, which computes only what is asked for."""
    leaves = problem.leaves()

    def call(inputs: Any, targets: Any) -> Gradients:
        inputs, wanted = leaves(inputs)
        loss = problem.loss(inputs, targets)
        gradients = torch.autograd.grad(loss, list(wanted.values()), allow_unused=True)
        return dict(zip(wanted, gradients, strict=True))

    return call


class Functional:
    """The loss as a pure function of the tensors to differentiate by, for `torch.func`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.leaves = problem, problem.leaves()
        self.run = substituted(problem.model)
        self.has_buffers = any(True for _ in problem.model.buffers())

    def arguments(self, inputs: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The point, and the buffers: only as arguments may BatchNorm's be updated."""
        point = {name: tensor.detach() for name, tensor in self.leaves(inputs)[1].items()}
        return point, dict(self.problem.model.named_buffers()) if self.has_buffers else {}

    def __call__(self, point: dict, buffers: dict, inputs: Any, targets: Any) -> Tensor:
        if self.problem.quantity == "input_gradient":
            found = batch.tensors(inputs)
            inputs = batch.refill(inputs, (point.get(f"input {i}", t) for i, t in enumerate(found)))
            point = {}
        return self.run(point | buffers, lambda: self.problem.loss(inputs, targets))


def func(problem: Problem) -> Call:
    """`torch.func.grad`."""
    loss = Functional(problem)
    gradient = torch.func.grad(loss)

    def call(inputs: Any, targets: Any) -> Gradients:
        with torch.no_grad():  # or trainable weights would record a second graph
            return gradient(*loss.arguments(inputs), inputs, targets)

    return call
