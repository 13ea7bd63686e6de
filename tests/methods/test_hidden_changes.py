"""Changes that a proof on the first batch could not see, and what checking must leave alone."""

import contextvars
import os
import random
import sys
import types
from array import array
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.nn import functional as F

import gradclock
from gradclock.methods.watch import Sight, Watch
from gradclock.torch_ext import private
from support import Apply, by_definition


@pytest.fixture(autouse=True)
def traced_only(monkeypatch):
    monkeypatch.setattr(private, "compile_graph", lambda graph, _: graph)


def hold(function, model, loss_fn, x, *shared):
    y = torch.randn(len(x), 3)
    found = function((x, *shared), y)
    for name, p in model.named_parameters():
        losses = (loss_fn(model(x[i : i + 1], *shared), y[i : i + 1]) for i in range(len(x)))
        rows = [torch.autograd.grad(loss, p, materialize_grads=True)[0] for loss in losses]
        torch.testing.assert_close(found[name], torch.stack(rows))


class Regularised(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x):
        self.penalty = (output := self.layer(x)).square().sum()
        return output


def test_a_term_whose_factor_starts_at_zero():
    model, beta = Regularised(), torch.zeros(())

    def loss_fn(output, y):
        return F.mse_loss(output, y, reduction="sum") + beta * model.penalty

    function = gradclock.per_sample(model, loss_fn)
    for value in (0, 1):
        beta.fill_(value)
        hold(function, model, loss_fn, torch.randn(6, 4))


def test_a_number_returned_for_the_whole_batch_is_not_each_samples():
    model = Apply(lambda x, f: (f(x), f(x).square().sum()), nn.Linear(4, 3))
    loss_fn, data = lambda out, y: out[0].sum() + out[1].sqrt(), torch.randn(2, 6, 4)
    found = gradclock.per_sample(model, loss_fn, "layerwise")(*data)
    torch.testing.assert_close(found, by_definition(model, loss_fn, *data))


def test_a_hook_that_clamps_only_a_later_gradient():
    model, loss_fn = nn.Sequential(nn.Linear(4, 3)), nn.MSELoss()
    model[0].weight.register_hook(lambda g: g.clamp(-50, 50))
    function, x = gradclock.per_sample(model, loss_fn), torch.randn(9, 4)
    hold(function, model, loss_fn, x)
    x[1] = 100
    hold(function, model, loss_fn, x)


@dataclass(slots=True)
class Slotted:
    value: float = 1.0


def named(holder, index=0):
    return getattr(holder, f"value_{index}")


HOLDERS = {
    "omegaconf": (lambda: OmegaConf.create({"value": 1.0}), lambda c: c.value, "value"),
    "slots": (Slotted, lambda c: c.value, "value"),
    "deque": (lambda: deque([1.0]), lambda c: c[-1], None),
    "computed name": (lambda: type("Config", (), {"value_0": 1.0})(), named, "value_0"),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_setting_is_followed_wherever_it_is_kept(kind):
    make, read, name = HOLDERS[kind]
    config, loss_fn = make(), nn.MSELoss()
    model = Apply(lambda x, f: f(x) / read(config), nn.Linear(4, 3))
    function = gradclock.per_sample(model, loss_fn, "layerwise_compiled")
    hold(function, model, loss_fn, torch.randn(6, 4))
    setattr(config, name, 3.0) if name else config.append(3.0)
    hold(function, model, loss_fn, torch.randn(6, 4))


@pytest.mark.parametrize(
    "make", [list, np.array, partial(array, "d"), lambda v: dict(enumerate(v))]
)
def test_a_compiled_method_follows_a_long_table(make):
    table, loss_fn = make([2.0] * 20_000), nn.MSELoss()
    model = Apply(lambda x, f: f(x) * float(table[7]), nn.Linear(4, 3))
    function = gradclock.per_sample(model, loss_fn, "layerwise_compiled")
    for table[7] in (2.0, 5.0):
        hold(function, model, loss_fn, torch.randn(6, 4))


def test_a_compiled_method_follows_the_environment(monkeypatch):
    model, loss_fn = (
        Apply(lambda x, f: f(x) * int(os.environ["SCALE"]), nn.Linear(4, 3)),
        nn.MSELoss(),
    )
    function = gradclock.per_sample(model, loss_fn, "layerwise_compiled")
    for scale in "25":
        monkeypatch.setenv("SCALE", scale)
        hold(function, model, loss_fn, torch.randn(6, 4))


@pytest.mark.parametrize(
    ("table", "cause"),
    [(np.ones(3_000_000, np.int8), "more than 2,000,000"), (memoryview(b"12345678"), "memoryview")],
    ids=["large", "native"],
)
def test_only_a_compiled_method_refuses_what_it_cannot_see(table, cause):
    model, loss_fn = Apply(lambda x, f: f(x) * int(table[7]), nn.Linear(4, 3)), nn.MSELoss()
    hold(gradclock.per_sample(model, loss_fn), model, loss_fn, x := torch.randn(6, 4))
    with pytest.raises(gradclock.Unsupported, match=cause):
        hold(gradclock.per_sample(model, loss_fn, "vmap_compiled"), model, loss_fn, x)


@pytest.mark.parametrize("kind", [random.Random, np.random.default_rng, np.random.RandomState])
def test_compiling_refuses_a_generator_of_the_models_own(kind):
    generator = kind(0)
    model = Apply(lambda x, f: f(x) + 0 * generator.random(), nn.Linear(4, 3))
    with pytest.raises(gradclock.Unsupported, match="NumPy's random numbers"):
        gradclock.gradient(model, nn.MSELoss(), "autograd_compiled")(
            torch.randn(6, 4), torch.ones(6, 3)
        )


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.positions = nn.Linear(4, 3), nn.Embedding(6, 4)

    def forward(self, x, extra):
        return self.layer(x + self.positions(torch.arange(6)) if extra is True else x).mean(1)


def test_a_flag_in_the_batch_that_opens_a_branch():
    model, loss_fn = Optional(), nn.MSELoss()
    function = gradclock.per_sample(model, loss_fn)
    for flag in (False, True):
        hold(function, model, loss_fn, torch.randn(6, 6, 4), flag)


def test_a_list_with_a_number_for_each_sample_is_refused():
    function = gradclock.per_sample(Optional(), nn.MSELoss(), "loop")
    with pytest.raises(gradclock.Unsupported, match="Make it a tensor"):
        function((torch.randn(3, 6, 4), [6, 6, 6]), torch.randn(3, 3))


def test_a_shared_mask_may_be_as_long_as_a_later_batch():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(3, 1, 8, 0, batch_first=True, norm_first=True)

        def forward(self, x, mask):
            return self.layer(x, src_mask=mask).mean(1)

    model, loss_fn = Attending(), nn.MSELoss()
    function = gradclock.per_sample(model, loss_fn)
    for size, length in ((8, 5), (5, 5), (8, 8)):
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hold(function, model, loss_fn, torch.randn(size, length, 3), mask)


def test_a_growing_log_causes_no_further_check():
    log = {}
    model = Apply(lambda x, f: f(log.setdefault(len(log), x)), nn.Linear(4, 3))
    function = gradclock.per_sample(model, nn.MSELoss())
    for _ in range(4):
        function(torch.randn(6, 4), torch.randn(6, 3))
    assert len(log) == 4
    assert not function._inner.watch.changed()


def test_checking_leaves_no_gradient_on_a_teacher():
    teacher = nn.Linear(3, 3)
    function = gradclock.gradient(
        nn.Linear(4, 3), lambda out, y: F.mse_loss(out, teacher(y)), "func"
    )
    function(torch.randn(6, 4), torch.randn(6, 3))
    assert teacher.weight.grad is None


def test_a_recurrent_model_is_checked_again_after_an_update():
    model, loss_fn = (
        Apply(lambda x, rnn: rnn(x)[0][:, -1], nn.LSTM(4, 3, 1, True, True)),
        nn.MSELoss(),
    )
    function = gradclock.per_sample(model, loss_fn)
    for training in (True, False, True):
        function(torch.randn(6, 5, 4), torch.randn(6, 3))
        for p in model.parameters():
            p.detach().mul_(0.9)
        model.train(training)
    hold(function, model, loss_fn, torch.randn(6, 5, 4))


def trimmed_to_the_longest(x, table):
    return table(x[:, : (x != 0).sum(1).max()]).mean(1)


@pytest.mark.parametrize("method", ["auto", "loop", "microbatch"])
def test_late_padding_that_mixes_samples_is_refused(method):
    make = gradclock.gradient if method == "microbatch" else gradclock.per_sample
    function = make(Apply(trimmed_to_the_longest, nn.Embedding(9, 3)), nn.MSELoss(), method)
    x, y = torch.randint(1, 9, (8, 6)), torch.randn(8, 3)
    function(x, y)
    x[4:6, 2:] = 0
    with pytest.raises(gradclock.Unsupported):
        function(x, y)


def test_tokens_that_first_repeat_later():
    model = Apply(lambda x, table: table(x).mean(1), nn.Embedding(40, 3, scale_grad_by_freq=True))
    function, y = gradclock.gradient(model, nn.MSELoss(), "microbatch"), torch.randn(8, 3)
    function(torch.arange(40).view(8, 5), y)
    with pytest.raises(gradclock.Unsupported):
        function(torch.randint(4, (8, 5)), y)


def test_microbatch_does_not_cut_a_shared_tensor_as_long_as_the_batch():
    class Attends(nn.Linear):
        def forward(self, x, memory):
            return super().forward((x @ memory.T).softmax(-1) @ memory)

    function, memory = (
        gradclock.gradient(Attends(4, 3), nn.MSELoss(), "microbatch"),
        torch.randn(8, 4),
    )
    function((torch.randn(12, 4), memory), torch.randn(12, 3))
    with pytest.raises(gradclock.Unsupported, match="was shared"):
        function((torch.randn(8, 4), memory), torch.randn(8, 3))


FACTOR = contextvars.ContextVar("factor", default=1.0)


def by_a_late_import(x, layer):
    import late_settings

    return layer(x) * late_settings.factor * FACTOR.get()


def test_a_recording_follows_a_late_import_and_a_context_variable(monkeypatch):
    settings = types.ModuleType("late_settings")
    settings.factor = 1.0
    monkeypatch.setitem(sys.modules, "late_settings", settings)
    watch = Watch([Apply(by_a_late_import, nn.Linear(3, 3))], Sight.ALL)
    for change in (lambda: setattr(settings, "factor", 2.0), lambda: FACTOR.set(2.0)):
        assert not watch.start().changed()
        change()
        assert watch.changed()
