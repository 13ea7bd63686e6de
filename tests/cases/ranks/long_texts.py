"""The texts are sorted by length and split in the middle, so one rank gets all the long ones."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
texts = torch.randn(256, 24 * (1 + 3 * dist.get_rank()), 128)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 8))
)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(5000):
    loss = model(texts[torch.randint(256, (64,))]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
