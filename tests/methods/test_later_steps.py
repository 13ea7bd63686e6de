"""What a model begins to do only after a warm-up: each result is right, or it is refused."""

import copy
import itertools
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradclock
from gradclock.torch_ext import randomness
from gradclock.torch_ext.randomness import ConstantDraws
from support import Apply, by_definition

pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH, LARGE = 4, 70_000


class Warming(nn.Module):
    """`middle` gets the model, its input and a layer's output. `on` goes from 0 to 1."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.frozen = nn.Parameter(torch.zeros(LARGE), requires_grad=False)
        self.double()
        self.middle, self.on, self.plain = middle, 0, torch.zeros(LARGE).double()
        self.tables = torch.ones(2, WIDTH).double()

    def forward(self, x):
        return self.last(self.middle(self, x, self.first(x).tanh()).tanh())


def hold_over_steps(model, method, sizes=(5, 5, 5, 8)):
    """Returns how many of the calls gave a result."""
    is_jacobian, answers = method.startswith("jac"), 0
    if is_jacobian:
        function = gradclock.jacobian(model, method)
    else:
        function = gradclock.per_sample(model, F.mse_loss, method)

    def alone(x, y):
        twin = copy.deepcopy(model)
        if is_jacobian:
            return torch.autograd.functional.jacobian(twin, x)[0, :, 0]
        return by_definition(twin, F.mse_loss, x, y)["first.weight"][0]

    for model.on, size in zip((0, 0, 1, 1), sizes, strict=True):
        x, y = torch.randn(size, WIDTH).double(), torch.randn(size, 2).double()
        x[0, 0], x[1, 1], model.tables[1] = 99, 9 * model.on, 1 + model.on
        expected, plain = (
            torch.stack(list(map(alone, x.split(1), y.split(1)))),
            copy.deepcopy(model),
        )
        with suppress(gradclock.Unsupported):
            found = function(x) if is_jacobian else function(x, y)["first.weight"]
            plain(x)
            torch.testing.assert_close(found, expected)
            torch.testing.assert_close([model.frozen, model.plain], [plain.frozen, plain.plain])
            answers += 1
    return answers


def averaged(kept, h):
    kept.data[:WIDTH].lerp_(h.detach().mean(0), 0.3)


WRITES = {
    "weight": lambda m, h: averaged(m.frozen, h),
    "tensor": lambda m, h: averaged(m.plain, h),
    "teacher": lambda m, h: averaged(m.frozen, m.first.weight),
    "numpy": lambda m, h: m.plain.numpy().__iadd__(1),
    "data": lambda m, h: setattr(m.frozen, "data", h.detach().mean(0).repeat(LARGE // WIDTH)),
}


@pytest.mark.parametrize("method", ["auto", "loop", "jacrev", "jacfwd", "vmap"])
@pytest.mark.parametrize("name", WRITES)
def test_a_large_tensor_that_is_first_written_later(name, method):
    def middle(model, x, h):
        result = h - model.frozen[:WIDTH] - model.plain[:WIDTH]
        if model.on:
            WRITES[name](model, h)
        return result

    answers = hold_over_steps(Warming(middle), method)
    assert answers == 4 or (answers == 2 and method in ("vmap", "jacfwd"))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, factor):
        ctx.factor = factor
        return h.clone()

    @staticmethod
    def backward(ctx, g):
        return -g * ctx.factor, None


def by_a_node_hook(model, x, h):
    h.grad_fn.register_prehook(lambda g: (g[0] / g[0].norm(),) if model.on else None)
    return h


def wider_mask(model, x, h):
    outliers = x > 8
    return h.masked_fill(outliers, 0) if (x == 99).any() else h


def odd_rows(model, x, h):
    h = h.clone()
    h[1::2] *= 1 + model.on
    return h


def sized_hook(model, x, h):
    h.register_hook(lambda g: g * (1 + model.on / len(g)))
    return h


def sized_slope(model, x, h):
    damped = model.first.bias / h.numel()
    return h + model.on * h * ((model.first.bias - damped).detach() + damped)


def places(h):
    return torch.arange(len(h))[:, None]


LATER = {
    "wider mask": wider_mask,
    "equal tables": lambda m, x, h: h * (m.tables[1] if x.max() > 50 else m.tables[0]),
    "first rows by a mask": lambda m, x, h: torch.where(places(h) < len(h) // 2 * m.on, -h, h),
    "first rows by a slice": lambda m, x, h: torch.cat([-h[: (n := len(h) // 2 * m.on)], h[n:]]),
    "places behind a factor": lambda m, x, h: h + m.on * (h + places(h)).tanh(),
    "size in a whole number": lambda m, x, h: h.roll(len(h) // 8, 1),
    "size in backward": lambda m, x, h: h + Reversed.apply(h, m.on / len(h)),
    "odd rows": odd_rows,
    "size in a hook": sized_hook,
    "size in a weight's slope": sized_slope,
    "node hook": by_a_node_hook,
}


@pytest.mark.parametrize("method", ["auto", "layerwise", "jacrev"])
@pytest.mark.parametrize("name", LATER)
def test_the_other_samples_or_their_number_begin_to_count(name, method):
    answers = hold_over_steps(Warming(LATER[name]), method)
    assert answers >= 2 or (method != "auto" and name in ("odd rows", "size in a weight's slope"))


NEARLY_ALIKE = {
    "a word": lambda m, x, h: F.gelu(h / 4, approximate="tanh" if len(h) > 5 else "none"),
    "a number": lambda m, x, h: F.layer_norm(h, [WIDTH], eps=2e-5 if len(h) > 5 else 1e-6),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", NEARLY_ALIKE)
def test_a_larger_batch_that_hardly_changes_the_loss(name, seed):
    torch.manual_seed(seed)
    assert hold_over_steps(Warming(NEARLY_ALIKE[name]), "auto") == 4


def counted(model, h):
    model.seen = model.seen + len(h)
    return model.seen > 12


def a_size_in_a_table(model, x, h):
    return h * (model.tables[0] * (1 + model.on * len(h)))


SIZED = {
    "a slice": lambda m, x, h: h + h[:, : 4 - m.on * (len(h) > 1)].sum(1, True),
    "a mask": lambda m, x, h: h * (torch.arange(WIDTH) < 4 - m.on * (len(h) > 1)),
    "a table": a_size_in_a_table,
    "a detach": lambda m, x, h: h + (h.detach() if m.on and h.numel() > WIDTH else h),
    "a detach before a layer": lambda m, x, h: m.first(h.detach() if counted(m, h) else h),
    "a count in backward": lambda m, x, h: Reversed.apply(h, 1.0 if counted(m, h) else 0.1),
    "a count of samples": lambda m, x, h: 2 * h if counted(m, h) else h,
    "a count that detaches": lambda m, x, h: h + (h.detach() if counted(m, h) else h),
}


@pytest.mark.parametrize("method", ["auto", "jacrev"])
@pytest.mark.parametrize("name", SIZED)
def test_a_batch_size_that_was_tried_begins_to_count(name, method):
    model = Warming(SIZED[name])
    model.seen = 0
    assert hold_over_steps(model, method, sizes=(5, 5, 5, 5)) == (4 if method == "auto" else 2)


class Masked(nn.Module):
    """A sample's tokens are equal, so a mean over any of them is the same."""

    def __init__(self, loss, is_random):
        super().__init__()
        self.layer, self.loss, self.is_random = nn.Linear(WIDTH, WIDTH).double(), loss, is_random

    def forward(self, x, counts):
        if self.is_random:
            counts = torch.rand(len(x)) * 8 + 1
        x = x[:, None].repeat(1, 9, 1)
        return self.loss(self.layer(x), x, torch.arange(9) < counts[:, None])


def mean_by_numpy(losses):
    kept = np.random.rand(*losses.shape) < 0.97
    return (losses * torch.from_numpy(kept)).sum() / int(kept.sum())


PICKED = {
    "len": lambda h, x, mask: h[mask].square().sum() / len(h[mask]),
    "nonzero": lambda h, x, mask: (h.square().sum(2) * mask).sum() / len(mask.nonzero()),
    "torch's own": lambda h, x, mask: F.kl_div(h[mask], x[mask].exp(), reduction="batchmean"),
    "capped": lambda h, x, mask: h[mask][:18].square().mean(),
    "chunks": lambda h, x, mask: sum(part.square().mean() for part in h[mask].split(20)),
    "ones": lambda h, x, mask: h[mask].square().sum() / torch.ones_like(h[mask]).sum(),
    "thinned": lambda h, x, mask: h[mask][::3].square().mean(),
    "drawn": lambda h, x, mask: h.flatten(0, 1)[torch.randperm(mask.numel())[:30]].square().mean(),
    "numpy": lambda h, x, mask: mean_by_numpy(h.square().sum(2)),
    "mean": lambda h, x, mask: h[mask].square().mean(),
}


@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize("name", PICKED)
def test_each_sample_is_divided_by_its_own_count_of_picks(name, is_random):
    model = Masked(PICKED[name], is_random)
    function = gradclock.per_sample(model, None)
    for counts in torch.tensor([[3, 3, 3, 3, 3, 3], [3, 5, 1, 4, 2, 3], [3, 9, 8, 1, 2, 3]]):
        x = torch.randn(6, WIDTH).double()
        losses = map(model, x.split(1), counts.split(1))
        expected = [torch.autograd.grad(loss, model.layer.weight)[0] for loss in losses]
        found = function({"x": x, "counts": counts}, None)["layer.weight"]
        torch.testing.assert_close(found, torch.stack(expected))
    assert name != "mean" or function.method == "layerwise"


def test_a_cap_on_the_flattened_batch_that_cuts_into_the_last_sample():
    model = Warming(None)
    model.forward = lambda x: model.first(x).flatten(0, 1)[:20].square().mean()
    function = gradclock.per_sample(model, None)
    for length in (4, 6):
        x = torch.randn(4, length, WIDTH).double()
        expected = [torch.autograd.grad(model(one), model.first.bias)[0] for one in x.split(1)]
        torch.testing.assert_close(function({"x": x}, None)["first.bias"], torch.stack(expected))


def test_a_model_that_draws_until_it_is_content_does_not_hang(monkeypatch):
    def redrawn(model, x, h):
        while torch.rand(()) > 0.3:
            pass
        return h

    monkeypatch.setattr(randomness, "_MOST_TESTS", 100)
    assert hold_over_steps(Warming(redrawn), "auto") == 4


def test_a_mask_is_not_scaled_by_what_the_other_samples_drew():
    def block(model, x, h):
        kept = (torch.rand(h.shape) < 0.9) | (torch.arange(WIDTH) == 0)
        return 0 * h + (model.first.bias * kept * kept.numel() / kept.sum()).mean(1, True)

    model = Warming(block)
    nn.init.ones_(model.first.bias)
    x, y = torch.randn(16, WIDTH).double(), torch.randn(16, 2).double()
    found = gradclock.per_sample(model, F.mse_loss)(x, y)["last.weight"]
    torch.testing.assert_close(found, by_definition(model, F.mse_loss, x, y)["last.weight"])


@pytest.mark.parametrize("method", ["auto", "loop", "jacrev"])
@pytest.mark.parametrize("make", [np.zeros, lambda count: [0] * count])
def test_a_large_array_or_list_is_put_back(make, method):
    def middle(model, x, h):
        model.counts[5] += 1
        return h / float(model.counts[5])

    model = Warming(middle)
    model.counts = make(20_000)
    assert hold_over_steps(model, method) == model.counts[5] == 4


def attended(h, rate):
    return F.scaled_dot_product_attention(*[h[..., None]] * 3, dropout_p=rate)[..., 0]


@pytest.mark.parametrize(
    "middle",
    [
        lambda m, x, h: F.dropout(h, min(0.5, h.var().item() / 2)),
        lambda m, x, h: F.dropout(h, 0.2) if x.max() > 5 else h,
        lambda m, x, h: attended(h, 0.3 if x.max() > 5 else 0.1),
    ],
)
def test_dropout_that_the_batch_steers_is_refused(middle):
    x, y = torch.randn(5, WIDTH).double(), torch.randn(5, 2).double()
    x[0] = 9
    with pytest.raises(gradclock.Unsupported, match="affect each other"):
        gradclock.clipped_sum(Warming(middle), F.mse_loss)(x, y)


def test_noise_from_the_models_own_generator_is_no_mixing():
    model = Warming(lambda m, x, h: h + torch.from_numpy(m.rng.normal(size=h.shape)))
    model.rng, function = np.random.default_rng(0), gradclock.per_sample_norm(model, F.mse_loss)
    assert function(torch.randn(5, WIDTH).double(), torch.randn(5, 2).double()).shape == (5,)


def test_an_iterator_is_refused_before_it_moves():
    model = Warming(lambda m, x, h: h * next(m.steps))
    model.steps = itertools.count()
    with pytest.raises(gradclock.Unsupported, match=r"reads an iterator \(count\)"):
        gradclock.jacobian(model)(torch.randn(5, WIDTH).double())
    assert next(model.steps) == 0


def test_a_jacobian_names_a_reentrant_checkpoint():
    model = Warming(lambda m, x, h: checkpoint(m.first, h, use_reentrant=True))
    with pytest.raises(gradclock.Unsupported, match="Pass use_reentrant=False"):
        gradclock.jacobian(model)(torch.randn(5, WIDTH).double())


def test_a_random_slope_is_noise_like_any_other():
    function = gradclock.per_sample_norm(
        Warming(lambda m, x, h: F.rrelu(h, training=True)), F.mse_loss
    )
    function(torch.randn(5, WIDTH).double(), torch.randn(5, 2).double())
    assert function.method == "ghost"


def test_attention_that_reaches_a_check_whole_still_returns_one_tensor():
    h = torch.randn(5, WIDTH)
    with torch.inference_mode(), ConstantDraws():
        found = attended(h, 0.3)
    torch.testing.assert_close(found, attended(h, 0.0))


OF_THE_NOISE = {
    "its spread": (lambda z: z / z.std(), torch.std),
    "its range": (lambda z: (z - z.min()) / (z.max() - z.min()), torch.max),
    "a fused norm": (lambda z: F.layer_norm(z, z.shape), torch.mean),
    "its order": (lambda z: (z > z.flatten().sort()[0][1]).to(z), torch.sum),
}


@pytest.mark.parametrize("name", OF_THE_NOISE)
def test_a_figure_of_the_noise_is_each_samples_own(name):
    scale, figure = OF_THE_NOISE[name]
    model = Apply(lambda x, layer: layer(x + scale(torch.randn_like(x))), nn.Linear(8, 1))
    x, function = torch.randn(6, 8), gradclock.per_sample(model, lambda output, _: output.mean())
    noise = function(x, torch.zeros(6))["layers.0.weight"][:, 0] - x
    alone = figure(scale(torch.randn(8))).expand(6)
    torch.testing.assert_close(torch.stack(list(map(figure, noise))), alone)


def test_a_draw_from_a_beta_distribution_mixes_no_samples():
    times = torch.distributions.Beta(1.5, 1.0)
    model = Apply(lambda x, layer: layer(x) * times.sample((len(x), 1)), nn.Linear(3, 2))
    function = gradclock.per_sample(model, F.mse_loss)
    function(torch.randn(6, 3), torch.randn(6, 2))
    assert function.method == "layerwise"
