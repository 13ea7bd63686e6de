"""The lines that a recommendation prints give the numbers that were checked."""

import json
from collections import UserDict
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import gradclock
from gradclock.methods.items import Splitter
from gradclock.report.snippet import snippet
from gradclock.report.view import View
from gradclock.results.axes import LAYOUTS
from gradclock.results.upgrade import upgrade
from gradclock.runner.factories import inspection
from gradclock.runner.factories.built import BuiltCase
from gradclock.runner.factories.inspection import inspect
from gradclock.runner.workers.requests import InspectWorkload
from gradclock.torch_ext import batch, private
from support import METHODS, attempt, entry, made_up_run


@pytest.fixture(autouse=True)
def no_digests(monkeypatch):
    """Or each test would read the code of all the others, as if it were the factory's."""
    monkeypatch.setattr(inspection, "_code", lambda *_: {})


def perceptron(batch_size, reduction="mean"):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    x, y, loss_fn = (
        torch.randn(batch_size, 4),
        torch.randn(batch_size, 2),
        nn.MSELoss(reduction=reduction),
    )

    def manual(model, x, y):
        return torch.autograd.grad(loss_fn(model(x), y), list(model.parameters()))

    return gradclock.Workload(model, x, y, loss_fn, methods={"manual": manual})


class Volumes(nn.Conv3d):
    def forward(self, x, scale):
        return {"loss": (super().forward(x) * scale.view(-1, 1, 1, 1, 1)).square().mean()}


def volumes(batch_size):
    inputs = {"x": torch.randn(batch_size, 2, 3, 4, 5), "scale": torch.randn(batch_size)}
    return Volumes(2, 3, 2), inputs, None, None


def slopes(batch_size):
    def loss_fn(output, x):
        return torch.autograd.grad(output.tanh().sum(), x, create_graph=True)[0].square().mean()

    x = torch.randn(batch_size, 2, 3, 3, requires_grad=True)
    return nn.Conv2d(2, 2, 2), x, x, loss_fn


def hold(factory, method, **axes):
    """Run the case's lines on a model as its factory builds it, and compare with the case."""
    case = entry(factory, method, **axes)
    quantity, args = case.case.quantity, case.case.args
    seen = inspect(InspectWorkload(case.target, 8, args, 0, "cpu", (quantity,), {}))
    facts = {case.case.workload: seen.record}
    view = View([made_up_run([(1, vars(case.case))], workloads=facts)])
    plain = replace(case.case, layout="as_built", precision="as_built")
    mine, timed = BuiltCase(replace(case, case=plain)), BuiltCase(case).start()
    work, weights = mine.work, mine.problem.trainable()
    before = batch.map_tensors(torch.clone, weights)
    names = vars(work) | {"torch": torch, "gradclock": gradclock}
    names["loader"] = [batch.map_tensors(torch.Tensor.cpu, (work.inputs, work.targets))]
    names["loader"] = work.loader(8) if work.loader else names["loader"]
    names["optimizer"] = torch.optim.SGD(weights.values(), lr=0.01)
    names["vector"] = next(iter(mine.problem.arguments()), None)
    exec(snippet(view, view.rows[0]), names)
    if mine.goal.trains:
        result = {name: p - before[name] for name, p in weights.items()}
    elif (result := names.get("result", names.get("gradients"))) is None:
        leaves = [names["inputs"]] if quantity == "input_gradient" else weights.values()
        result = [leaf.grad for leaf in leaves]
    found = list(mine.goal.rows(mine.problem, result, work.inputs, work.targets))
    assert names["model"] is work.model
    layouts = [[t.stride() for t in batch.tensors(x)] for x in (names["inputs"], timed.work.inputs)]
    assert layouts[0] == layouts[1]
    source = BuiltCase(case).expected if case.case.precision == "as_built" else timed.found
    torch.testing.assert_close(found, list(source(False)))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    ("method", "quantity"),
    [("manual", "gradient")]
    + [
        pytest.param(name, quantity, marks=[pytest.mark.gpu] * method.graph)
        for name, method in METHODS.items()
        for quantity in method.quantities
        if not method.is_own and find_spec(method.requires or "torch")
    ],
)
def test_each_method(method, quantity, reduction, monkeypatch):
    monkeypatch.setattr(private, "compile_graph", lambda graph, _: graph)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    device = "cuda" if method.endswith("graph") else "cpu"
    args = json.dumps({"reduction": reduction})
    hold(perceptron, method, quantity=quantity, args=args, device=device)


WAYS = [
    ("backward", "gradient"),
    ("autograd", "input_gradient"),
    ("loop", "per_sample"),
    ("dataloader", "step"),
    ("resident", "epoch"),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("method", "quantity"), WAYS)
def test_each_layout_on_volumes_in_a_dict(method, quantity, layout):
    hold(volumes, method, quantity=quantity, layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_input_that_is_also_the_target(layout):
    hold(slopes, "backward", layout=layout)


@pytest.mark.parametrize(("method", "quantity"), [*WAYS, ("manual", "gradient")])
def test_half_precision(method, quantity):
    hold(perceptron, method, quantity=quantity, precision="bf16")


@pytest.mark.parametrize("method", ["dataloader", "resident"])
@pytest.mark.parametrize("form", ["dict", "two inputs", "two inputs and a target", "one input"])
def test_each_form_of_a_loaders_items(form, method):
    def build(batch_size):
        model, inputs, _, _ = volumes(batch_size)
        x, scale = inputs.values()
        if form == "dict":
            return gradclock.Workload(model, inputs, loader=lambda _: [inputs])
        if form == "one input":
            model = nn.Conv3d(2, 1, 2)
            return gradclock.Workload(model, x, None, lambda y, _: y.mean(), loader=lambda _: [[x]])
        targets = [scale + 1] * (form != "two inputs")
        work = gradclock.Workload(model, (x, scale), loader=lambda _: [[x, scale, *targets]])
        if targets:
            work.targets, work.loss_fn = targets[0], lambda out, y: out["loss"] * y.sum()
        return work

    hold(build, method, quantity="epoch")


DICTS = {
    "a tensor and its labels": lambda x, y: (x, y, {"idx": y, "labels": y, "pixel_values": x}),
    "unnamed": lambda x, y: (x, y, {"b": y, "a": x, "text": ["words"] * len(x)}),
    "a tuple": lambda x, y: ((x, x + 1), y, {"shift": x + 1, "label": y, "x": x}),
    "a dict": lambda x, y: ({"x": x}, y, UserDict({"x": x, "labels": y, "id": y + 1})),
}


class Shifted(nn.Linear):
    def forward(self, x, shift=0):
        return super().forward(x * shift + x)


def from_dicts(form, change=lambda item: item):
    def build(batch_size):
        inputs, targets, item = DICTS[form](
            torch.randn(batch_size, 3), torch.arange(batch_size) % 2
        )
        loss_fn = nn.CrossEntropyLoss()
        return gradclock.Workload(
            Shifted(3, 2), inputs, targets, loss_fn, loader=lambda _: [change(item)]
        )

    return build


@pytest.mark.parametrize("form", DICTS)
def test_a_loader_may_yield_dicts(form):
    hold(from_dicts(form), "dataloader", quantity="epoch")
    built = BuiltCase(entry(from_dicts(form), "dataloader", quantity="epoch"))
    found = Splitter(built.work)(built.work.loader(8)[0])
    torch.testing.assert_close(found, built.problem.data)


def test_a_dict_that_could_be_read_two_ways_is_refused():
    build = from_dicts("unnamed", lambda item: item | {"c": item["a"] + 1})
    row = attempt(build, "dataloader", quantity="step")
    assert (
        row.status == "unsupported" and "which of 'a', 'text', 'c' holds the inputs" in row.reason
    )


def test_a_released_result_does_not_print_its_stored_lines():
    case = {"method": "backpack", "quantity": "per_sample"}
    run = made_up_run([(1, case)], workloads={"model": {"loss": "loss_fn(model(inputs), targets)"}})
    run.meta["methods"]["backpack"]["usage"] = "{loss}.backward()"
    upgrade(run.meta, run.rows, None)
    assert 'gradclock.per_sample(model, loss_fn, method="backpack")' in snippet(
        View([run]), run.rows[0]
    )


def test_a_released_step_in_a_layout_prints_no_half_of_a_loop():
    case = {"method": "dataloader", "quantity": "step", "layout": "contiguous"}
    run = made_up_run([(1, case)], workloads={"model": {"loss": "loss_fn(model(inputs), targets)"}})
    run.meta["methods"]["dataloader"]["usage"] = "for inputs, targets in loader: ..."
    upgrade(run.meta, run.rows, None)
    assert snippet(View([run]), run.rows[0]) == ""


@pytest.mark.parametrize("quantity", ["clipped_sum", "per_sample"])
def test_a_quantity_prints_its_own_settings(quantity):
    case, facts = (
        {"method": "vmap", "quantity": quantity},
        {"model": {"loss": "loss_fn()", "lone_input": True}},
    )
    run = made_up_run([(1, case)], workloads=facts, settings={"max_norm": 0.25})
    assert ("max_norm=0.25" in snippet(View([run]), run.rows[0])) == (quantity == "clipped_sum")
