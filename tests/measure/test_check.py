import pytest
import torch
from torch import nn

from gradclock import Workload
from support import CASES, EXPECTED, attempt


def planted(change, scale=1.0, per_sample=False, float32_only=False):
    """A factory whose method `mine` returns `change(right gradients, state)`."""

    def build(batch_size):
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))
        state = {"calls": 0}

        def loss_fn(output, targets):
            assert not float32_only or output.dtype == torch.float32
            return scale * nn.functional.mse_loss(output, targets)

        def mine(model, inputs, targets):
            def right(x, y):
                return list(torch.autograd.grad(loss_fn(model(x), y), list(model.parameters())))

            state["calls"] += 1
            if not per_sample:
                return change(right(inputs, targets), state)
            rows = [right(x[None], y[None]) for x, y in zip(inputs, targets, strict=True)]
            return change([torch.stack(column) for column in zip(*rows, strict=True)], state)

        data = torch.randn(batch_size, 6), torch.randn(batch_size, 3)
        return Workload(model, *data, loss_fn, methods={"mine": mine})

    return build


def pile_up(gradients, state):
    state["sum"] = [g + old for g, old in zip(gradients, state.get("sum", [0] * 4), strict=True)]
    return state["sum"]


def go_stale(gradients, state):
    if state["calls"] <= 5:
        state["kept"] = gradients
    return state["kept"]


def one_goes_stale(gradients, state):
    return [gradients[0], go_stale(gradients, state)[1], *gradients[2:]]


def drop_a_row(gradients, state):
    gradients[0][1] = 0
    return gradients


MISTAKES = {
    "zeros": lambda gs, _: [torch.zeros_like(g) for g in gs],
    "nan": lambda gs, _: [gs[0] * torch.nan, *gs[1:]],
    "all 1% off": lambda gs, _: [g * 1.01 for g in gs],
    "one 1% off": lambda gs, _: [*gs[:3], gs[3] * 1.01],
    "square transposed": lambda gs, _: [gs[0].mT, *gs[1:]],
    "oblong transposed": lambda gs, _: [*gs[:2], gs[2].mT, gs[3]],
    "one fewer": lambda gs, _: gs[:3],
    "one None": lambda gs, _: [*gs[:3], None],
    "a name missing": lambda gs, _: dict(zip(("0.weight", "0.bias", "2.weight"), gs, strict=False)),
    "nothing": lambda gs, _: None,
    "a row short": lambda gs, _: [g[1:] for g in gs],
    "a row dropped": drop_a_row,
    "piling up": pile_up,
    "stale": go_stale,
    "one stale": one_goes_stale,
}


@pytest.mark.parametrize("quantity", ["gradient", "per_sample"])
@pytest.mark.parametrize("scale", [1.0, 1e-9])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_wrong(mistake, scale, quantity):
    factory = planted(MISTAKES[mistake], scale, quantity == "per_sample")
    assert attempt(factory, "mine", quantity=quantity).status == "wrong"


@pytest.mark.parametrize("scale", [1.0, 1e-9])
def test_another_order_of_adding_is_right(scale):
    result = attempt(planted(lambda gs, _: [g / 3 + g / 3 + g / 3 for g in gs], scale), "mine")
    assert result.status == "ok"
    assert 0 < result.rel_error < 1e-6


def test_without_float64_a_small_mistake_is_still_wrong_and_rounding_is_not():
    wrong = attempt(planted(MISTAKES["one 1% off"], float32_only=True), "mine")
    assert wrong.status == "wrong"
    assert "other batches" in wrong.reason
    rough = attempt(
        planted(lambda gs, _: [g.half().float() for g in gs], float32_only=True), "mine"
    )
    assert (rough.status, rough.tolerance) == ("ok", 3e-3)


def test_a_loose_match_is_settled_in_float64():
    def rounding(gradients, state):
        return [g * (1 + 1e4 * torch.finfo(g.dtype).eps) for g in gradients]

    result = attempt(planted(rounding), "mine")
    assert result.status == "ok"
    assert "settled in float64" in result.note


def test_a_tensor_whose_true_gradient_is_zero_may_be_absent():
    def build(batch_size):
        model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))

        def mine(model, inputs, targets):
            named = {name: p for name, p in model.named_parameters() if name != "0.bias"}
            loss = nn.functional.mse_loss(model(inputs), targets)
            return dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))

        data = torch.randn(batch_size, 6), torch.randn(batch_size, 1)
        return Workload(model, *data, nn.MSELoss(), methods={"mine": mine})

    assert attempt(build, "mine").status == "ok"


def test_an_exception_in_an_own_method_is_a_crash_at_its_line():
    result = attempt(planted(lambda gs, _: 1 / 0), "mine")
    assert result.status == "crashed"
    assert "test_check.py:" in result.reason


def test_bf16_is_checked_as_built_and_reports_its_own_error():
    result = attempt("wide_mlp", precision="bf16")
    assert result.status == "ok"
    assert 1e-4 < result.rel_error < 0.3
    assert attempt(planted(MISTAKES["all 1% off"]), "mine", precision="bf16").status == "wrong"
    assert attempt(planted(go_stale), "mine", precision="bf16").status == "wrong"


def test_a_precision_that_would_change_nothing_is_unsupported():
    assert attempt("wide_mlp", precision="tf32").status == "unsupported"
    assert attempt("small_mlp", precision="bf16").status == "unsupported"


def test_a_model_with_hidden_state_is_timed():
    assert attempt(f"{CASES}/slow/growing_graph.py:slow").status == "ok"


@pytest.mark.parametrize("name", EXPECTED["awkward"])
def test_each_method_is_right_on_an_awkward_model_or_says_why_not(name):
    factory, kind = f"{CASES}/awkward.py:{name}", EXPECTED["awkward"][name]["per_sample"]
    gradient = {
        m: attempt(factory, m)
        for m in ("backward", "autograd", "func", "microbatch", "forward_mode")
    }
    samples = {
        m: attempt(factory, m, quantity="per_sample") for m in ("loop", "vmap", "layerwise", "auto")
    }
    samples["ghost"] = attempt(factory, "ghost", quantity="per_sample_norm")
    steps = {m: attempt(factory, m, quantity="step") for m in ("dataloader", "resident")}
    for method, result in (gradient | samples | steps).items():
        assert result.status in ("ok", "unsupported"), (method, result.reason)
        assert result.status == "ok" or "use " in result.reason.lower() or "pass a" in result.reason
    assert {r.status for r in (gradient["backward"], gradient["autograd"], *steps.values())} == {
        "ok"
    }
    assert (gradient["microbatch"].status == "ok") == (kind in ("defined", "random"))
    assert ("without its randomness" in gradient["backward"].note) == (kind == "random")
    if kind == "coupled":
        assert all("BatchNorm2d" in result.reason for result in samples.values())
    else:
        assert samples["loop"].status == samples["auto"].status == "ok"
        assert samples["layerwise"].status == "ok" or name == "dict_inputs", samples[
            "layerwise"
        ].reason
