"""Work of a known relative size."""

import torch
from torch import Tensor, nn

from gradclock.methods.workload import Workload


def repeated(batch_size: int = 64, repeats: int = 10) -> Workload:
    """Its method `repeat` computes one gradient `repeats` times, so its time is in proportion."""
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 10))
    loss_fn, parameters = nn.CrossEntropyLoss(), list(model.parameters())

    def repeat(model: nn.Module, inputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        for _ in range(repeats):
            gradients = torch.autograd.grad(loss_fn(model(inputs), targets), parameters)
        return gradients

    inputs, targets = torch.randn(batch_size, 64), torch.randint(10, (batch_size,))
    return Workload(model, inputs, targets, loss_fn, methods={"repeat": repeat})
