"""Healthy data-parallel training, on GPUs where there is one for each rank."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

has_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
dist.init_process_group("nccl" if has_gpus else "gloo")
torch.manual_seed(0)
images = TensorDataset(torch.randn(4096, 3, 16, 16), torch.randint(10, (4096,)))
sampler = DistributedSampler(images)
loader = DataLoader(images, 64, sampler=sampler)
layers = (
    nn.Conv2d(3, 32, 3),
    nn.ReLU(),
    nn.Conv2d(32, 32, 3),
    nn.ReLU(),
    nn.Flatten(),
    nn.Linear(4608, 10),
)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for epoch in range(200):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(epoch, loss.item())
dist.destroy_process_group()
