"""Convolutional classifiers."""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from gradclock.methods.workload import Workload


def _images(count: int, side: int, classes: int = 10) -> tuple[Tensor, Tensor]:
    return torch.randn(count, 3, side, side), torch.randint(classes, (count,))


def cnn(batch_size: int = 64) -> Workload:
    layers: list[nn.Module] = []
    for before, after, pool in ((3, 32, 2), (32, 64, 2), (64, 128, 8)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.AvgPool2d(pool)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 10))
    return Workload(model, *_images(batch_size, 32), nn.CrossEntropyLoss())


def _unit(before: int, after: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(after),
    ]


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_unit(before, width, 1), nn.ReLU(),
            *_unit(width, width, 3, stride), nn.ReLU(),
            *_unit(width, 4 * width, 1),
        )  # fmt: skip
        reshapes = stride > 1 or before != 4 * width
        self.shortcut = nn.Sequential(*(_unit(before, 4 * width, 1, stride) if reshapes else []))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet(batch_size: int = 32, full: bool = False) -> Workload:
    """A thin ResNet-14 on 32-pixel images, or with `full` ResNet-50 on 224-pixel ones."""
    depths, width, side, classes = ((3, 4, 6, 3), 64, 224, 1000) if full else ((1,) * 4, 16, 32, 10)
    layers = [*_unit(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
            channels = 4 * width << stage
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    model = nn.Sequential(*layers, *head)
    inputs, targets = _images(2 * batch_size, side, classes)
    return Workload(
        model,
        inputs[:batch_size],
        targets[:batch_size],
        nn.CrossEntropyLoss(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01, momentum=0.9),
        loader=lambda size: DataLoader(TensorDataset(inputs, targets), batch_size=size),
    )


def _excite(scores: Tensor, classes: Tensor) -> Tensor:
    return -scores.gather(1, classes[:, None]).mean()


def visualiser(batch_size: int = 1, frozen: bool = True) -> Workload:
    """Feature visualisation: the loss falls as the image excites a chosen class."""
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    head = nn.Flatten(), nn.Linear(128 * 8 * 8, 256), nn.ReLU(), nn.Linear(256, 10)
    model = nn.Sequential(*layers, *head).eval().requires_grad_(not frozen)
    return Workload(model, *_images(batch_size, 64), _excite)
