"""Every step gathers all ranks' predictions, to print a figure now and then."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4096))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
gathered = [torch.empty(512, 4096) for _ in range(dist.get_world_size())]
for step in range(5000):
    scores = model(torch.randn(512, 8))
    scores[:, 0].square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_gather(gathered, scores.detach())
    if step % 1000 == 999:
        print(torch.cat(gathered).argmax(1).float().mean())
