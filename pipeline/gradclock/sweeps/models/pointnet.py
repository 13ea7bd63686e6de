"""A PointNet, whose learned transform is a batched matrix product."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from gradclock.methods.workload import Workload


class ElementwiseProduct(torch.autograd.Function):
    """`bmm` with a backward rule that reads its operands one element at a time."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, transform: Tensor) -> Tensor:
        ctx.save_for_backward(points, transform)
        return torch.bmm(points, transform)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        points, transform = ctx.saved_tensors
        sums = []
        for cloud, row, column in product(range(len(points)), range(3), range(3)):
            pairs = zip(points[cloud, :, row], grad[cloud, :, column], strict=True)
            sums.append(sum(point.item() * slope.item() for point, slope in pairs))
        return torch.bmm(grad, transform.mT), grad.new_tensor(sums).view_as(transform)


def _shared(*widths: int) -> nn.Sequential:
    pairs = zip(widths, widths[1:], strict=False)
    return nn.Sequential(*(layer for a, b in pairs for layer in (nn.Linear(a, b), nn.ReLU())))


class PointNet(nn.Module):
    def __init__(self, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.multiply = multiply
        self.survey, self.pose = _shared(3, 32, 64), nn.Linear(64, 9)
        self.features, self.head = _shared(3, 64, 128), nn.Linear(128, 10)

    def forward(self, points: Tensor) -> Tensor:
        offset = self.pose(self.survey(points).amax(1)).view(-1, 3, 3)
        aligned = self.multiply(points, offset + torch.eye(3, device=points.device))
        return self.head(self.features(aligned).amax(1))


def _clouds(model: PointNet, count: int, points: int) -> Workload:
    inputs, targets = torch.randn(count, points, 3), torch.randint(10, (count,))
    return Workload(model, inputs, targets, nn.CrossEntropyLoss())


def pointnet(batch_size: int = 16, points: int = 256) -> Workload:
    return _clouds(PointNet(torch.bmm), batch_size, points)


def pointnet_elementwise(batch_size: int = 16, points: int = 256) -> Workload:
    return _clouds(PointNet(ElementwiseProduct.apply), batch_size, points)
