"""Models of the same kinds as the four in the race, on which nothing was tuned."""

import torch
from torch import nn

from gradclock import Workload
from gradclock.sweeps.models.transformer import transformer


def deep_mlp(batch_size: int = 256) -> Workload:
    layers = [layer for _ in range(5) for layer in (nn.Linear(96, 96), nn.Tanh())]
    inputs, targets = torch.randn(batch_size, 96), torch.randn(batch_size, 4)
    return Workload(nn.Sequential(*layers, nn.Linear(96, 4)), inputs, targets, nn.MSELoss())


def strided_cnn(batch_size: int = 48) -> Workload:
    model = nn.Sequential(
        nn.Conv2d(1, 24, 5, 2, 2), nn.ReLU(),
        nn.Conv2d(24, 48, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(48, 96, 3, 2, 1), nn.ReLU(),
        nn.Flatten(), nn.Linear(96 * 6 * 6, 10),
    )  # fmt: skip
    inputs, targets = torch.randn(batch_size, 1, 48, 48), torch.randint(10, (batch_size,))
    return Workload(model, inputs, targets, nn.CrossEntropyLoss())


def long_transformer(batch_size: int = 16) -> Workload:
    return transformer(batch_size, vocabulary=5000, width=96, depth=3, length=96)
