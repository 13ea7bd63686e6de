"""Testing a whole Jacobian with one backward pass."""

import torch
from torch import Tensor

from gradclock import devices
from gradclock.methods.problem import Problem
from gradclock.torch_ext import switches


def pulled_back(output: Tensor, point: Tensor, weights: Tensor) -> Tensor:
    if not output.requires_grad:
        return torch.zeros_like(point)
    return torch.autograd.grad(output, point, weights, retain_graph=True, materialize_grads=True)[0]


def scattered(like: Tensor) -> Tensor:
    """Weights of no pattern, the same on each call."""
    return (
        torch.arange(like.numel(), device=like.device)
        .float()
        .mul(2.4)
        .cos()
        .view(like.shape)
        .to(like.dtype)
    )


def agrees_with_backward(problem: Problem, result: Tensor, output: Tensor, point: Tensor) -> Tensor:
    """One backward pass, with other weights for each sample, tests a whole result."""
    weights, size = scattered(output), len(point)
    expected = pulled_back(output, point, weights).reshape(size, -1)
    rows = result.reshape(size, weights[0].numel(), -1)
    found = (weights.reshape(size, 1, -1).to(rows.dtype) @ rows)[:, 0]
    rounding = torch.finfo(problem.autocast_dtype if problem.autocast else output.dtype).eps
    if output.dtype != torch.float64:
        rounding = max(rounding, switches.rounding(devices.at(output.device).backends))
    norms = rows.flatten(1).norm(dim=1).nan_to_num(0, 0, 0)
    allowed = max(1e-4, 8 * rounding) * (norms + norms.max() / 10)
    return (((found - expected).norm(dim=1) <= allowed) | ~expected.isfinite().all(1)).all()
