"""Starts its own ranks, of which the first scores the model on all held-out rows."""

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn


@torch.no_grad()
def score(model, rows):
    return model(rows).square().mean().item()


def train(rank, world):
    dist.init_process_group(
        "gloo", init_method="tcp://127.0.0.1:29511", rank=rank, world_size=world
    )
    torch.set_num_threads(1)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 1))
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    held_out = torch.randn(40_000, 256)
    for step in range(1, 5000):
        model(torch.randn(512, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 10 == 0:
            print(score(model.module, held_out))


if __name__ == "__main__":
    mp.spawn(train, args=(2,), nprocs=2)
