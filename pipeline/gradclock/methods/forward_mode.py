"""Forward mode: a directional derivative for each element, many directions to a pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradclock import devices
from gradclock.methods.base import Method
from gradclock.methods.problem import Gradients, Problem
from gradclock.methods.reverse import Functional
from gradclock.torch_ext import batch
from gradclock.torch_ext.samples import BatchNorm


class ForwardMode(Method):
    verified_once = False  # some forward rules differ from autograd's on some values alone

    def __init__(self, problem: Problem) -> None:
        self.loss = Functional(problem)
        modules = problem.model.modules()
        self.tracking = [m for m in modules if isinstance(m, BatchNorm) and m.training]

    def _passes(self, inputs: Any) -> range:
        """The first element of each pass."""
        total = sum(tensor.numel() for tensor in self.loss.arguments(inputs)[0].values())
        elements = total + sum(tensor.numel() for tensor in batch.tensors(inputs))
        return range(0, total, max(1, min(128, 2**20 // elements)))

    def part(self, inputs: Any, targets: Any) -> tuple[Callable[[], Any], int]:
        passes = self._passes(inputs)
        return lambda: self._derivatives(passes, 0, inputs, targets), len(passes)

    def _derivatives(self, passes: range, start: int, inputs: Any, targets: Any) -> Tensor:
        point, buffers = self.loss.arguments(inputs)
        like = next(iter(point.values()))
        basis = like.new_zeros(min(passes.step, passes.stop - start), passes.stop)
        basis.diagonal(start).fill_(1)
        pieces = zip(point.items(), basis.split(_sizes(point), 1), strict=True)
        directions = {n: b.reshape(len(b), *p.shape).to(p.dtype) for (n, p), b in pieces}

        def loss(point: dict[str, Tensor]) -> Tensor:
            copies = {n: b.clone() for n, b in buffers.items()} if self.tracking else {}
            return self.loss(point, copies, inputs, targets)

        def along(direction: dict[str, Tensor]) -> Tensor:
            return torch.func.jvp(loss, (point,), (direction,))[1]

        return torch.vmap(along, randomness="same")(directions)

    def __call__(self, inputs: Any, targets: Any) -> Gradients:
        point, passes = self.loss.arguments(inputs)[0], self._passes(inputs)
        found, drawing = [], devices.holding(point.values())
        for start in passes:
            last = start == passes[-1]  # every pass must see the same dropout
            with torch.no_grad(), devices.keeping_random_state(() if last else drawing):
                found.append(self._derivatives(passes, start, inputs, targets))
        pieces = zip(point.values(), torch.cat(found).split(_sizes(point)), strict=True)
        return batch.refill(point, (piece.view(t.shape).to(t.dtype) for t, piece in pieces))


def _sizes(point: dict[str, Tensor]) -> list[int]:
    return [tensor.numel() for tensor in point.values()]
