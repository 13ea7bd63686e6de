import torch
from torch import nn


def build(batch_size=64):
    model = nn.Sequential(nn.Linear(100, 128), nn.ReLU(), nn.Linear(128, 10))
    inputs, targets = torch.randn(batch_size, 100), torch.randint(10, (batch_size,))
    return model, inputs, targets, nn.CrossEntropyLoss()
