"""Plain `torch.compile`, and compiling a loss that differentiates."""

import inspect
import re

import pytest
import torch
from torch import nn

import gradclock
from gradclock.sweeps.models.fields import poisson
from gradclock.torch_ext import private
from support import Apply, attempt


def branching(x, first, second):
    x = first(x)
    if x.sum() > -1e9:
        x = x.tanh()
    print(end="")
    return second(x)


def test_its_graph_breaks_are_counted_and_named():
    def build():
        model = Apply(branching, nn.Linear(3, 3), nn.Linear(3, 3))
        return model, *torch.randn(2, 8, 3), nn.MSELoss()

    row, start = attempt(build, "torch_compile"), inspect.getsourcelines(branching)[1]
    assert row.status == "ok" and "with 2 graph breaks" in row.note
    lines = re.findall(r"test_torch_compile.py:(\d+) \(", row.note)
    assert list(map(int, lines)) == [start + 2, start + 4]


def test_a_model_with_dropout_is_checked_as_compiled_code(monkeypatch):
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.Dropout()), *torch.randn(2, 8, 3), nn.MSELoss()

    row = attempt(build, "torch_compile", quantity="input_gradient")
    assert row.status == "ok" and "1 graph, with no graph break" in row.note
    monkeypatch.setattr(
        private, "compile_graph", lambda graph, _: lambda *given: [2 * graph(*given)[0]]
    )
    assert attempt(build, "torch_compile").status == "wrong"


@pytest.mark.slow
def test_a_physics_informed_loss_compiles_our_way_and_not_torchs():
    work = poisson(16, width=4, depth=1)
    plain, compiled = (
        gradclock.gradient(work.model, work.loss_fn, m) for m in ("backward", "autograd_compiled")
    )
    for x in torch.rand(2, 16, 2):
        torch.testing.assert_close(compiled(x, work.targets), plain(x, work.targets))
    row = attempt(lambda: poisson(8, width=4, depth=1), "torch_compile")
    assert row.status == "unsupported" and "autograd_compiled" in row.reason


@pytest.mark.slow
def test_a_loss_that_holds_its_points_compiles_and_keeps_them_apart_from_others():
    model, points = nn.Sequential(nn.Linear(2, 1), nn.Tanh()), torch.rand(4, 2, requires_grad=True)

    def loss_fn(output, targets):
        (slopes,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        return (slopes * output).sum()

    plain, compiled = (
        gradclock.gradient(model, loss_fn, m) for m in ("backward", "autograd_compiled")
    )
    for x in (points, torch.rand(4, 2, requires_grad=True)):
        torch.testing.assert_close(compiled(x), plain(x))
