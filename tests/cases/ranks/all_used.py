"""Asks DDP to look for unused weights, and has none."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
net = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(4)))
model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(5000):
    model(torch.randn(1024, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
