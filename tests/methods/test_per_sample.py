import copy
import random
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradclock
from support import METHODS, Apply, by_definition, norms_of, seeds


def convolution(r, x):
    rank, channels = x.dim() - 2, x.shape[1]
    groups = r.choice([g for g in (1, 1, 2, channels) if channels % g == 0])
    kernel = [r.randint(1, min(3, (n + 1) // 2)) for n in x.shape[2:]]
    dilation, stride = ([r.randint(1, 2) for _ in range(rank)] for _ in range(2))
    padding = r.choice([0, 1, "same", "valid", [r.randint(0, 1) for _ in range(rank)]])
    mode = (
        r.choice(["zeros", "zeros", "reflect", "circular", "replicate"])
        if min(x.shape[2:]) > 2
        else "zeros"
    )
    return getattr(nn, f"Conv{rank}d")(
        channels,
        groups * r.choice([1, 2, 12 if groups == 1 else 3]),
        kernel,
        1 if padding == "same" else stride,
        padding,
        dilation,
        groups,
        r.random() < 0.7,
        mode,
    )


def random_layer(r, x):
    width = x.shape[-1]
    options = [
        lambda: nn.Linear(width, r.choice([3, 4, 20]), r.random() < 0.7),
        lambda: nn.Sequential(nn.Linear(width, 4), nn.LeakyReLU(0.3, inplace=True)),
        lambda: nn.LayerNorm(x.shape[-r.randint(1, x.dim() - 1) :], bias=r.random() < 0.7),
        lambda: nn.RMSNorm(width),
        lambda: Apply(lambda x, f: f(f(x).tanh()), nn.Linear(width, width)),
        lambda: Apply(
            lambda x, f, g: x + f(x) + g(x), nn.Linear(width, width), nn.Linear(width, width)
        ),
        lambda: Apply(lambda x, f: f(x).mul_(2), nn.Linear(width, width)),
        nn.PReLU,
        nn.Tanh,
    ]
    if x.dim() > 2:
        options += [lambda: convolution(r, x)] * 5
        options.append(
            lambda: (
                nn.GroupNorm(2 - x.shape[1] % 2, x.shape[1]) if x[0, 0].numel() > 1 else nn.Tanh()
            )
        )
    if x.dim() == 3:
        options.append(lambda: Apply(lambda x, rnn: rnn(x)[0], nn.GRU(width, 3, batch_first=True)))
        options.append(lambda: nn.ConvTranspose1d(x.shape[1], 2, 2))
    return r.choice(options)().double()


def random_stack(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    size, layers = r.choice([1, 2, 5, 6]), []
    x = inputs = torch.randn(size, *(r.randint(3, 6) for _ in range(r.randint(1, 4)))).double()
    if r.random() < 0.3:
        inputs = torch.randint(7, x.shape[:-1])
        layers.append(
            nn.Embedding(7, 4, r.choice([None, 2]), scale_grad_by_freq=size == 1).double()
        )
        x = layers[0](inputs)
    for _ in range(r.randint(1, 4)):
        layers.append(random_layer(r, x))
        x = layers[-1](x)
    layers += [
        nn.Flatten(),
        nn.Linear(x[0].numel(), 4).double(),
        nn.Linear(4, 7, bias=False).double(),
    ]
    if isinstance(layers[0], nn.Embedding):
        layers[-1].weight = layers[0].weight
    model = nn.Sequential(*layers)
    for p in list(model.parameters())[:-1]:
        p.requires_grad_(r.random() < 0.85)
    classes, values = torch.randint(7, (size,)), torch.randn(size, 7).double()
    loss_fn, targets = r.choice(
        [
            (nn.CrossEntropyLoss(label_smoothing=0.1), classes),
            (nn.CrossEntropyLoss(torch.rand(7).double() + 0.1), classes),
            (nn.MSELoss(), values),
            (nn.HuberLoss("sum"), values),
            (
                lambda y, t: (
                    (y - t).square().mean().sqrt()
                    if len(y) == 1
                    else (y - t).square().mean(1).sqrt().mean()
                ),
                values,
            ),
        ]
    )
    return model, loss_fn, inputs, targets


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", seeds(40, 120))
def test_random_stacks_agree_with_the_loop(seed):
    model, loss_fn, inputs, targets = random_stack(seed)
    expected = by_definition(model, loss_fn, inputs, targets)
    function = gradclock.per_sample(model, loss_fn, "layerwise")
    torch.testing.assert_close(function(inputs, targets), expected, rtol=1e-8, atol=1e-10)
    found = gradclock.per_sample_norm(model, loss_fn, "ghost")(inputs, targets)
    torch.testing.assert_close(found, norms_of(expected), rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("channels", [(3, 32), (32, 64), (160, 192)])
@pytest.mark.parametrize("stride", [1, 2])
def test_float32_convolutions_of_real_sizes(channels, stride):
    model = nn.Sequential(
        nn.Conv2d(*channels, 3, stride, 1), nn.Tanh(), nn.Conv2d(channels[1], 8, 1)
    )
    inputs = torch.randn(19, channels[0], 8, 8)
    targets = torch.randn_like(model(inputs))
    expected = by_definition(model, nn.MSELoss(), inputs, targets)
    found = gradclock.per_sample(model, nn.MSELoss(), "layerwise")(inputs, targets)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def mlp(width=5, device="cpu"):
    model = (
        nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)).double().to(device)
    )
    return (
        model,
        nn.CrossEntropyLoss(),
        torch.randn(20, width).double().to(device),
        torch.randint(3, (20,)).to(device),
    )


def cases():
    for name, method in METHODS.items():
        if "per_sample" in method.quantities and name != "vmap_compiled":
            missing = bool(method.requires) and not find_spec(method.requires)
            marks = [pytest.mark.skipif(missing, reason="needs the peers extra")]
            yield pytest.param(name, marks=marks + [pytest.mark.gpu] * method.graph)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", list(cases()))
@pytest.mark.end_to_end
def test_it_serves_a_training_loop(method):
    model, loss_fn, inputs, targets = mlp(device="cuda" if METHODS[method].graph else "cpu")
    untouched = [copy.copy(vars(module)) for module in model.modules()]
    function, kept = gradclock.per_sample(model, loss_fn, method), []
    for rows in (slice(0, 8), slice(8, 16), slice(16, 20)):
        found = function(inputs[rows], targets[rows])
        kept.append((found, by_definition(model, loss_fn, inputs[rows], targets[rows])))
        with torch.no_grad():
            for name, p in model.named_parameters():
                p -= found[name].mean(0)
    for found, expected in kept:
        torch.testing.assert_close(found, expected)
    assert all(p.grad is None and not vars(p) for p in model.parameters())
    assert [vars(module).keys() for module in model.modules()] == [v.keys() for v in untouched]
    assert not any(module._forward_hooks or module._backward_hooks for module in model.modules())


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["autograd_graph", "autograd_compiled_graph"])
def test_a_captured_gradient_follows_a_second_batch(method):
    model, loss_fn, inputs, targets = mlp(device="cuda")
    captured, eager = gradclock.gradient(model, loss_fn, method), gradclock.gradient(model, loss_fn)
    for rows in (slice(0, 10), slice(10, 20)):
        torch.testing.assert_close(
            captured(inputs[rows], targets[rows]), eager(inputs[rows], targets[rows])
        )


def test_pooled_memory_is_reused_only_when_no_slice_of_it_is_held():
    model, loss_fn, inputs, targets = mlp(width=100)
    function = gradclock.per_sample(model, loss_fn)
    address = function(inputs, targets)["0.weight"].data_ptr()
    held = function(inputs, targets)["0.weight"][0, 3]
    assert held.untyped_storage().data_ptr() == address
    values = held.clone()
    assert function(2 * inputs, targets)["0.weight"].data_ptr() != address
    assert torch.equal(held, values)


class Priced(torch.autograd.Function):
    """A loss whose gradient is the caller's own tensor. Nothing scales it afterwards."""

    generate_vmap_rule = True

    @staticmethod
    def forward(output, prices):
        return (output * prices).sum()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0], None


def test_a_result_shares_no_memory_with_the_batch():
    model, _, inputs, _ = mlp()
    prices = torch.randn(20, 3).double()
    found = gradclock.per_sample(model, Priced.apply, "layerwise")(inputs, prices)
    expected = prices.clone()
    prices.zero_()
    torch.testing.assert_close(found["2.bias"], expected)


def sorted_inside(x, layer):
    order = x[:, 0, 0].argsort()
    return layer(x[order])[order.argsort()]


TRAPS = {
    "used outside": lambda x, layer: F.linear(layer(x).tanh(), layer.weight.T),
    "batch second": lambda x, layer: layer(x.transpose(0, 1)).transpose(0, 1),
    "flattened": lambda x, layer: layer(x.flatten(0, 1)).view_as(x),
    "shared by the batch": lambda x, layer: x * layer(torch.ones_like(x[0])),
    "sorted": sorted_inside,
}


@pytest.mark.parametrize("size", [3, 4, 6])
@pytest.mark.parametrize("trap", TRAPS)
def test_layerwise_finds_the_samples_where_every_axis_has_their_number(trap, size):
    model = Apply(TRAPS[trap], nn.Linear(6, 6)).double()
    inputs, targets = torch.randn(2, size, size, 6).double()
    function = gradclock.per_sample(model, nn.MSELoss())
    function(inputs[:1], targets[:1])  # one sample hides every trap but the first
    torch.testing.assert_close(
        function(inputs, targets), by_definition(model, nn.MSELoss(), inputs, targets)
    )
    assert function.method == "layerwise"


def test_a_trap_that_opens_on_a_later_batch_is_caught():
    model = Apply(
        lambda x, layer: layer(x) + (layer.bias if x.max() > 50 else 0), nn.Linear(5, 3)
    ).double()
    _, loss_fn, inputs, targets = mlp()
    function = gradclock.per_sample(model, loss_fn)
    function(inputs, targets)
    assert function.method == "layerwise"
    inputs[:, 0] = 51
    torch.testing.assert_close(
        function(inputs, targets), by_definition(model, loss_fn, inputs, targets)
    )


def test_padding_that_starts_on_a_later_batch_is_weighted_by_each_samples_own_length():
    def loss_fn(output, targets):
        return F.cross_entropy(output.flatten(0, 1), targets.flatten())

    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)).double()
    inputs, targets = torch.randint(9, (2, 6, 5))
    function = gradclock.per_sample(model, loss_fn, "layerwise")
    function(inputs, targets)
    targets[::2, 2:] = -100
    torch.testing.assert_close(
        function(inputs, targets), by_definition(model, loss_fn, inputs, targets)
    )


def test_it_notices_changes_to_the_model():
    model, loss_fn, inputs, targets = mlp()
    model.insert(1, nn.BatchNorm1d(5).double()).eval()
    function = gradclock.per_sample(model, loss_fn)
    function(inputs, targets)
    model[0].requires_grad_(False)
    model[3] = nn.Linear(5, 3).double()
    model[1].weight.data = torch.randn(5).double()
    with torch.no_grad():
        found = function(inputs, targets)
    torch.testing.assert_close(found, by_definition(model, loss_fn, inputs, targets))
    model.train()
    with pytest.raises(gradclock.Unsupported, match="BatchNorm1d"):
        function(inputs, targets)


def test_a_model_that_calls_view_after_a_convolution_still_runs_layerwise():
    model = Apply(lambda x, a, b: b(a(x).view(len(x), -1)), nn.Conv2d(2, 3, 3), nn.Linear(12, 2))
    inputs, targets = torch.randn(5, 2, 4, 4), torch.randn(5, 2)
    function = gradclock.per_sample(model, nn.MSELoss())
    torch.testing.assert_close(
        function(inputs, targets), by_definition(model, nn.MSELoss(), inputs, targets)
    )
    assert function.method == "layerwise"


def test_dropout_is_that_of_one_forward_pass():
    model = nn.Sequential(nn.Linear(5, 50), nn.Dropout()).double()
    inputs, targets = torch.randn(6, 5).double(), torch.randn(6, 50).double()
    function = gradclock.per_sample(model, nn.MSELoss(), "layerwise")
    torch.manual_seed(1)
    found = function(inputs, targets)["0.weight"].mean(0)
    torch.manual_seed(1)
    F.mse_loss(model(inputs), targets).backward()
    torch.testing.assert_close(found, model[0].weight.grad)


def test_an_unknown_method_lists_the_choices():
    with pytest.raises(gradclock.BadInput, match="Did you mean layerwise"):
        gradclock.per_sample(nn.Linear(1, 1), None, "layerwize")


@pytest.mark.parametrize("seed", range(20))
def test_random_perceptrons_agree_with_the_loop_also_once_they_gain_a_hook(seed):
    r = random.Random(seed)
    kinds = [
        nn.ReLU,
        nn.GELU,
        nn.Tanh,
        lambda: nn.Softmax(-1),
        *[lambda: nn.Linear(4, 4, r.random() < 0.6)] * 3,
    ]
    model = nn.Sequential(
        *(r.choice(kinds)() for _ in range(r.randint(0, 5))), nn.Linear(4, 4)
    ).double()
    inputs, targets = torch.randn(2, 7, 4).double()
    functions = (
        gradclock.per_sample(model, nn.L1Loss()),
        gradclock.per_sample_norm(model, nn.L1Loss()),
    )
    for _ in range(2):
        expected = by_definition(model, nn.L1Loss(), inputs, targets)
        torch.testing.assert_close(
            [f(inputs, targets) for f in functions], [expected, norms_of(expected)]
        )
        assert [f.method for f in functions] == ["layerwise", "ghost"]
        model[-1].register_forward_hook(lambda module, args, output: 3 * output)
