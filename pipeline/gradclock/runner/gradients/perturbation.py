"""Changing a case's weights and batch in place, so that a stale result shows."""

from dataclasses import dataclass

import torch

from gradclock.runner.factories.built import BuiltCase
from gradclock.torch_ext import batch
from gradclock.torch_ext.batch import is_writable


@dataclass(frozen=True)
class Perturbation:
    strength: float
    twins: bool  # whether samples replace their neighbours, or only trade places
    seed: int = 0

    def apply(self, built: BuiltCase) -> None:
        self.weights(list(built.work.model.parameters()))
        if not built.goal.trains:  # its batches come from the loader
            self.batch(built)

    def weights(self, parameters: list[torch.Tensor]) -> None:
        generator = torch.Generator().manual_seed(self.seed)

        def noise(shape: torch.Size) -> torch.Tensor:
            return torch.empty(shape, device="cpu").uniform_(-1, 1, generator=generator)

        for p in (p for p in parameters if p.is_floating_point() and is_writable(p)):
            if p.requires_grad and not p.any():  # zeros would hide the layers before it
                p.detach().copy_(noise(p.shape).mul_(self.strength / 10))
            else:
                p.detach().mul_(noise(p.shape[-1:]).mul_(self.strength).add_(1).to(p.device))
            if p.requires_grad and p.dim() > 1 and p.numel() and self.strength > 0.1:
                size = p.detach().abs()  # the small ones change sign, which no scaling does
                small = size <= torch.maximum(size.mean() / 2, size.min())
                p.detach().mul_(1 - 2 * small.to(p.dtype))

    def batch(self, built: BuiltCase) -> None:
        """Every sample stays a valid one."""
        inputs, targets = built.problem.data
        size = batch.batch_size(inputs, targets)
        rows = batch.batched((inputs, targets), size)
        if all(map(is_writable, rows)):
            order = [min(i | 1, size - 1) if self.twins else i - 1 for i in range(size)]
            for tensor in rows:
                tensor.detach().copy_(tensor.detach()[order])
        for t in batch.distinct(inputs):
            if t.is_floating_point() and is_writable(t) and (t != t.round()).any():
                t.detach().mul_(1 - self.strength)


PERTURBATIONS = [
    Perturbation(strength, twins) for strength in (0.2, 0.002, 0) for twins in (True, False)
]
