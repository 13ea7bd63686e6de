"""Least squares through a fixed linear map, whose gradient is easy to write by hand."""

import torch
from torch import Tensor, nn

from gradclock.methods.workload import Workload


def half_squared_error(output: Tensor, targets: Tensor) -> Tensor:
    return 0.5 * nn.functional.mse_loss(output, targets, reduction="sum")


def manual(model: nn.Linear, inputs: Tensor, targets: Tensor) -> list[Tensor]:
    """The gradient of ½‖Xw - y‖² with respect to the input w, shape (B, 2048)."""
    return [(inputs @ model.weight.T - targets) @ model.weight]


def linear(batch_size: int = 100) -> Workload:
    model = nn.Linear(2048, 256, bias=False).requires_grad_(False)
    inputs, targets = torch.randn(batch_size, 2048), torch.randn(batch_size, 256)
    return Workload(model, inputs, targets, half_squared_error, methods={"manual": manual})
