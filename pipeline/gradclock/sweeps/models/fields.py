"""Smooth networks, whose derivatives by their inputs are what matters."""

import math

import torch
from torch import Tensor, nn

from gradclock.methods.workload import Workload


def _smooth(inputs: int, outputs: int, width: int, depth: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before in (inputs, *[width] * (depth - 1)):
        layers += [nn.Linear(before, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def field(batch_size: int = 32, shape: str = "16 to 16", width: int = 128) -> Workload:
    """For a Jacobian. `shape` gives a sample's numbers going in, and coming out."""
    inputs, outputs = map(int, shape.split(" to "))
    data = torch.randn(batch_size, inputs), torch.randn(batch_size, outputs)
    return Workload(_smooth(inputs, outputs, width, 2), *data, nn.MSELoss())


class Laplacian(nn.Module):
    """The sum of a network's second derivatives, at each point."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, points: Tensor) -> Tensor:
        points = points if points.requires_grad else points.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(self.network(points).sum(), points, create_graph=True)
        curvatures = [
            torch.autograd.grad(slopes[:, axis].sum(), points, create_graph=True)[0][:, axis]
            for axis in range(points.shape[1])
        ]
        return torch.stack(curvatures).sum(0)


def poisson(
    batch_size: int = 1024, dimensions: int = 2, width: int = 32, depth: int = 3
) -> Workload:
    """A physics-informed network: its Laplacian should be that of a product of sines."""
    points = torch.rand(batch_size, dimensions)
    source = -dimensions * math.pi**2 * torch.sin(math.pi * points).prod(1)
    return Workload(Laplacian(_smooth(dimensions, 1, width, depth)), points, source, nn.MSELoss())
