"""`sample_gradients` and `clipped_sum`, and what every per-sample function owes its caller."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import sleep

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import gradclock
from gradclock.torch_ext import private
from support import METHODS, Apply, by_definition, hold_samples, norms_of

OURS = ["layerwise", "vmap", "loop"]
LOSS = nn.CrossEntropyLoss()
pytestmark = pytest.mark.filterwarnings("ignore")


def perceptron(*middle):
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), *middle, nn.Linear(6, 3)).double()


def general(*middle):
    """The same, in a form that the shortcut for perceptrons does not take."""
    return Apply(lambda x, f: f(x), perceptron(*middle))


def data(size=8):
    return torch.randn(size, 6).double(), torch.randint(3, (size,))


def clipped(gradients, max_norm):
    factors = (max_norm / norms_of(gradients)).clamp(max=1)
    return {name: torch.tensordot(factors, g, 1) for name, g in gradients.items()}


def clipping_methods():
    for name, method in METHODS.items():
        if "clipped_sum" in method.quantities:
            yield pytest.param(name, marks=[pytest.mark.gpu] * method.graph)


@pytest.mark.end_to_end
@pytest.mark.parametrize("build", [perceptron, general])
@pytest.mark.parametrize("method", list(clipping_methods()))
def test_a_clipped_sum_follows_training(method, build, monkeypatch):
    monkeypatch.setattr(private, "compile_graph", lambda graph, _: graph)
    device = "cuda" if METHODS[method].graph else "cpu"
    model = build().to(device)
    clip = gradclock.clipped_sum(model, LOSS, 1.5, method)
    for size in (8, 8, 0, 1, 5):
        x, y = (t.to(device) for t in data(size))
        total = clip(x, y)
        torch.testing.assert_close(total.losses, F.cross_entropy(model(x), y, reduction="none"))
        if not size:
            assert total.norms.shape == (0,) and not any(g.any() for g in total.values())
            continue
        expected = by_definition(model, LOSS, x, y)
        torch.testing.assert_close(
            [dict(total), total.norms], [clipped(expected, 1.5), norms_of(expected)]
        )
        with torch.no_grad():
            for name, p in model.named_parameters():
                p -= 0.1 * total[name]


@pytest.mark.parametrize("build", [perceptron, general])
@pytest.mark.parametrize("method", OURS)
def test_all_figures_come_from_one_dropout_draw(method, build):
    samples = gradclock.sample_gradients(build(nn.Dropout()), LOSS, method)(*(batch := data()))
    dense = samples.dense()
    hold_samples(samples, dense)
    # The last bias's gradient holds the chance that the model gave to the right class.
    missed = -list(dense.values())[-1].gather(1, batch[1][:, None])[:, 0]
    torch.testing.assert_close(samples.losses, -(1 - missed).log())


@pytest.mark.parametrize(
    "noisy", [lambda x: nn.functional.dropout(x), lambda x: x + torch.randn(x.shape) / 10]
)
def test_noise_is_not_taken_for_a_samples_place(noisy):
    passes = []
    model = general(Apply(lambda x: passes.append(len(x)) or noisy(x)))
    function = gradclock.sample_gradients(model, LOSS, "layerwise")
    function(*data())
    passes.clear()
    function(*data())
    assert passes == [8]


def test_a_call_is_one_pass_each_way():
    passes = []

    def counted(x, first, second):
        passes.append("forward")
        (hidden := first(x)).register_hook(lambda _: passes.append("backward"))
        return second(hidden.tanh())

    model = Apply(counted, nn.Linear(6, 6), nn.Linear(6, 3)).double()
    function = gradclock.sample_gradients(model, LOSS)
    function(*data())
    passes.clear()
    samples = function(*data())
    samples.weighted_sum(1 / samples.norms()), samples.dense()
    assert passes == ["forward", "backward"]


@pytest.mark.parametrize("build", [perceptron, general])
@pytest.mark.parametrize("method", OURS)
@pytest.mark.parametrize("size", [1, 8])
def test_results_can_be_changed_and_outlive_a_step(method, build, size):
    model, batch = build(nn.LayerNorm(6)), data(size)
    expected = by_definition(model, LOSS, *batch)
    samples = gradclock.sample_gradients(model, LOSS, method)(*batch)
    for result in (samples.dense(), samples.weighted_sum(torch.ones(size)), model.state_dict()):
        for tensor in result.values():
            tensor.zero_()
    hold_samples(samples, expected)


@pytest.mark.parametrize("learnt_input", [False, True])
def test_samples_outlive_their_batch_and_the_weights(learnt_input):
    model, (x, y) = perceptron(), data()
    if learnt_input:
        model = Apply(lambda x, f, g: f(x) + f(g.bias.expand(len(x), -1)), model, model[0])
    expected, samples = by_definition(model, LOSS, x, y), gradclock.sample_gradients(model, LOSS)
    samples = samples(x, y)
    for tensor in (x, *model.parameters()):
        tensor.data.zero_()
    hold_samples(samples, expected)


def test_an_activation_that_was_overwritten_is_refused():
    model, seen = general(), []
    model.layers[0][1].register_forward_hook(lambda module, x, made: seen.append(made.detach()))
    samples = gradclock.sample_gradients(model, LOSS)(*data())
    for activation in seen:
        activation.zero_()
    with pytest.raises(gradclock.Unsupported, match="changed in place"):
        samples.dense()


@pytest.mark.parametrize("build", [perceptron, general])
@pytest.mark.parametrize("method", OURS)
@pytest.mark.parametrize("first", [True, False])
def test_a_gradient_that_is_not_finite_is_never_summed(method, build, first):
    model, (x, y) = build(), data()
    clip = gradclock.clipped_sum(model, LOSS, method=method)
    take = gradclock.sample_gradients(model, LOSS, method)
    if not first:
        clip(x, y), take(x, y)
    x[2, 0], others = torch.nan, torch.arange(8) != 2
    with pytest.raises(gradclock.Unsupported, match="sample 2 is not finite"):
        clip(x, y)
    with pytest.raises(gradclock.Unsupported, match="sample 2 is not finite"):
        take(x, y).weighted_sum(torch.ones(8))
    expected = {n: g.sum(0) for n, g in by_definition(model, LOSS, x[others], y[others]).items()}
    torch.testing.assert_close(take(x, y).weighted_sum(others), expected)


class Tagger(nn.Linear):
    def __init__(self, loss):
        super().__init__(4, 5, dtype=torch.float64)
        self.loss = loss

    def forward(self, x, labels):
        return {"loss": self.loss(self, super().forward(x), labels)}


def flat(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def masked_mean(model, logits, labels):
    return (logits.square().sum(2) * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=1)


OWN_LOSSES = {
    "mean": lambda m, y, t: flat(y, t),
    "sum": lambda m, y, t: flat(y, t, reduction="sum"),
    "over the size": lambda m, y, t: flat(y, t, reduction="sum") / len(y),
    "class weights": lambda m, y, t: flat(y, t, weight=torch.arange(1.0, 6).double()),
    "log-likelihood": lambda m, y, t: F.nll_loss(y.log_softmax(2).mT, t),
    "picked": lambda m, y, t: F.cross_entropy(y[t >= 0] * m.bias, t[t >= 0]),
    "picked mean": lambda m, y, t: y.flatten(0, 1)[t.flatten() >= 0].square().mean(),
    "picked errors": lambda m, y, t: F.mse_loss(
        y[..., 0].masked_select(t >= 0), t[t >= 0].double()
    ),
    "positions": lambda m, y, t: y.transpose(0, 1)[torch.where(t.T >= 0)].exp().sum(),
    "aligned": lambda m, y, t: F.ctc_loss(
        y.log_softmax(2).transpose(0, 1),
        t[:, :1].clamp(min=1),
        torch.full_like(t[:, 0], 3),
        (t[:, 0] >= 0).long(),
    ),
    "masked mean": masked_mean,
    "two terms": lambda m, y, t: flat(y, t) + 0.3 * y.abs().mean(),
    "weighted terms": lambda m, y, t: (
        torch.stack([masked_mean(m, y, t), y.mean()]) * m.bias[:2].exp()
    ).sum(),
    "accumulated": lambda m, y, t: torch.zeros(1, dtype=y.dtype).add_(flat(y, t)).add_(y.mean()),
    "logged": lambda m, y, t: ((y.argmax(2) == t).double().mean().item(), 0.5 * flat(y, t))[1],
    "decay": lambda m, y, t: flat(y, t) + m.weight.square().sum(),
    "root": lambda m, y, t: y.square().mean().sqrt(),
}


@pytest.mark.parametrize("name", OWN_LOSSES)
def test_a_models_own_loss_with_padding_that_comes_later(name):
    model = Tagger(OWN_LOSSES[name])
    function = gradclock.sample_gradients(model, None, "layerwise")
    for size, padded in ((3, False), (3, True), (6, True)):
        inputs = {"x": torch.randn(size, 3, 4).double(), "labels": torch.randint(5, (size, 3))}
        if padded:
            inputs["labels"][0, 1:] = inputs["labels"][2] = -100
        hold_samples(function(inputs), by_definition(model, None, inputs, None))


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, y, t: y[t >= 0][:, None].mT.flatten().mean(),
        lambda m, y, t: flat(y, t, reduction="sum") / (t >= 0).sum().item(),
        lambda m, y, t: flat(y, t, reduction="sum") / max(1, len(t[t >= 0])),
        lambda m, y, t: flat(y, t, reduction="sum") / sum((t >= 0).sum(1).tolist()),
        lambda m, y, t: torch.cat(
            [a[: sum(n >= 0 for n in b.tolist())] for a, b in zip(y, t, strict=True)]
        ).mean(),
    ],
)
@pytest.mark.parametrize("later", [3, 4])
def test_an_own_loss_that_hides_its_samples_is_still_right(loss, later):
    function = gradclock.sample_gradients(model := Tagger(loss), None)
    for length, padded in ((3, False), (later, True)):
        inputs = {"x": torch.randn(4, length, 4).double(), "labels": torch.randint(5, (4, length))}
        if padded:  # the number of labels still divides by that of the samples
            inputs["labels"][:2, -2:] = -100
        hold_samples(function(inputs), by_definition(model, None, inputs, None))


def by_length(model, logits, labels):
    order = (labels >= 0).sum(1).argsort(stable=True)
    return flat(logits[order], labels[order])


def trimmed(model, logits, labels):
    longest = int((labels >= 0).sum(1).max())
    return flat(logits[:, :longest], labels[:, :longest], reduction="none").mean()


@pytest.mark.parametrize("method", ["auto", "layerwise_compiled"])
@pytest.mark.parametrize(
    "loss",
    [
        by_length,
        trimmed,
        lambda m, y, t: flat(y.transpose(0, 1), t.T),
        lambda m, y, t: y.square().sum() / max(1, int((t < 0).sum())),
    ],
)
def test_a_batch_speaks_only_for_what_it_has(loss, method, monkeypatch):
    monkeypatch.setattr(private, "compile_graph", lambda graph, _: graph)
    function = gradclock.per_sample(model := Tagger(loss), None, method)
    for length, padded in ((1, False), (5, False), (5, True), (1, False), (5, True)):
        inputs = {"x": torch.randn(9, length, 4).double(), "labels": torch.randint(5, (9, length))}
        if padded:
            inputs["labels"][5, 1:] = inputs["labels"][6, 2:] = -100
        with suppress(*[RuntimeError] * (method != "auto")):
            torch.testing.assert_close(function(inputs), by_definition(model, None, inputs, None))


def test_a_term_that_a_sample_alone_would_skip():
    def loss(model, logits, labels):
        count = (positive := labels > 0.5).sum()
        return logits.square().mean() + ((logits[..., 0] * positive).sum() / count if count else 0)

    function = gradclock.per_sample(Tagger(loss), None, "layerwise")
    inputs = {"x": torch.randn(4, 3, 4).double(), "labels": 0.6 + torch.rand(4, 3)}
    function(inputs)
    inputs["labels"][1] = 0
    with pytest.raises(gradclock.Unsupported):
        function(inputs)


def test_a_batch_of_one_or_two_changes_nothing():
    passes = []

    def cached(model, logits, labels):
        passes.append(len(labels))
        return flat(torch.cat([logits.new_empty(0), logits], 1), labels)

    function = gradclock.clipped_sum(Tagger(cached), None)
    for size in (6, 1, 2, 6):
        passes.clear()
        function({"x": torch.randn(size, 3, 4).double(), "labels": torch.randint(5, (size, 3))})
        assert function.method == "layerwise"
    assert passes == [6]


class Swap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.transpose(0, 1).contiguous()

    backward = forward


def test_an_own_function_may_swap_axes_of_one_length():
    model = Apply(lambda x, f, g: g(Swap.apply(f(x))).sum(0), nn.Linear(6, 6), nn.Linear(6, 3))
    function = gradclock.per_sample(model.double(), LOSS, "layerwise")
    for size in (8, 5):
        x, y = torch.randn(size, 5, 6).double(), torch.randint(3, (size,))
        torch.testing.assert_close(function(x, y), by_definition(model, LOSS, x, y))


@pytest.mark.parametrize(
    ("arrange", "loss_fn"),
    [
        (lambda y: y.flatten(0, 1), lambda y, t: F.cross_entropy(y, t.flatten())),
        (lambda y: y.transpose(0, 1), lambda y, t: F.cross_entropy(y.mT, t.T)),
        (lambda y: y.transpose(0, 1), lambda y, t: flat(y, t.T)),
    ],
)
def test_outputs_with_no_row_for_each_sample(arrange, loss_fn):
    model = Apply(lambda x, f: arrange(f(x)), perceptron())
    function = gradclock.per_sample(model, loss_fn, "layerwise")
    for size in (5, 8):
        x, y = torch.randn(size, 5, 6).double(), torch.randint(3, (size, 5))
        torch.testing.assert_close(function(x, y), by_definition(model, loss_fn, x, y))


@pytest.mark.parametrize("method", OURS)
def test_a_sample_with_no_label_has_no_gradient(method):
    model, x, labels = nn.Linear(4, 5).double(), torch.randn(4, 3, 4).double(), torch.ones(4, 3)
    labels[1] = -100
    samples = gradclock.sample_gradients(model, flat, method)(x, labels.long())
    assert samples.norms()[1] == 0
    hold_samples(samples, by_definition(model, flat, x, labels.long()))


@pytest.mark.parametrize("method", ["layerwise", "loop"])
def test_under_autocast(method):
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.LayerNorm(4), nn.Flatten(), nn.Linear(16, 3))
    x, y = torch.randn(5, 2, 6), torch.randint(3, (5,))
    with torch.autocast("cpu"):
        samples = gradclock.sample_gradients(model, LOSS, method)(x, y)
    assert {g.dtype for g in samples.dense().values()} == {torch.float32}
    hold_samples(samples, exact := by_definition(model, LOSS, x, y), 3e-2)
    assert not torch.allclose(samples.dense()["0.weight"], exact["0.weight"], atol=1e-5)


def test_an_empty_batch_has_no_rows():
    assert gradclock.per_sample(general(), LOSS)(*data(0))["layers.0.2.weight"].shape == (0, 3, 6)
    assert gradclock.per_sample_norm(general(), LOSS)(*data(0)).shape == (0,)


@pytest.mark.parametrize("method", OURS)
def test_inputs_that_require_grad_get_none(method):
    model, (x, y) = general(), data()
    found = gradclock.per_sample(model, LOSS, method)(x.requires_grad_(), y)
    assert x.grad is None
    torch.testing.assert_close(found, by_definition(model, LOSS, x, y))


@pytest.mark.parametrize("method", OURS)
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
    ],
)
def test_a_derived_weight_is_left_as_one_pass_leaves_it(change, method):
    def build():
        torch.manual_seed(0)
        change((model := perceptron())[0])
        with torch.no_grad():  # so that spectral norm's estimate is far from settled
            for p in model[0].parameters():
                p.add_(torch.randn_like(p))
        return model

    model, twin, (x, y) = build(), build(), data(4)
    rows = [by_definition(build(), LOSS, x[i : i + 1], y[i : i + 1]) for i in range(4)]
    found = gradclock.per_sample(model, LOSS, method)(x, y)
    twin(x)
    torch.testing.assert_close(found, {n: torch.cat([row[n] for row in rows]) for n in rows[0]})
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(model[0].weight, twin[0].weight)
    torch.save(model[0].weight, io.BytesIO())


@pytest.mark.parametrize("method", OURS)
def test_two_threads_share_a_model(method):
    model = Apply(lambda x, f: (sleep(1e-4), f(x))[1], perceptron())
    before, batches = list(model.parameters()), [data(), data()]
    expected = [by_definition(model, LOSS, *batch) for batch in batches]

    def work(batch):
        function = gradclock.per_sample(model, LOSS, method)
        return [function(*batch) for _ in range(10)]

    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(work, batches)), [[e] * 10 for e in expected])
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


def test_mixing_that_a_later_batch_opens_is_refused():
    def mixing(x, first, head):
        z = first(x).tanh()
        return head(z - z.mean(0) if x.max() > 50 else z)

    model, (x, y) = Apply(mixing, nn.Linear(6, 6), nn.Linear(6, 3)).double(), data()
    function = gradclock.clipped_sum(model, LOSS)
    function(x, y)
    x[0, 0] = 51
    with pytest.raises(gradclock.Unsupported, match="affect each other"):
        function(x, y)


def new_storage(layer):
    layer.weight.data = torch.randn_like(layer.weight)


@pytest.mark.parametrize("build", [perceptron, general])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.register_hook(lambda g: g.clamp(-0.01, 0.01)),
        lambda layer: setattr(layer, "forward", lambda x: F.linear(x, layer.weight.T) * layer.bias),
        new_storage,
    ],
)
def test_a_change_to_the_model_is_honoured(change, build):
    clip = gradclock.clipped_sum(model := build(), LOSS)
    clip(*(batch := data()))
    change(next(m for m in model.modules() if isinstance(m, nn.Linear)))
    torch.testing.assert_close(dict(clip(*batch)), clipped(by_definition(model, LOSS, *batch), 1))


@pytest.mark.parametrize("method", ["auto", *OURS])
@pytest.mark.parametrize(
    ("forward", "inputs", "targets"),
    [
        (lambda x, rnn: rnn(x)[0][-1], (7, 4, 6), (4, 3)),
        (lambda x, rnn: rnn(x)[0], (7, 4, 6), (7, 4, 3)),
        (lambda x, rnn: rnn(x[None], torch.zeros(1, 7, 3))[0][0], (7, 6), (7, 3)),
    ],
)
def test_inputs_that_cannot_be_cut_say_so(method, forward, inputs, targets):
    function = gradclock.per_sample(Apply(forward, nn.GRU(6, 3)), nn.MSELoss(), method)
    with pytest.raises(gradclock.Unsupported, match="cut into samples") as refusal:
        function(torch.randn(inputs), torch.randn(targets))
    assert "first dimension" in str(refusal.value)


def test_opacus_refuses_a_layer_whose_input_the_samples_share():
    model = Apply(lambda x, f, g: f(x) + g(x.new_ones(1, 6)), perceptron(), perceptron())
    with pytest.raises(gradclock.Unsupported, match="no gradient of layers.1.0.weight for each"):
        gradclock.clipped_sum(model, LOSS, method="opacus_hooks")(*data())


def test_a_loss_that_is_not_one_number_gets_advice():
    with pytest.raises(gradclock.Unsupported, match="reduction='mean'"):
        gradclock.per_sample(general(), nn.CrossEntropyLoss(reduction="none"))(*data())


@pytest.mark.parametrize("max_norm", [0, -1, float("nan"), "1", None, True])
def test_a_bound_that_is_no_bound(max_norm):
    with pytest.raises(gradclock.BadInput, match=f"max_norm={max_norm}"):
        gradclock.clipped_sum(general(), LOSS, max_norm)


def test_weights_and_vectors_that_do_not_fit():
    samples = gradclock.sample_gradients(perceptron(), LOSS)(*data())
    with pytest.raises(gradclock.BadInput, match="each of the 8 samples"):
        samples.weighted_sum(torch.ones(8, 1))
    with pytest.raises(gradclock.BadInput, match="no trainable '2.weight' of shape"):
        samples.dot({"2.weight": torch.ones(6, 3)})


@pytest.mark.parametrize("method", OURS)
def test_an_optimizer_inside_backward_takes_no_step(method):
    def step(weight):
        weight.data -= weight.grad
        weight.grad = None

    model, batch = general(), data()
    expected, before = by_definition(model, LOSS, *batch), model(batch[0])
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    hold_samples(gradclock.sample_gradients(model, LOSS, method)(*batch), expected)
    assert torch.equal(model(batch[0]), before)
    LOSS(model(batch[0]), batch[1]).backward()
    assert not torch.equal(model(batch[0]), before)


def test_compiling_refuses_a_value_that_python_reads():
    model = Apply(lambda x, f: f(x) * (1 + (x.abs().max().item() < 0)), perceptron())
    with pytest.raises(gradclock.Unsupported, match="test_samples.py.*torch.where"):
        gradclock.clipped_sum(model, LOSS, method="layerwise_compiled")(*data())


def test_one_nan_spoils_no_other_sample_where_there_is_no_rule():
    model, (x, y) = Apply(lambda x, f: f(x, x), nn.Bilinear(6, 6, 3).double()), data()
    (norms := gradclock.per_sample_norm(model, LOSS))(x, y)
    x[2, 0] = torch.nan
    expected = norms_of(by_definition(model, LOSS, x, y))
    assert expected.isnan().sum() == 1
    torch.testing.assert_close(norms(x, y), expected, equal_nan=True)
