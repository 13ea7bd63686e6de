"""Samples that affect each other are refused, wherever and whenever that begins."""

import copy
import random
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradclock
from cases import real
from gradclock.methods.ownership import alone
from support import Apply, by_definition, hold_samples, seeds

pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH = 4


def written(h):
    twin = h.clone()
    twin[1:, 0] = h[:-1, 1]
    return twin


def through_memory(h):
    memory = torch.zeros(h.shape[1:], dtype=h.dtype)
    memory.view(-1).add_(h.flatten(1).sum(0))
    return h + memory


# Each takes a tensor of shape (B, WIDTH, WIDTH). These mix by their operators, whatever the values.
CROSSINGS = {
    "centred": lambda h: h - h.mean(0),
    "by a zero": lambda h: h + 0 * h.sum(),
    "never chosen": lambda h: torch.where(h.isnan(), h.nanmean(), h),
    "masked at random": lambda h: h.masked_fill(torch.rand_like(h) < 0.15, h.mean()),
    "swapped": lambda h: torch.where(h > 50, h[torch.arange(len(h)).roll(1)], h),
    "rolled": lambda h: h + 1e-9 * h.roll(1, 0),
    "flipped": lambda h: h * h.flip(0),
    "softmax": lambda h: h.softmax(0),
    "running sum": lambda h: h.flatten(0, 1).cumsum(0).view_as(h),
    "attention": lambda h: F.scaled_dot_product_attention(*[h.transpose(0, 1)] * 3).transpose(0, 1),
    "batch norm": lambda h: F.batch_norm(h, None, None, training=True),
    "layer norm": lambda h: F.layer_norm(h, h.shape),
    "pooled": lambda h: F.avg_pool1d(h.permute(1, 2, 0), 3, 1, 1).permute(2, 0, 1),
    "similar": lambda h: h + (h[:, 0] @ h[:, 0].T).amax(1)[:, None, None],
    "distances": lambda h: h + torch.cdist(h[:, 0], h[:, 1]).sum(1)[:, None, None],
    "wrong reshape": lambda h: h.transpose(0, 1).reshape(h.shape),
    "first sample": lambda h: h - h[0],
    "clamped": lambda h: h.clamp(max=h.max() + 1),
    "integers": lambda h: h / (h > 0).sum().clamp(min=1),
    "by class": lambda h: (
        h + h.new_zeros(1, WIDTH, WIDTH).index_add(0, torch.zeros(len(h), dtype=torch.long), h)
    ),
    "written": written,
    "through memory": through_memory,
}
# These mix by what Python, or a sort, makes of the values. On some batches they do not.
DETOURS = {
    "branch": lambda h: h / 2 if h.max() > h.new_tensor(1.5) else h,
    "item": lambda h: h / h.abs().max().item(),
    "list": lambda h: h + h.new_tensor(h[:, 0, 0].tolist()[::-1])[:, None, None],
    "numpy": lambda h: h - torch.from_numpy(np.median(h.detach().numpy(), 0)),
    "floats": lambda h: h * torch.tensor([h[0, 0, 0], *[1] * (WIDTH - 1)]),
    "count": lambda h: h * len(h[h > 1]),
    "any picked": lambda h: h.tanh() if h[h > 2].numel() else h,
    "rank": lambda h: h * h[:, 0, 0].argsort().argsort()[:, None, None],
    "equal": lambda h: h if torch.equal(h, h.clamp(max=2)) else -h,
    "size": lambda h: h / len(h),
    "no rule": lambda h: h.renorm(2, 1, 1.0),
}
HARMLESS = [
    lambda h, w: h @ w,
    lambda h, w: h.tanh() + w[0],
    lambda h, w: F.layer_norm(h, [WIDTH], w[0], w[1]),
    lambda h, w: (h.transpose(0, 1).flatten(0, 1) @ w).view(WIDTH, -1, WIDTH).transpose(0, 1),
    lambda h, w: F.conv1d(h, w[..., None]),
    lambda h, w: torch.cat([w[:1].expand(len(h), 1, -1), h[:, 1:]], 1) + h,
    lambda h, w: F.scaled_dot_product_attention(h, h @ w, h),
    lambda h, w: h[torch.arange(len(h)), h[:, 0].argmax(1)][:, None] * w + h,
]


class Planted(nn.Module):
    def __init__(self, r, mix, with_gradient):
        super().__init__()
        self.steps = r.choices(HARMLESS, k=r.randint(1, 4))
        self.weights = nn.Parameter(torch.randn(len(self.steps), WIDTH, WIDTH).double() / 2)
        self.place, self.mix, self.with_gradient = r.randint(0, len(self.steps)), mix, with_gradient
        self.is_on = False

    def forward(self, x, y=None):
        for i, step in enumerate([*self.steps, None]):
            if i == self.place and self.is_on:
                x = self.mix(x) if self.with_gradient else x + self.mix(x.detach())
            x = step(x, self.weights[i]) if step else x
        return x if y is None else {"loss": F.mse_loss(x, y)}


def jacobians(model, x):
    each = (torch.autograd.functional.jacobian(model, row[None]) for row in x)
    return torch.stack([rows[0, :, :, 0] for rows in each])


def hold_on_a_new_batch(function, model, way, size):
    x, y = torch.randn(2, size, WIDTH, WIDTH).double()
    if way == "jacobian":
        return torch.testing.assert_close(function(x), jacobians(model, x))
    loss_fn, data = (None, ({"x": x, "y": y}, None)) if way == "own" else (F.mse_loss, (x, y))
    hold_samples(function(*data), by_definition(model, loss_fn, *data))


@pytest.mark.parametrize("seed", seeds(2 * len(CROSSINGS | DETOURS), 20 * len(CROSSINGS | DETOURS)))
def test_no_result_is_wrong_wherever_and_whenever_mixing_begins(seed):
    r, mixes = random.Random(seed), CROSSINGS | DETOURS
    torch.manual_seed(seed)
    turn, index = divmod(seed, len(mixes))
    name, way = list(mixes)[index], r.choice(["given", "own", "jacobian"])
    model = Planted(r, mixes[name], with_gradient=turn % 2)
    if way == "jacobian":
        function = gradclock.jacobian(model, r.choice(["auto", "jacrev", "jacfwd"]))
    else:
        function = gradclock.sample_gradients(model, None if way == "own" else F.mse_loss)
    for _ in range(r.randint(0, 2)):
        hold_on_a_new_batch(function, model, way, r.choice([2, WIDTH, 7]))
        assert way == "jacobian" or function.method == "layerwise"
    model.is_on = True
    for size in (r.choice([WIDTH, 9]), 5):
        if name in CROSSINGS and (way != "own" or model.place < len(model.steps)):
            with pytest.raises(gradclock.Unsupported, match="affect each other"):
                hold_on_a_new_batch(function, model, way, size)
        elif "random" not in name:
            with suppress(gradclock.Unsupported):
                hold_on_a_new_batch(function, model, way, size)


@pytest.mark.parametrize("method", ["auto", "layerwise", "vmap", "loop", "opacus_hooks"])
@pytest.mark.parametrize("name", ["by a zero", "never chosen", "masked at random", "item"])
def test_every_method_refuses_and_names_the_layer_and_its_line(name, method):
    mix = (CROSSINGS | DETOURS)[name]
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Apply(mix), nn.Linear(WIDTH, WIDTH))
    where = rf"Layer '1' \(Apply\) at .*test_mixing.py:{mix.__code__.co_firstlineno} makes samples"
    with pytest.raises(gradclock.Unsupported, match=where):
        gradclock.clipped_sum(model, nn.MSELoss(), method=method)(*torch.randn(2, 6, WIDTH, WIDTH))


@pytest.mark.parametrize("outlier", range(6))
def test_one_sample_that_turns_a_branch_is_found_in_any_place(outlier):
    model = Apply(lambda x, f: f(x / 255 if x.max() > 1 else x), nn.Linear(3, 3).double())
    function, (x, y) = gradclock.per_sample(model, nn.MSELoss()), torch.rand(2, 6, 3).double()
    for inputs in (x, 2 + x):  # each sample alone would go the same way
        torch.testing.assert_close(
            function(inputs, y), by_definition(model, nn.MSELoss(), inputs, y)
        )
    x[outlier, 0] = 1.01
    with pytest.raises(gradclock.Unsupported, match="affect each other"):
        function(x, y)


def test_a_branch_that_changes_only_the_gradient_is_found():
    def forward(x, first, second):
        return second(first(x).detach() if x.max() > 1 else first(x))

    model = Apply(forward, nn.Linear(3, 3), nn.Linear(3, 3)).double()
    function, (x, y) = gradclock.per_sample(model, nn.MSELoss()), torch.rand(2, 9, 3).double()
    function(x, y)
    x[3, 0] = 2
    with suppress(gradclock.Unsupported):
        torch.testing.assert_close(function(x, y), by_definition(model, nn.MSELoss(), x, y))


def test_a_limit_that_one_sample_brings_on_is_tried_in_each_batch():
    model = Apply(lambda x, f: f(x.clamp(max=0.5) if x.max() > 1 else x), nn.Linear(3, 3).double())
    function = gradclock.per_sample(model, nn.MSELoss(), "layerwise")
    x, y = torch.rand(2, 6, 3).double() / 2
    x[0, 0] = 2
    torch.testing.assert_close(function(x, y), by_definition(model, nn.MSELoss(), x, y))
    x[4, 0] = 0.9
    with pytest.raises(gradclock.Unsupported, match="affect each other"):
        function(x, y)


def test_samples_that_first_meet_in_another_thread():
    def forward(x, layer):
        return layer(x * pool.submit(lambda: 1 / x.max().clamp(min=1)).result())

    model = Apply(forward, nn.Linear(3, 3).double())
    function, (x, y) = gradclock.per_sample(model, nn.MSELoss()), torch.rand(2, 9, 3).double()
    with ThreadPoolExecutor(1) as pool:
        for x[3, 0] in (0.5, 2):
            torch.testing.assert_close(function(x, y), by_definition(model, nn.MSELoss(), x, y))


def by_the_batchs_norm(g):
    return g * (20 / g.norm()).clamp(max=1)


class Limited(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * 20 / g.norm() if g.norm() > 20 else g


def hooked(h):
    h.register_hook(by_the_batchs_norm)
    return h


def with_a_module_hook():
    (layer := nn.Tanh()).register_full_backward_hook(lambda _, g, __: (by_the_batchs_norm(g[0]),))
    return layer


@pytest.mark.parametrize(
    "make", [lambda: Apply(Limited.apply), lambda: Apply(hooked), with_a_module_hook]
)
def test_samples_that_first_meet_in_a_later_backward(make):
    model = nn.Sequential(nn.Linear(3, 3), make(), nn.Linear(3, 3)).double()
    function, (x, y) = gradclock.per_sample(model, nn.MSELoss()), torch.randn(2, 9, 3).double()
    for y[3] in (0, 1000):
        torch.testing.assert_close(function(x, y), by_definition(model, nn.MSELoss(), x, y))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.scale = max(9, h.abs().max().item())
        return h.clone()

    @staticmethod
    def backward(ctx, g):
        return g / ctx.scale


class Damped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.clone()

    @staticmethod
    def backward(ctx, g):
        return g / 10 if ctx.saved_tensors[0].abs().max() > 9 else g


class Clamped(Limited):
    @staticmethod
    def backward(ctx, g):
        return g.clamp(-0.001, 0.001)


def running_peak(model, x, h):
    model.peak = max(model.peak, x.abs().max().item())
    return h / model.peak


def sticky(model, x, h):
    model.peak = 9 if x.abs().max() > 3 else model.peak
    return h / model.peak


def scaled_by_a_hook(model, x, h):
    peak = max(3, x.abs().max().item())
    h.register_hook(lambda g: g / peak)
    return h


def caught(model, x, h):
    with suppress(IndexError):
        return h * torch.linspace(1, 2, 4)[x.abs().amax((1, 2)).long(), None, None]
    return h


def factored(model, x, h):
    with suppress(RuntimeError):
        return h @ torch.linalg.cholesky(200 * torch.eye(WIDTH) - x.mT @ x) / 10
    return h


def by_degree(model, x, h):
    kinds = (x[..., 0] > 0) + 2 * torch.arange(len(x))[:, None]
    return h / torch.bincount(kinds.flatten(), minlength=2 * len(x))[kinds, None]


# Each is given the model, its input and a layer's output. None gives a tensor to another sample.
ROUNDABOUTS = {
    **{
        f.__name__: f for f in (running_peak, sticky, scaled_by_a_hook, caught, factored, by_degree)
    },
    "scaled in backward": lambda model, x, h: Scaled.apply(h),
    "damped in backward": lambda model, x, h: Damped.apply(h),
    "clamped in backward": lambda model, x, h: Clamped.apply(h),
    "width": lambda model, x, h: h / F.one_hot((x.abs().amax((1, 2)) > 3).long()).shape[1],
    "first length": lambda model, x, h: h[:, : 5 - 2 * (x.abs().amax((1, 2)) > 3).long()[0]],
}


class Roundabout(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.middle, self.peak = middle, 3

    def forward(self, x):
        return self.last(self.middle(self, x, self.first(x)).tanh()).mean(1)


@pytest.mark.parametrize("method", ["auto", "loop", "vmap", "opacus_hooks", "jacobian"])
@pytest.mark.parametrize("name", ROUNDABOUTS)
def test_a_value_that_reaches_the_others_by_state_backward_or_an_error(name, method):
    model, loss_fn = Roundabout(ROUNDABOUTS[name]).double(), nn.MSELoss()
    is_jacobian = method == "jacobian"
    function = (
        gradclock.jacobian(model) if is_jacobian else gradclock.per_sample(model, loss_fn, method)
    )

    def by_itself(x, y):
        twin = copy.deepcopy(model)
        if is_jacobian:
            return torch.autograd.functional.jacobian(twin, x)[0, :, 0]
        return by_definition(twin, loss_fn, x, y)["first.weight"][0]

    answers = 0
    for outliers in ([], [3], range(5), [1]):
        x, y = torch.randn(5, 5, WIDTH).clamp(-2, 2).double(), torch.randn(5, 2).double()
        x[list(outliers)] *= 30
        expected = torch.stack(list(map(by_itself, x.split(1), y.split(1))))
        with suppress(gradclock.Unsupported):
            found = function(x) if is_jacobian else function(x, y)["first.weight"]
            torch.testing.assert_close(found, expected)
            answers += 1
    if name in ("by_degree", "clamped in backward") and method in ("auto", "loop"):
        assert answers == 4


def test_an_attribute_that_is_set_between_calls_outlives_a_trial():
    model = Roundabout(lambda m, x, h: setattr(m, "peak", x.max().item()) or h).double()
    function, y = gradclock.per_sample(model, nn.MSELoss()), torch.randn(5, 2).double()
    for step in range(3):
        model.note = step
        function(torch.randn(5, 5, WIDTH).double() * (step + 1) ** 2, y)
        assert model.note == step


def test_a_librarys_test_of_its_mask_costs_no_further_pass(monkeypatch):
    model, inputs, *_ = real.bert_classifier(4)
    function = gradclock.per_sample_norm(model, None)
    for short in (1, 2):
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        inputs["attention_mask"][short, 2:] = 0
        assert function(inputs, None).isfinite().all()
        monkeypatch.setattr(alone, "Trial", lambda *_: pytest.fail("a sample was run alone"))


class Attending(nn.Linear):
    slope = 0.0

    def forward(self, x, mask, y):
        steps = self.slope * torch.arange(3).double()
        bias = None if mask.all() else torch.where(mask, steps, -1e9)[:, None]
        classes = super().forward(F.one_hot(x.argmax(2), WIDTH).double())
        return {"loss": F.mse_loss(F.scaled_dot_product_attention(x, classes, x, bias), y)}


def test_a_models_own_test_of_its_mask_is_tried_in_each_batch():
    model, (x, y) = Attending(WIDTH, WIDTH).double(), torch.randn(2, 6, 3, WIDTH).double()
    inputs = {"x": x, "mask": torch.ones(6, 3, dtype=torch.bool), "y": y}
    inputs["mask"][1, 2:] = False
    function = gradclock.sample_gradients(model, None, "layerwise")
    for _ in range(2):
        hold_samples(function(inputs, None), by_definition(model, None, inputs, None))
    model.slope = 0.5
    with pytest.raises(gradclock.Unsupported, match="affect each other"):
        function(inputs, None)


def test_statistics_that_are_only_logged_mix_nothing():
    def forward(x, layer):
        model.seen = (h := layer(x)).detach() - h.detach().mean(0)
        return h

    model, data = Apply(forward, nn.Linear(3, 3).double()), torch.randn(2, 6, 3).double()
    found = gradclock.per_sample(model, nn.MSELoss(), "layerwise")(*data)
    torch.testing.assert_close(found, by_definition(model, nn.MSELoss(), *data))


def test_a_loss_that_adds_up_its_samples_in_a_loop_mixes_nothing():
    def loss_fn(output, y):
        return sum(F.mse_loss(a, b) for a, b in zip(output, y, strict=True)) / len(y)

    model, data = Apply(lambda x, f: f(x), nn.Linear(3, 3).double()), torch.randn(2, 6, 3).double()
    found = gradclock.per_sample(model, loss_fn, "layerwise")(*data)
    torch.testing.assert_close(found, by_definition(model, loss_fn, *data))


def test_tensors_are_left_as_they_were_after_a_failure():
    before = dict(vars(torch.Tensor))
    with pytest.raises(ZeroDivisionError):
        gradclock.per_sample(
            Apply(lambda x, f: f(x[x > 0]) if 1 / 0 else x, nn.Linear(3, 3)), nn.MSELoss()
        )(*torch.randn(2, 6, 3))
    assert dict(vars(torch.Tensor)) == before


class Keeping(nn.Linear):
    """Keeps something of each pass in the way that `keep` says, and scales its output by that."""

    def __init__(self, kind):
        super().__init__(WIDTH, 2, dtype=torch.float64)
        make, self.keep = KEEPERS[kind]
        self.kept = make()

    def forward(self, x):
        h = super().forward(x)
        return h * (1 + self.keep(self, h.detach()))


KEEPERS = {
    "deque": (lambda: deque(maxlen=99), lambda m, h: m.kept.append(h) or len(m.kept)),
    "set": (set, lambda m, h: (len(m.kept), m.kept.update(h.flatten().tolist()))[0]),
    "counter": (Counter, lambda m, h: (m.kept.total(), m.kept.update(h.argmax(1).tolist()))[0]),
    "array": (
        lambda: np.zeros(1),
        lambda m, h: (m.kept[0], np.add(m.kept, h.sum().item(), m.kept))[0],
    ),
    "tensor": (lambda: torch.zeros(()), lambda m, h: m.kept.data.add_(1).clone()),
    "weight": (lambda: nn.Parameter(torch.ones(()), False), lambda m, h: m.kept.mul_(0.9).clone()),
    "data": (
        lambda: nn.Parameter(torch.ones(()), False),
        lambda m, h: setattr(m.kept, "data", m.kept.data * 0.9) or m.kept.clone(),
    ),
}


@pytest.mark.parametrize("method", ["auto", "loop"])
@pytest.mark.parametrize("kind", KEEPERS)
def test_each_sample_starts_from_the_same_state_and_one_pass_is_left(kind, method):
    model, loss_fn = Keeping(kind), nn.MSELoss()
    function = gradclock.per_sample(model, loss_fn, method)
    for _ in range(3):
        x, y, plain = (
            torch.randn(5, WIDTH).double(),
            torch.randn(5, 2).double(),
            copy.deepcopy(model),
        )
        rows = [
            by_definition(copy.deepcopy(model), loss_fn, *sample)["weight"]
            for sample in zip(x.split(1), y.split(1), strict=True)
        ]
        torch.testing.assert_close(function(x, y)["weight"], torch.cat(rows))
        plain(x)
        assert repr(model.kept).count(",") == repr(plain.kept).count(",")
        torch.testing.assert_close(copy.deepcopy(model)(x), plain(x))


def through_numpy(gate, x):
    peak = np.full(1, 9.0)
    torch.from_numpy(peak).copy_((gate * 30 * x.abs()).max().clamp(min=9))
    return x / torch.tensor(peak)


def ragged(gate, x):
    rows = [row[row > (-1 if gate else -9)] for row in x]
    return x * nn.utils.rnn.pad_sequence(rows, batch_first=True).mean(1, keepdim=True)


GATED = {
    "batch size": lambda gate, x: x * (1 + gate / len(x)),
    "place": lambda gate, x: x + gate * torch.arange(len(x))[:, None],
    "numpy": through_numpy,
    "ragged": ragged,
}


@pytest.mark.parametrize("method", ["auto", "layerwise", "opacus_hooks"])
@pytest.mark.parametrize("name", GATED)
def test_what_a_gate_hid_in_the_first_batch(name, method):
    model = Apply(lambda x, f: f(GATED[name](model.gate, x)), nn.Linear(WIDTH, 2).double())
    model.register_buffer("gate", torch.zeros(()))
    function = gradclock.per_sample(model, nn.MSELoss(), method)
    x, y = torch.randn(6, WIDTH).double(), torch.randn(6, 2).double()
    if name == "batch size" and method != "auto":  # it shows even while the gate is shut
        with pytest.raises(gradclock.Unsupported, match="batch's size"):
            function(x, y)
    else:
        torch.testing.assert_close(function(x, y), by_definition(model, nn.MSELoss(), x, y))
    model.gate.fill_(1)
    with suppress(gradclock.Unsupported):
        torch.testing.assert_close(function(x, y), by_definition(model, nn.MSELoss(), x, y))
