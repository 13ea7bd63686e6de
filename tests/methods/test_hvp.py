"""Hessian-vector products, against known Hessians and finite differences in float64."""

import copy
from contextvars import ContextVar
from types import ModuleType

import numpy as np
import pandas
import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import gradclock
from gradclock.methods import kernels
from gradclock.sweeps.models.fields import Laplacian
from support import Apply, attempt, finite_product

WAYS = ["double_backward", "forward_over_reverse", "reverse_over_forward"]
MSE = nn.MSELoss()


def vector_for(model):
    return {n: torch.randn_like(p) for n, p in model.named_parameters() if p.requires_grad}


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 4)).double()


def data(*shape):
    return torch.randn(2, *shape or (5, 4), dtype=torch.float64).unbind()


def hold(product, model, x, y, loss_fn=MSE):
    vector = vector_for(model)
    expected = finite_product(model, loss_fn, x, y, vector)
    torch.testing.assert_close(product(x, y, vector), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("method", ["auto", *WAYS, "double_backward_compiled"])
def test_least_squares_has_its_known_hessian(method):
    model, x, y = nn.Linear(3, 2, bias=False), torch.randn(7, 3), torch.randn(7, 2)
    product = gradclock.hvp(model, nn.MSELoss(reduction="sum"), method)
    vectors = [vector_for(model) for _ in range(3)]
    results = [product(x, y, vector) for vector in vectors]
    for vector, result in zip(vectors, results, strict=True):
        torch.testing.assert_close(result, {"weight": 2 * vector["weight"] @ x.T @ x})
    assert (product.method, product.refusals) == (method.replace("auto", WAYS[0]), {})
    assert model.weight.grad is None


def taught(x, student, teacher):
    with torch.no_grad():
        hint = student(x).sin()
    return teacher(student(x) * hint)


MODELS = {
    "layer norm": lambda: mlp(nn.LayerNorm(6)),
    "group norm": lambda: nn.Sequential(nn.Conv1d(3, 6, 1), nn.GroupNorm(2, 6), nn.Conv1d(6, 3, 1)),
    "batch norm": lambda: nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.SiLU()),
    "instance norm": lambda: nn.Sequential(
        nn.Linear(4, 4), nn.InstanceNorm1d(3, affine=True, track_running_stats=True), nn.Tanh()
    ),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).eval(),
    "lstm": lambda: Apply(lambda x, rnn: rnn(x)[0], nn.LSTM(4, 4, batch_first=True)),
    "weight norm": lambda: mlp(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))),
    "unused": lambda: Apply(lambda x, a, b: a(x).softmax(-1), nn.Linear(4, 4), nn.Linear(1, 1)),
}


@pytest.mark.parametrize("method", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_with_finite_differences_and_ends_as_after_one_pass(name, method):
    model, (x, y) = MODELS[name]().double(), data(5, 3, 4)
    (plain := copy.deepcopy(model))(x)
    hold(gradclock.hvp(model, MSE, method), model, x, y)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_third_derivative_through_layer_norm_is_right():
    model = Apply(
        lambda x, net: torch.autograd.grad(
            net(x := x.detach().requires_grad_()).sum(), x, create_graph=True
        )[0],
        mlp(nn.LayerNorm(6)),
    )
    hold(gradclock.hvp(model, MSE), model, *data())


@pytest.mark.parametrize("method", WAYS[1:])
def test_forward_mode_stops_at_no_grad_and_at_padding_that_comes_later(method):
    model = nn.Sequential(nn.Embedding(5, 4, padding_idx=0), Apply(taught, mlp(), mlp())).double()
    vector, y = vector_for(model), data()[1]
    ours, plain = gradclock.hvp(model, MSE, method), gradclock.hvp(model, MSE)
    for ids in map(torch.tensor, ([1, 2, 3, 4, 1], [0, 2, 3, 4, 0])):
        torch.testing.assert_close(ours(ids, y, vector), plain(ids, y, vector))


class Passes(torch.utils._python_dispatch.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten.tanh.default
        return op(*args, **kwargs or {})


def test_repeats_on_one_batch_skip_the_forward_pass():
    model, (x, y) = mlp(), data()
    product, counts = gradclock.hvp(model, MSE), []
    product(x, y, vector_for(model))
    for inputs in (x, x, x.clone(), x + 1):
        vector = vector_for(model)
        with Passes() as passes:
            found = product(inputs, y, vector)
        counts.append(passes.count)
        torch.testing.assert_close(found, finite_product(model, MSE, inputs, y, vector))
    assert counts == [1, 0, 0, 1]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.factor, self.table = mlp(), 1.0, np.ones(4)
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        return self.net(x + self.shift) * self.factor * self.table[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x, y: model.net[0].weight.data.mul_(2),
        lambda model, x, y: model.net[0].weight.detach().add_(0),
        lambda model, x, y: np.negative(x.numpy(), out=x.numpy()),
        lambda model, x, y: y.data.zero_(),
        lambda model, x, y: model.shift.data.add_(1),
        lambda model, x, y: setattr(model, "factor", 3.0),
        lambda model, x, y: model.table.fill(2),
        lambda model, x, y: model.net[0].requires_grad_(False),
    ],
)
@pytest.mark.parametrize("table", [4, 20_000])
def test_a_kept_graph_never_outlives_a_change(change, table):
    model, (x, y) = Scaled(), data()
    model.table = np.ones(table)
    product = gradclock.hvp(model, MSE)
    for _ in range(3):
        product(x, y, vector_for(model))
    change(model, x, y)
    hold(product, model, x, y)


@pytest.mark.parametrize("holder", ["function", "table", "context", "module"])
def test_nor_a_change_to_what_only_the_loss_reads(holder):
    table, context, module = pandas.Series([1.0]), ContextVar("w", default=1.0), ModuleType("m")

    def weighed(output, targets):
        return MSE(output, targets) * weighed.factor

    module.factor = weighed.factor = 1.0
    loss_fn = {
        "function": weighed,
        "table": lambda *pair: MSE(*pair) * table.iloc[0],
        "context": lambda *pair: MSE(*pair) * context.get(),
        "module": lambda *pair: MSE(*pair) * module.factor,
    }[holder]
    model, (x, y) = mlp(), data()
    product = gradclock.hvp(model, loss_fn)
    for _ in range(3):
        hold(product, model, x, y, loss_fn)
    table.iloc[0] = module.factor = weighed.factor = 3.0
    context.set(3.0)
    hold(product, model, x, y, loss_fn)


def test_weight_decay_in_a_closure_is_kept_or_refused():
    model, x = nn.Linear(4, 4), torch.randn(5, 4)
    weights, vector = list(model.parameters()), vector_for(model)

    def loss_fn(output, targets):
        return MSE(output, targets) + 1e-2 * sum(p.square().sum() for p in weights)

    plain = gradclock.hvp(model, MSE)(x, x, vector)
    expected = {name: plain[name] + 2e-2 * v for name, v in vector.items()}
    torch.testing.assert_close(gradclock.hvp(model, loss_fn)(x, x, vector), expected)
    for method in WAYS[1:]:
        with pytest.raises(gradclock.Unsupported, match="holds weights"):
            gradclock.hvp(model, loss_fn, method)(x, x, vector)
    with pytest.raises(gradclock.Unsupported, match="disagrees"):
        gradclock.gradient(model, loss_fn, "func")(x, x)


def test_a_kernel_with_a_wrong_second_derivative_is_refused(monkeypatch):
    monkeypatch.setattr(kernels, "_ALWAYS", {})
    model = MODELS["weight norm"]()
    with pytest.raises(gradclock.Unsupported, match="though its first is"):
        gradclock.hvp(model.double(), MSE)(*data(), vector_for(model))


def test_each_call_draws_its_own_dropout():
    model, (x, y) = mlp(nn.Dropout()), data()
    product, vector = gradclock.hvp(model, MSE), vector_for(model)
    assert len({float(product(x, y, vector)["0.bias"].sum()) for _ in range(5)}) == 5


def test_a_hook_on_a_weight_plays_no_part_and_stays():
    model, (x, y) = mlp(), data()
    model[0].weight.register_hook(lambda g: g * 0)
    hold(gradclock.hvp(model, MSE), model, x, y)
    assert not torch.autograd.grad(MSE(model(x), y), model[0].weight)[0].any()


def cube(backward):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.slope = 3 * x**2
            return x**3

    Cube.backward = staticmethod(backward)
    return mlp(Apply(Cube.apply))


def honest(ctx, g):
    return 3 * ctx.saved_tensors[0] ** 2 * g


@pytest.mark.parametrize("backward", [once_differentiable(honest), lambda ctx, g: ctx.slope * g])
def test_a_backward_that_hides_its_derivative_is_refused(backward):
    model, (x, y) = cube(backward), data()
    with pytest.raises(gradclock.Unsupported, match="backward: Cube|@once_differentiable"):
        gradclock.hvp(model, MSE)(x, y, vector_for(model))


@pytest.mark.parametrize("gate", [torch.zeros(()), torch.zeros(4), torch.full((4,), 1e-6)])
def test_so_is_one_behind_a_gate_that_training_will_open(gate):
    class Gated(nn.Module):
        def __init__(self, backward):
            super().__init__()
            self.plain, self.gate, self.rest = mlp(), nn.Parameter(gate.double()), cube(backward)

        def forward(self, x):
            return self.plain(x) + self.gate * self.rest(x)

    hold(gradclock.hvp(model := Gated(honest), MSE), model, *data())
    model = Gated(lambda ctx, g: ctx.slope * g)
    with pytest.raises(gradclock.Unsupported, match="backward: Cube"):
        gradclock.hvp(model, MSE)(*data(), vector_for(model))


def test_so_is_one_that_only_a_later_and_larger_batch_reaches():
    hidden = cube(lambda ctx, g: ctx.slope * g)
    model = Apply(lambda x, a, b: a(x) if len(x) > 5 else b(x), hidden, mlp())
    hold(product := gradclock.hvp(model, MSE), model, *data())
    with pytest.raises(gradclock.Unsupported, match="backward: Cube"):
        product(*data(9, 4), vector_for(model))


class HiddenTangent(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = 3 * inputs[0].detach() ** 2

    backward = jvp = staticmethod(lambda ctx, g: ctx.slope * g)


@pytest.mark.parametrize("method", WAYS)
def test_and_one_whose_tangent_hides_it_too(method):
    hidden = mlp(Apply(HiddenTangent.apply))
    model = Apply(lambda x, a, b: a(x) if len(x) > 5 else b(x), hidden, mlp())
    hold(product := gradclock.hvp(model, MSE, method), model, *data())
    with pytest.raises(gradclock.Unsupported, match="backward: HiddenTangent"):
        product(*data(9, 4), vector_for(model))


def test_a_loss_may_begin_to_differentiate_in_a_later_batch():
    def penalised(x, net):
        if len(x) <= 5:
            return net(x)
        x = x.detach().requires_grad_()
        return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]

    product = gradclock.hvp(model := Apply(penalised, mlp(nn.LayerNorm(6))), MSE)
    for size in (5, 9, 5, 9):
        hold(product, model, *data(size, 4))


def test_a_run_refuses_it_too():
    row = attempt(
        lambda: (cube(lambda ctx, g: ctx.slope * g), *data(), MSE), WAYS[0], quantity="hvp"
    )
    assert row.status == "unsupported" and "Cube" in row.reason


def test_a_loss_may_use_torch_func():
    def curvature(x, net):
        return torch.vmap(torch.func.hessian(lambda point: net(point).sum()))(x).sum(1)

    hold(gradclock.hvp(model := Apply(curvature, mlp()), MSE), model, *data())


@pytest.mark.parametrize(("layer", "warns"), [(nn.LayerNorm, True), (nn.RMSNorm, False)])
def test_a_run_says_when_plain_autograd_is_itself_wrong(layer, warns):
    row = attempt(lambda: (Laplacian(mlp(layer(6))), data()[0], data()[0][:, 0], MSE))
    assert row.status == "ok" and ("Plain autograd is itself" in row.note) == warns


def test_a_backward_that_can_be_differentiated_is_taken():
    hold(gradclock.hvp(model := cube(honest), MSE), model, *data())


def test_checkpoints():
    def model(reentrant):
        block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        wrapped = Apply(lambda x, f: checkpoint(f, x, use_reentrant=reentrant), block)
        return nn.Sequential(nn.Linear(4, 4), wrapped).double()

    hold(gradclock.hvp(plain := model(False), MSE), plain, *data(5, 3, 4))
    with pytest.raises(gradclock.Unsupported, match="use_reentrant=False"):
        gradclock.hvp(old := model(True), MSE)(*data(5, 3, 4), vector_for(old))


@pytest.mark.parametrize(
    ("vector", "said"),
    [
        (torch.ones(4), "is a Tensor. Pass a dict"),
        ({"weight": torch.ones(1, 3)}, "lacks 'bias'"),
        ({"weight": torch.ones(3), "bias": None}, r"has shape \(3,\). Give it shape \(1, 3\)"),
        ({"weight": None, "bias": None, "bais": None}, "has 'bais'"),
    ],
)
def test_a_wrong_vector_is_named(vector, said):
    with pytest.raises(gradclock.BadInput, match=said):
        gradclock.hvp(nn.Linear(3, 1), MSE)(torch.randn(2, 3), torch.randn(2, 1), vector)


def test_a_result_shares_no_memory_with_the_vector_or_a_later_result():
    model = nn.Linear(1, 1)

    def loss_fn(output, targets):
        return (model.weight + model.bias).square().sum() / 2

    product = gradclock.hvp(model, loss_fn)
    first = product(torch.ones(2, 1), None, [torch.ones(1, 1), torch.ones(1)])
    first["bias"].zero_()
    product(torch.ones(2, 1), None, [None, None])
    assert first["weight"] == 2


def test_a_run_says_which_kernels_it_replaced_and_what_it_could_not_confirm():
    def attention():
        return MODELS["attention"](), *torch.randn(2, 5, 3, 4), MSE

    def detaching():
        return Apply(lambda x, f: f(x) * f(x).detach(), mlp()), *data(), MSE

    assert "attention as plain operators" in attempt(attention, WAYS[0], quantity="hvp").note
    assert "Finite" not in attempt(attention, WAYS[1], quantity="hvp").note
    assert "did not confirm" in attempt(detaching, WAYS[0], quantity="hvp").note
    assert "A further product" in attempt(attention, "repeated", quantity="hvp").note


@pytest.mark.parametrize(("factor", "status"), [(2, "ok"), (1, "wrong")])
def test_a_hand_written_product_gets_the_vector(factor, status):
    def mine(model, x, y, vector):
        return [factor * vector["weight"] @ x.T @ x / len(x)]

    def build():
        model = nn.Linear(3, 1, bias=False)
        return gradclock.Workload(model, torch.randn(8, 3), torch.randn(8, 1), MSE, {"mine": mine})

    assert attempt(build, "mine", quantity="hvp").status == status


def test_a_laplacian_has_its_known_value_and_its_product():
    squares = Laplacian(Apply(lambda x: x.square().sum(1)))
    torch.testing.assert_close(squares(torch.rand(5, 3)), torch.full((5,), 6.0))
    model, (x, y) = Laplacian(mlp()), data()
    hold(gradclock.hvp(model, MSE), model, x, y[:, 0])
