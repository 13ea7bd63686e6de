"""Every quantity and function on the simulated GPU, where a tensor left behind raises."""

import sys
from pathlib import Path

import pytest

import gradclock
from support import QUICK, shell

MODEL = """\
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradclock


def build(batch_size=4, extra=False, rate=0.25):
    layers = nn.Linear(3, 2), nn.Tanh(), nn.Flatten(), nn.Dropout(rate), nn.Linear(12, 2)
    x, y = torch.randn(8, 2, 3, 3), torch.randint(2, (8,))
    loss_fn = nn.CrossEntropyLoss(reduction="sum")
    return gradclock.Workload(
        nn.Sequential(*layers),
        x[:batch_size],
        y[:batch_size],
        (lambda output, y: loss_fn(output.tanh(), y)) if extra else loss_fn,
        optimizer=torch.optim.Adam,
        loader=lambda size: DataLoader(TensorDataset(x, y), size),
    )


def other(batch_size=4):
    return build(batch_size, extra=True)
"""
METHODS = {
    "gradient": ["backward", "autograd", "func", "microbatch", "autograd_graph"],
    "input_gradient": ["backward", "func"],
    "per_sample": ["loop", "vmap", "layerwise", "loop_graph"],
    "per_sample_norm": ["loop", "ghost"],
    "clipped_sum": ["loop", "layerwise"],
    "hvp": ["double_backward", "forward_over_reverse"],
    "jacobian": ["loop", "jacrev", "jacfwd"],
    "step": ["dataloader", "resident"],
    "epoch": ["dataloader"],
}
FUNCTIONS = f"""
import copy
from gradclock import devices
from gradclock.torch_ext import batch

place = devices.named("sim").place
work = build(rate=0)
here, there = work.model, copy.deepcopy(work.model).to(place)
for quantity, methods in list({METHODS}.items())[:4]:
    make = getattr(gradclock, quantity)
    for method in methods:
        function = make(there, work.loss_fn, method)
        for size in (4, 4, 3):
            x, y = torch.randn(size, 2, 3, 3), torch.randint(2, (size,))
            found = batch.map_tensors(torch.Tensor.cpu, function(x.to(place), y.to(place)))
            expected = make(here, work.loss_fn, methods[0])(x, y)
            torch.testing.assert_close(found, expected, msg=method)
"""


@pytest.fixture(autouse=True)
def project(simulated_gpu, monkeypatch):
    monkeypatch.setenv("SIM_CLOCK", "real")  # on the modelled one, a block holds many more calls
    Path("m.py").write_text(MODEL)


@pytest.mark.parametrize("quantity", METHODS)
def test_each_quantity(quantity):
    settings = QUICK | {"quantity": quantity, "method": METHODS[quantity], "device": "sim"}
    cases = gradclock.run("m.py:build", **settings).cases
    assert set(zip(cases.device, cases.reason, strict=True)) == {("sim", "")}
    assert cases.rel_error.max() < 1e-4


def test_a_study_answers_for_it():
    result = gradclock.run(study="batching", size="smoke", threads=1, device="sim")
    assert set(zip(result.cases.device, result.cases.reason, strict=True)) == {("sim", "")}
    assert "on sim" in result.answer.lower()


@pytest.mark.parametrize(("after", "status"), [("build", "ok"), ("other", "wrong")])
def test_compare(after, status):
    result = gradclock.compare("m.py:build", f"m.py:{after}", device="sim", **QUICK)
    assert list(result.cases.status) == ["ok", status], list(result.cases.reason)


def test_the_functions():
    shell(sys.executable, "-c", MODEL + FUNCTIONS)
