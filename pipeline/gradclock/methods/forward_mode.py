"""Forward mode: a directional derivative for each element, many directions to a pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradclock.methods.independence import BatchNorm
from gradclock.methods.problem import Gradients, Problem
from gradclock.methods.reverse import Functional
from gradclock.workloads import batch


class ForwardMode:
    def __init__(self, problem: Problem) -> None:
        self.loss = Functional(problem)
        inputs = problem.work.inputs
        self.sizes = [tensor.numel() for tensor in self.loss.arguments(inputs)[0].values()]
        self.total = sum(self.sizes)
        elements = self.total + sum(tensor.numel() for tensor in batch.tensors(inputs))
        self.width = max(1, min(128, 2**20 // elements))
        modules = problem.model.modules()
        self.tracking = [m for m in modules if isinstance(m, BatchNorm) and m.training]

    def part(self, inputs: Any, targets: Any) -> tuple[Callable[[], Any], int]:
        """One pass and the number of passes, from which the cost can be estimated."""
        return lambda: self._derivatives(0, inputs, targets), -(-self.total // self.width)

    def _derivatives(self, start: int, inputs: Any, targets: Any) -> Tensor:
        point, buffers = self.loss.arguments(inputs)
        like = next(iter(point.values()))
        basis = like.new_zeros(min(self.width, self.total - start), self.total)
        basis.diagonal(start).fill_(1)
        pieces = zip(point.items(), basis.split(self.sizes, 1), strict=True)
        directions = {n: b.reshape(len(b), *p.shape).to(p.dtype) for (n, p), b in pieces}

        def loss(point: dict[str, Tensor]) -> Tensor:
            copies = {n: b.clone() for n, b in buffers.items()} if self.tracking else {}
            return self.loss(point, copies, inputs, targets)

        def along(direction: dict[str, Tensor]) -> Tensor:
            return torch.func.jvp(loss, (point,), (direction,))[1]

        return torch.vmap(along, randomness="same")(directions)

    def __call__(self, inputs: Any, targets: Any) -> Gradients:
        point = self.loss.arguments(inputs)[0]
        device = next(iter(point.values())).device
        passes = []
        for start in range(0, self.total, self.width):
            last = start + self.width >= self.total  # every pass must see the same dropout
            gpus = [device] if device.type == "cuda" else []
            with torch.no_grad(), torch.random.fork_rng(gpus, enabled=not last):
                passes.append(self._derivatives(start, inputs, targets))
        pieces = zip(point.items(), torch.cat(passes).split(self.sizes), strict=True)
        return {name: piece.view(tensor.shape) for (name, tensor), piece in pieces}
