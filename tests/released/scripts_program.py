"""Uses what the manual of commit 9e007e2 added, and must keep working unchanged.

It runs in an empty folder, and leaves a result of each new kind in `stored/`.
"""

import contextlib
import io
from pathlib import Path

import torch
from torch import nn

import gradclock
from gradclock.cli import main

QUICK = "seconds=0.01", "workers=5", "tracking=off", "report=off"
SCRIPT = """\
import argparse
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
torch.set_num_threads(1)
torch.autograd.set_detect_anomaly(True)
model = nn.Linear(4, 2).double()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)
for step in range(parser.parse_args().steps):
    model(torch.randn(8, 4).double()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
MODEL = """\
import torch
from torch import nn


def build(batch_size=4, scale=1):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    return model, scale * torch.randn(batch_size, 3), torch.randn(batch_size, 2), nn.MSELoss()
"""
METHOD = """\
import torch


def scaled(problem, factor):
    weights = list(problem.trainable().values())
    assert problem.goal.name == "gradient"

    def call(inputs, targets):
        gradients = torch.autograd.grad(factor * problem.loss(inputs, targets), weights)
        return [gradient / factor for gradient in gradients]

    return call
"""


def command(line, *more):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main([*line.split(), *QUICK, *more]) == 0, line
    return printed.getvalue()


def use_scripts():
    Path("train.py").write_text(SCRIPT)
    Path("edited.py").write_text(SCRIPT.replace("anomaly(True)", "anomaly(False)"))
    steps = "--", "--steps", "60"
    assert "anomaly_mode" in command("explain train.py out=stored/explain_script", *steps)
    command("compare train.py edited.py max_slowdown=1e9% out=stored/compare_scripts", *steps)
    command("tune train.py out=stored/tune", *steps)
    tuned = gradclock.load("stored/tune")
    assert "no_anomaly_mode" in [change.name for change in tuned.changes]
    assert tuned.combined_speedup is None or tuned.combined_speedup > 1


def use_a_project():
    Path("conf/method").mkdir(parents=True)
    Path("conf/gradclock.yaml").write_text("threads: 1\n")
    Path("conf/method/scaled.yaml").write_text(
        "target: mine.py:scaled\nquantities: [gradient]\noptions: {factor: 1024}\n"
    )
    Path("mine.py").write_text(METHOD)
    Path("model.py").write_text(MODEL)
    axes = "quantity=[gradient,clipped_sum] method=[scaled,layerwise] max_norm=2 +args.scale=[1,2]"
    command(f"run model.py:build {axes} out=stored/variants")
    assert set(gradclock.load("stored/variants").cases.status) == {"ok"}


def use_the_functions():
    model, loss_fn = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), nn.MSELoss()
    x, y = gradclock.arrange(model, torch.randn(5, 3), torch.randn(5, 2), layout="contiguous")
    samples = gradclock.sample_gradients(model, loss_fn)(x, y)
    total = gradclock.clipped_sum(model, loss_fn, max_norm=0.1)(x, y)
    torch.testing.assert_close(dict(total), samples.weighted_sum((0.1 / total.norms).clamp(max=1)))
    assert samples.dot(total).shape == samples.losses.shape == (5,)
    assert gradclock.hvp(model, loss_fn)(x, y, total).keys() == samples.dense().keys()
    assert gradclock.jacobian(model)(x).shape == (5, 2, 3)
    with gradclock.observe() as seen:
        for _ in range(8):
            loss_fn(model(x), y).backward()
    assert seen.lines and isinstance(seen.findings, list) and seen.answer


if __name__ == "__main__":
    use_scripts()
    use_a_project()
    use_the_functions()
