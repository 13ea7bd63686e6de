"""Jacobians, against known ones and finite differences in float64."""

import copy

import pytest
import torch
from torch import nn

import gradclock
from gradclock.devices.cpu import Cpu
from gradclock.sweeps.models.fields import field
from support import QUICK, Apply, attempt

WAYS = ["loop", "jacrev", "jacfwd"]


def by_differences(model, x):
    columns = []
    for step in 1e-6 * torch.eye(x[0].numel(), dtype=x.dtype).view(-1, *x.shape[1:]):
        columns.append((model(x + step) - model(x - step)).detach() / 2e-6)
    return torch.stack(columns, -1).view(*columns[0].shape, *x.shape[1:])


@pytest.mark.parametrize("method", ["auto", *WAYS, "jacrev_compiled"])
def test_a_known_jacobian(method):
    layer = nn.Linear(3, 5)
    compute = gradclock.jacobian(nn.Sequential(layer, Apply(torch.sin)), method)
    for x in torch.randn(2, 4, 3):
        torch.testing.assert_close(compute(x), (layer(x).cos()[..., None] * layer.weight).detach())
    assert layer.weight.grad is None


MODELS = {
    "images": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Conv1d(3, 2, 3), nn.Softmax(-1)),
    "one number": lambda: Apply(lambda x, f: f(x.flatten(1)).tanh().squeeze(), nn.Linear(12, 1)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
    "lstm": lambda: Apply(lambda x, rnn: rnn(x)[0], nn.LSTM(4, 2, batch_first=True)),
    "frozen": lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Tanh()).eval().requires_grad_(False),
    "branch": lambda: Apply(lambda x, f: f(x).sin() if x.shape[1] else x, nn.Linear(4, 2)),
}


@pytest.mark.parametrize("free", [1 << 40, 1])
@pytest.mark.parametrize("method", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_with_finite_differences_whole_or_in_chunks(name, method, free, monkeypatch):
    monkeypatch.setattr(Cpu, "quick_bytes", max(free, 2500))
    model, x = MODELS[name]().double(), torch.randn(5, 3, 4, dtype=torch.float64)
    before = x.clone()
    torch.testing.assert_close(gradclock.jacobian(model, method)(x), by_differences(model, x))
    assert torch.equal(x, before)


@pytest.mark.parametrize("method", WAYS[1:])
def test_short_memory_makes_it_take_less(method, monkeypatch):
    monkeypatch.setattr(Cpu, "quick_bytes", 1 << 40)
    peaks = []
    for free in (1 << 40, 1 << 25):
        monkeypatch.setattr(Cpu, "free_bytes", lambda self, free=free: free)
        model = Apply(lambda x: (x[..., None] * torch.ones(8192)).sin().mean(-1))
        compute, x = gradclock.jacobian(model, method), torch.randn(2, 32)
        torch.testing.assert_close(compute(x), x.cos().diag_embed(), atol=1e-4, rtol=0)
        peaks.append(Cpu("cpu").memory_of(lambda: compute(x))[0])  # noqa: B023
    assert peaks[1] < peaks[0] / 4


@pytest.mark.parametrize("method", WAYS)
def test_all_chunks_see_one_dropout_draw(method, monkeypatch):
    monkeypatch.setattr(Cpu, "quick_bytes", 1)
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Dropout()), torch.randn(4, 6)
    compute = gradclock.jacobian(model, method)
    compute(x)
    torch.manual_seed(1)
    found, after = compute(x), torch.rand(1)
    torch.manual_seed(1)
    kept = model(x) != 0
    torch.testing.assert_close(found, 2 * kept[..., None] * model[0].weight.detach())
    assert after == torch.rand(1)


def test_auto_follows_the_shapes_from_call_to_call():
    compute = gradclock.jacobian(
        Apply(lambda x: x.repeat(1, 512)[:, :512].sin()[:, : 1024 // x.shape[1]])
    )
    chosen = []
    for width in (2, 256, 1024, 2):
        assert compute(torch.randn(2, width)).shape == (2, 1024 // width, width)
        chosen.append(compute.method)
    assert chosen[0] == chosen[3] == "jacfwd" and set(chosen[1:3]) <= {"jacrev", "loop"}


def test_auto_passes_over_forward_mode_where_it_cannot_run():
    def force(x, energy):
        slopes = torch.autograd.grad(energy(x.requires_grad_()).sum(), x, create_graph=True)[0]
        return slopes.repeat(1, 200)

    model = Apply(force, field(shape="2 to 1").model).double()
    compute, x = gradclock.jacobian(model), torch.randn(8, 2, dtype=torch.float64)
    torch.testing.assert_close(compute(x), by_differences(model, x))
    assert compute.method != "jacfwd" and "jacfwd" in compute.refusals


@pytest.mark.parametrize("method", ["auto", *WAYS])
@pytest.mark.parametrize(
    "model",
    [
        nn.BatchNorm1d(3),
        Apply(lambda x: x - x.mean(0)),
        Apply(lambda x: x / x.detach().norm(dim=0)),
        Apply(lambda x: x.where(x < 50, x.roll(1, 0))),
        Apply(lambda x: x.flip(0)),
        Apply(lambda x: x + 1e-6 * x.roll(2, 0)),
    ],
)
def test_samples_that_affect_each_other_are_refused(model, method):
    with pytest.raises(gradclock.Unsupported, match="affect each other"):
        gradclock.jacobian(copy.deepcopy(model), method)(torch.randn(6, 3))


@pytest.mark.parametrize("method", ["auto", *WAYS])
def test_mixing_that_begins_on_a_later_batch_is_refused(method):
    compute = gradclock.jacobian(
        Apply(lambda x: x * x.mean(0) if x.max() > 50 else x.sin()), method
    )
    compute(torch.randn(1, 3)), compute(torch.randn(6, 3))
    with pytest.raises(gradclock.Unsupported, match="affect each other"):
        compute(100 + torch.randn(6, 3))


def test_so_is_mixing_behind_a_gate_that_starts_at_zero():
    model = Apply(lambda x: x + model.gate * torch.tanh(x / x.detach().std()))
    model.gate = nn.Parameter(torch.zeros(()))
    with pytest.raises(gradclock.Unsupported, match="affect each other"):
        gradclock.jacobian(model)(torch.randn(8, 3))
    assert model.gate == 0


@pytest.mark.parametrize("method", WAYS[1:])
def test_group_norm_on_channels_last_images(method):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.GroupNorm(2, 4)).double()
    x = torch.randn(3, 2, 2, 2, dtype=torch.float64)
    found = gradclock.jacobian(model, method)(*gradclock.arrange(model, x, None, "channels_last"))
    torch.testing.assert_close(found, by_differences(model, x))


def test_which_input_and_output_are_meant():
    class Masked(nn.Module):
        def forward(self, x, mask):
            return {"logits": x.square() * mask, "hidden": x}

    compute, x, mask = gradclock.jacobian(Masked()), torch.randn(4, 2), torch.rand(4, 2)
    with pytest.raises(gradclock.Unsupported, match="requires_grad_"):
        compute((x, mask))
    torch.testing.assert_close(
        compute((x.clone().requires_grad_(), mask)), (2 * x * mask).diag_embed()
    )
    with pytest.raises(gradclock.Unsupported, match="returns 2 tensors"):
        gradclock.jacobian(Apply(lambda x: (x, -x)))(x)
    assert gradclock.jacobian(nn.Linear(2, 3))(x[:0]).shape == (0, 3, 2)


@pytest.mark.parametrize("method", ["auto", *WAYS])
def test_a_run_needs_no_loss(method):
    row = attempt(
        lambda: (nn.Linear(3, 4), torch.randn(8, 3), None, None), method, quantity="jacobian"
    )
    assert row.status == "ok" and row.rel_error < 1e-6


def test_a_run_skips_what_would_take_hours_and_refuses_mixing():
    def wide():
        return Apply(lambda x: x.sin().sum(1)), torch.randn(8, 300_000), None, None

    assert attempt(wide, "jacfwd", quantity="jacobian").status == "skipped"
    row = attempt(
        lambda: (nn.Softmax(0), torch.randn(8, 3), None, None), "loop", quantity="jacobian"
    )
    assert row.status == "unsupported" and "affect each other" in row.reason


@pytest.mark.slow
def test_explain_and_compare_follow_a_jacobian():
    def build(batch_size=4, power=2):
        return Apply(lambda x, f: f(x) ** power, nn.Linear(3, 5)), torch.randn(4, 3), None, None

    settings = QUICK | {"quantity": "jacobian"}
    line = build.__code__.co_firstlineno + 1
    assert any(c.line == line and c.backward_s for c in gradclock.explain(build, **settings).lines)
    assert gradclock.compare(build, build, max_slowdown="900%", **settings).passed
    assert not gradclock.compare(build, lambda: build(power=3), **settings).passed
