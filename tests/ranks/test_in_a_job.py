"""`observe`, the functions and traces, in a job that torchrun has started."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gradclock
from gradclock.cli import main
from support import shell

JOB = Path(__file__).with_name("job.py")


def test_one_report_for_all_ranks_and_each_ranks_own_samples():
    Path("traces").mkdir()
    launch = "torch.distributed.run", "--standalone", "--local-addr=localhost", "--nproc_per_node=2"
    shell(sys.executable, "-m", *launch, str(JOB))
    first, second = (torch.load(f"found{rank}.pt", weights_only=False) for rank in range(2))

    assert first["answer"] == second["answer"]
    assert first["first"]["rank"] == 1
    assert "time.sleep" in JOB.read_text().splitlines()[first["first"]["line"] - 1]

    state, inputs, targets = second["given"]
    (model := nn.Linear(4, 2)).load_state_dict(state)
    losses = (nn.functional.mse_loss(model(x), y) for x, y in zip(inputs, targets, strict=True))
    each = [torch.autograd.grad(loss, [model.weight, model.bias]) for loss in losses]
    norms = torch.stack([torch.cat([weight.flatten(), bias]).norm() for weight, bias in each])
    biases = torch.stack([bias for _, bias in each]) * (0.1 / norms).clamp(max=1)[:, None]
    torch.testing.assert_close(second["norms"], norms)
    torch.testing.assert_close(second["clipped"]["module.bias"], biases.sum(0))
    assert torch.equal(first["trained"], second["trained"])
    assert "sharded among the ranks" in first["refusal"]

    assert main(["explain", "traces", "out=out", "tracking=off"]) == 0
    result = gradclock.load("out")
    assert (result.findings[0].cause, result.findings[0]["rank"]) == ("slow_rank", 1)
    assert result.ranks[0]["waiting_s"] == pytest.approx(result.ranks[1]["own_s"], rel=0.5)
    assert "Time by rank" in Path("out/report.html").read_text()
