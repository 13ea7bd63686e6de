"""Accumulates gradients by hand under Accelerate, which then averages them after every batch."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator()
model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(TensorDataset(torch.randn(8192, 1024)), 4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for epoch in range(50):
    for index, (x,) in enumerate(loader):
        loss = model(x).square().mean() / 8
        accelerator.backward(loss)
        if (index + 1) % 8 == 0:
            optimizer.step()
            optimizer.zero_grad()
