"""Multilayer perceptrons."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradclock.methods.workload import Workload


def small_mlp(batch_size: int = 1000) -> Workload:
    model = nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 1)).double()
    inputs, targets = torch.randn(batch_size, 10), torch.randn(batch_size, 1)
    return Workload(model, inputs.double(), targets.double(), nn.MSELoss())


def wide_mlp(batch_size: int = 128) -> Workload:
    model = nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    inputs, targets = torch.randn(batch_size, 784), torch.randint(10, (batch_size,))
    return Workload(model, inputs, targets, nn.CrossEntropyLoss())


def regression(batch_size: int = 256, rows: int = 20_000, features: int = 32) -> Workload:
    """A noisy linear table of `rows` rows, with the loader that most people would write."""
    model = nn.Sequential(
        nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    inputs = torch.randn(rows, features)
    targets = inputs @ torch.randn(features, 1) / features**0.5 + 0.1 * torch.randn(rows, 1)
    return Workload(
        model,
        inputs[:batch_size],
        targets[:batch_size],
        nn.MSELoss(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01),
        loader=lambda size: DataLoader(TensorDataset(inputs, targets), batch_size=size),
    )
