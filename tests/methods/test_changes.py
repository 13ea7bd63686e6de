"""Every function, with every method, is right on each call or says why not."""

import random
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torch import nn

import gradclock
from gradclock.torch_ext import private
from support import METHODS, seeds

QUANTITIES = ("gradient", "input_gradient", "per_sample", "per_sample_norm")
PAIRS = [
    pytest.param(quantity, name, marks=[pytest.mark.gpu] * method.graph)
    for name, method in METHODS.items()
    for quantity in method.quantities
    if quantity in QUANTITIES and find_spec(method.requires or "torch")
]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 6), nn.Linear(6, 3)
        self.register_buffer("scale", torch.ones(5))
        self.temperature = 1.0

    def forward(self, x):
        hidden = self.first(x * self.scale).tanh()
        return self.last(hidden * (0.5 if self.training else 1)) / self.temperature


def by_autograd(quantity, model, loss_fn, x, y):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def gradient(x, y):
        x = x.clone().requires_grad_()
        wanted = {"input 0": x} if quantity == "input_gradient" else named
        found = torch.autograd.grad(loss_fn(model(x), y), list(wanted.values()))
        return dict(zip(wanted, found, strict=True))

    if not quantity.startswith("per_sample"):
        return gradient(x, y)
    rows = [gradient(x[i : i + 1], y[i : i + 1]) for i in range(len(x))]
    stacked = {name: torch.stack([row[name] for row in rows]) for name in named}
    if quantity == "per_sample":
        return stacked
    return torch.cat([g.flatten(1) for g in stacked.values()], 1).norm(dim=1)


class Loop(RuleBasedStateMachine):
    """A training loop, and the things that may happen to it between two calls."""

    def __init__(self, quantity, method):
        super().__init__()
        self.quantity, self.method, self.padded = quantity, method, False
        self.device = "cuda" if METHODS[method].graph else "cpu"
        self.model, self.loss_fn = Net().to(self.device), nn.CrossEntropyLoss()
        self.function = getattr(gradclock, quantity)(self.model, self.loss_fn, method)
        self.context = nullcontext

    def random(self, *shape):
        return torch.rand(shape, device=self.device) + 0.5

    def batch(self):
        y = torch.arange(self.size, device=self.device) % 3
        y[1:3] = -100 if self.padded else y[1:3]
        return 2 * self.random(self.size, 5) - 2, y

    @initialize(size=st.sampled_from([1, 6]))
    def begin(self, size):
        self.size = size

    @rule(size=st.sampled_from([1, 5, 6, 9]))
    def resize(self, size):
        self.size = size

    @rule()
    def pad(self):
        self.padded = not self.padded

    @rule()
    def replace_a_buffer(self):
        self.model.scale = self.random(5)

    @rule()
    def write_to_a_buffer(self):
        self.model.scale.mul_(1.3)

    @rule()
    def set_an_attribute(self):
        self.model.temperature += 0.5

    @rule()
    def switch_mode(self):
        self.model.train(not self.model.training)

    @rule()
    def weigh_the_classes(self):
        self.loss_fn.weight = self.random(3) if self.loss_fn.weight is None else None

    @rule()
    def switch_the_reduction(self):
        self.loss_fn.reduction = "sum" if self.loss_fn.reduction == "mean" else "mean"

    @rule()
    def update(self):
        self.model.first.weight.detach().mul_(0.8)

    @rule()
    def replace_a_layer(self):
        self.model.last = nn.Linear(6, 3, device=self.device)

    @rule()
    def freeze(self):
        self.model.first.requires_grad_(not self.model.first.weight.requires_grad)

    @rule()
    def fail(self):
        x, y = self.batch()
        with pytest.raises(RuntimeError):
            self.function(x[:, :4], y)

    @rule(context=st.sampled_from([nullcontext, torch.no_grad, torch.inference_mode]))
    def switch_the_context(self, context):
        self.context = context

    def refusal(self, method, y):
        """What a method is known not to do."""
        uneven = self.loss_fn.weight is not None or (y < 0).any()
        if METHODS[method].base == "microbatch" and uneven and self.size > 1:
            return "neither the mean nor the sum" * (self.loss_fn.reduction == "mean")
        return "only in train mode" * (method.startswith("opacus") and not self.model.training)

    @invariant()
    def is_right_or_refuses(self):
        x, y = self.batch()
        expected = by_autograd(self.quantity, self.model, self.loss_fn, x, y)
        try:
            with self.context():
                found = self.function(x, y)
        except gradclock.Unsupported as error:
            assert (self.refusal(self.method, y) or "no refusal") in str(error)
        else:
            torch.testing.assert_close(found, expected)
        assert all(p.grad is None for p in self.model.parameters())


@pytest.mark.parametrize("number", seeds(1, 2))
@pytest.mark.parametrize(("quantity", "method"), PAIRS)
def test_after_any_sequence_of_changes(quantity, method, number, monkeypatch):
    # A trace bakes in all that compiling it would, and takes a hundredth of the time.
    monkeypatch.setattr(private, "compile_graph", lambda graph, _: graph)
    examples = 6 if number else 2
    quick = settings(max_examples=examples, stateful_step_count=10, deadline=None, database=None)
    machine = seed(f"{quantity} {method} {number}")(lambda: Loop(quantity, method))
    run_state_machine_as_test(machine, settings=quick)


@pytest.fixture
def data():
    return torch.randn(8, 5), torch.randint(3, (8,))


def test_a_compiled_method_follows_a_replaced_buffer(data):
    model, loss_fn = Net(), nn.CrossEntropyLoss(weight=torch.ones(3))
    function = gradclock.gradient(model, loss_fn, "autograd_compiled")
    function(*data)
    model.scale, loss_fn.weight = torch.randn(5), torch.tensor([1, 5, 0.2])
    torch.testing.assert_close(function(*data), by_autograd("gradient", model, loss_fn, *data))


@pytest.mark.parametrize("loss_fn", [nn.CrossEntropyLoss(), nn.functional.cross_entropy])
def test_microbatch_reads_mean_or_sum_from_each_batch(data, loss_fn):
    (x, y), model = data, Net()
    function = gradclock.gradient(model, loss_fn, "microbatch")
    function(x[:1], y[:1])
    torch.testing.assert_close(function(x, y), by_autograd("gradient", model, loss_fn, x, y))
    y[:3] = -100
    for _ in range(2):
        with pytest.raises(gradclock.Unsupported, match="neither the mean nor the sum"):
            function(x, y)


def test_forward_mode_is_checked_on_each_batch():
    model, loss_fn = nn.Embedding(5, 3, padding_idx=0), nn.CrossEntropyLoss()
    function, y = gradclock.gradient(model, loss_fn, "forward_mode"), torch.tensor([0, 1, 2, 0])
    x = torch.tensor([3, 1, 4, 2])
    torch.testing.assert_close(function(x, y), by_autograd_on_ids(model, loss_fn, x, y))
    with pytest.raises(gradclock.Unsupported, match="disagrees with backward: weight"):
        function(torch.tensor([0, 1, 0, 2]), y)


def by_autograd_on_ids(model, loss_fn, x, y):
    return {"weight": torch.autograd.grad(loss_fn(model(x), y), model.weight)[0]}


def test_inference_mode_leaves_the_fast_method_in_place(data):
    model, loss_fn = nn.Sequential(nn.Linear(5, 3)), nn.CrossEntropyLoss()
    function = gradclock.per_sample(model, loss_fn)
    with torch.inference_mode():
        found = function(*(tensor.clone() for tensor in data))
    torch.testing.assert_close(found, by_autograd("per_sample", model, loss_fn, *data))
    assert function.method == "layerwise"


@pytest.mark.parametrize(
    ("quantity", "method"),
    [
        pytest.param(*p.values, marks=pytest.mark.slow) if "torch_compile" in p.values else p
        for p in PAIRS
        if "compiled" not in p.values[1]
    ],
)
def test_under_autocast_the_forward_pass_is_in_half_precision(quantity, method):
    loop = Loop(quantity, method)
    loop.size = 6
    x, y = loop.batch()
    full = loop.function(x, y)
    with torch.autocast(loop.device, torch.bfloat16):
        if method == "opacus_expanded":
            with pytest.raises(gradclock.Unsupported, match="same dtype"):
                loop.function(x, y)
            return
        half = loop.function(x, y)
    torch.testing.assert_close(half, full, rtol=0.05, atol=0.01)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(half, full)
    torch.testing.assert_close(loop.function(x, y), full)


@pytest.mark.parametrize("forward", ["counts", "draws"])
def test_compiling_refuses_what_it_would_bake_in_and_keeps_refusing(data, forward):
    class Changing(Net):
        def forward(self, x):
            self.temperature += forward == "counts"
            return super().forward(x) * (1 + 0 * random.random() if forward == "draws" else 1)

    function = gradclock.gradient(model := Changing(), nn.CrossEntropyLoss(), "autograd_compiled")
    for _ in range(2):
        with pytest.raises(gradclock.Unsupported, match="a recorded call cannot repeat"):
            function(*data)
    assert model.temperature == 1
