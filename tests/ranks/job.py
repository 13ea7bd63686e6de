"""A job that torchrun starts. Each rank saves what gradclock gives it."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.profiler import profile, schedule

import gradclock
from gradclock.profiler.allocations import tracing_python

dist.init_process_group("gloo")
rank, found = dist.get_rank(), {}
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2), static_graph=True)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
torch.manual_seed(rank)
inputs, targets = torch.randn(6, 4), torch.randn(6, 2)


def step():
    time.sleep(0.05 * rank)
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()


if rank:  # an exchange would never end, as the other rank takes no part
    found["clipped"] = gradclock.clipped_sum(model, nn.MSELoss(), 0.1)(inputs, targets)
    found["norms"] = gradclock.sample_gradients(model, nn.MSELoss())(inputs, targets).norms()
    found["given"] = (
        {name: x.clone() for name, x in model.module.state_dict().items()},
        inputs,
        targets,
    )
try:
    gradclock.clipped_sum(fully_shard(nn.Linear(4, 2)), nn.MSELoss(), 0.1)(inputs, targets)
except gradclock.Unsupported as error:
    found["refusal"] = str(error)

for _ in range(150):  # gloo's thread is still at work as each block ends, which must not crash
    with tracing_python():
        dist.all_reduce(torch.ones(3))

with gradclock.observe() as seen:
    for _ in range(24):
        step()
found["first"], found["answer"] = dict(seen.findings[0]), seen.answer

with profile(schedule=schedule(wait=0, warmup=1, active=4, repeat=1)) as profiler:
    for _ in range(5):
        step()
        profiler.step()
profiler.export_chrome_trace(f"traces/rank{rank}.json")
found["trained"] = model.module.bias.detach()
torch.save(found, f"found{rank}.pt")
dist.destroy_process_group()
