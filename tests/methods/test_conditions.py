"""A batch that a recording cannot serve is refused on the host, so the process lives on."""

import pytest
import torch
from torch import nn

import gradclock
from gradclock import devices
from gradclock.torch_ext import batch, conditions, private
from support import Apply

MSE = nn.MSELoss()
SUFFIXES = "_compiled", "_graph", "_compiled_graph"
WAYS = [("cpu", suffix) for suffix in SUFFIXES]
WAYS += [pytest.param(("cuda", suffix), marks=pytest.mark.gpu) for suffix in SUFFIXES]


@pytest.fixture
def capturing_cpu(monkeypatch):
    """As in a graph, a captured call cannot read a condition, and writes to the same tensors."""

    def unread(tensor):
        assert tensor.dim() or tensor.dtype != torch.bool, "it waited during the capture"
        return bool(tensor.item())

    def capture(call, watching):
        with watching, monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "__bool__", unread)
            result = call()

        def replay():
            for kept, new in zip(batch.tensors(result), batch.tensors(call()), strict=True):
                kept.detach().copy_(new.detach())

        return replay, result, 0

    monkeypatch.setattr(cpu := devices.named("cpu"), "captures", True)
    monkeypatch.setattr(cpu, "capture", capture)


@pytest.fixture(params=WAYS, ids="".join)
def way(request, capturing_cpu, monkeypatch):
    """A device, and a method's suffix."""
    if request.param[0] == "cpu":
        monkeypatch.setattr(private, "compile_graph", lambda graph, _: graph)
    return request.param


class Shuffling(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("shift", torch.tensor(1))

    def forward(self, x):
        rows = torch.arange(len(x), device=x.device)
        return super().forward(x[(rows + self.shift) % len(x)])[(rows - self.shift) % len(x)]


def test_another_order_of_the_samples_is_refused(way):
    device, suffix = way
    model, (x, y) = Shuffling().to(device), torch.randn(2, 4, 3, device=device)
    function = gradclock.per_sample(model, MSE, f"layerwise{suffix}")
    first = function(x, y)
    model.shift.data += 1
    with pytest.raises(gradclock.Unsupported, match="another way"):
        function(x, y)
    model.shift.data -= 1
    torch.testing.assert_close(function(x, y), first)


class Squaring(torch.autograd.Function):
    """Where an input is negative, its backward is not linear."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g.where(ctx.saved_tensors[0] > 0, g * g)


def test_a_jacobian_that_fails_its_test_is_refused(way):
    device, suffix = way
    function = gradclock.jacobian(Apply(Squaring.apply), f"loop{suffix}")
    first = function(x := torch.rand(4, 2, device=device) + 1)
    with pytest.raises(gradclock.Unsupported, match="do not add up"):
        function(-x)
    torch.testing.assert_close(function(x), first)


def test_conditions_with_one_message_must_all_hold():
    def call():
        for holds in (True, False, True):
            conditions.require(torch.tensor(holds), "It failed.")

    found = conditions.with_conditions(call)
    with pytest.raises(gradclock.Unsupported, match="It failed"):
        conditions.tested(*found)
