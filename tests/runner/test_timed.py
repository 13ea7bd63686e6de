import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from gradclock import Workload, devices
from gradclock.results.axes import LAYOUTS
from gradclock.results.records import PHASES
from gradclock.runner.factories.built import BuiltCase
from gradclock.sweeps.config import folders
from gradclock.torch_ext import layouts, private
from support import METHODS, Apply, attempt, entry


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_a_layout_changes_strides_and_keeps_values(layout):
    before = torch.randn(2, 3, 4, 5).permute(1, 0, 2, 3).requires_grad_()
    after = layouts.convert(layout, {"x": before})["x"]
    assert torch.equal(after, before)
    assert after.requires_grad
    assert after.stride() != before.stride()
    assert after.is_contiguous() == (layout == "contiguous")


def test_channels_last_converts_the_weights_and_needs_images():
    weight = BuiltCase(entry("cnn", layout="channels_last")).work.model[0].weight
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert attempt("small_mlp", layout="channels_last").status == "unsupported"
    assert attempt("cnn", layout="channels_last", batch_size=2).times["convert"] > 0


@pytest.mark.parametrize("workload", folders.files_of("workload"))
def test_each_built_in_workload_runs(workload):
    assert (
        attempt(
            workload,
            quantity="gradient" if workload == "transformer" else "input_gradient",
            batch_size=2,
        ).status
        == "ok"
    )


def test_memory_counts_the_peak_and_each_allocation():
    def call():
        first = torch.empty(1000, dtype=torch.uint8)
        torch.empty(4000, dtype=torch.uint8)
        return first, torch.empty(500, dtype=torch.uint8)

    assert devices.named("cpu").memory_of(call) == (5000, 3)


def test_memory_includes_a_pool():
    weights = 784 * 256 + 256 * 256
    assert attempt("wide_mlp", "layerwise", quantity="per_sample").peak_bytes > 8 * 4 * weights


def test_forward_mode_on_a_large_model_is_skipped_with_an_estimate():
    result = attempt("wide_mlp", "forward_mode", batch_size=128)
    assert result.status == "skipped"
    assert "would take about" in result.reason


def test_a_result_that_cannot_fit_is_refused_from_its_size():
    def build(batch_size):
        return (
            nn.Embedding(10**6, 16),
            torch.zeros(batch_size, dtype=torch.long),
            None,
            lambda y, _: y.sum(),
        )

    result = attempt(build, "vmap", quantity="per_sample", batch_size=10**6)
    assert result.status == "out_of_memory"
    assert "6.4e+04 GB" in result.reason


def test_a_compiled_case_without_a_compiler_is_skipped(monkeypatch):
    monkeypatch.setattr(private, "has_cpp_compiler", lambda: False)
    result = attempt("small_mlp", "autograd_compiled")
    assert result.status == "skipped"
    assert "C++ compiler" in result.reason


def test_a_graph_is_unsupported_on_the_cpu():
    assert attempt("small_mlp", "autograd_graph").status == "unsupported"


def with_loader(batch_size):
    inputs, targets = torch.randn(22, 4), torch.randn(22, 1)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    return Workload(
        model,
        inputs[:batch_size],
        targets[:batch_size],
        nn.MSELoss(),
        optimizer=lambda parameters: torch.optim.Adam(parameters),
        loader=lambda size: DataLoader(TensorDataset(inputs, targets), size, shuffle=True),
    )


@pytest.mark.parametrize("method", ["dataloader", "resident"])
@pytest.mark.parametrize(("quantity", "samples"), [("step", 8), ("epoch", 22)])
def test_training_uses_the_workloads_loader_and_optimizer(method, quantity, samples):
    result = attempt(with_loader, method, quantity=quantity)
    assert (result.status, result.reason) == ("ok", "")
    assert result.samples_per_call == samples
    assert set(PHASES) <= result.times.keys()
    assert ("unwaited_backward" in result.times) == (quantity == "step")
    assert "SGD" not in result.note


def test_training_without_them_says_so():
    note = attempt("small_mlp", "dataloader", quantity="epoch").note
    assert "SGD" in note
    assert "its one batch" in note


def test_weights_are_restored_before_each_block():
    built = BuiltCase(entry(with_loader, "resident", quantity="epoch")).start()
    before = [t.clone() for t in built.state()]
    built()
    assert not torch.equal(before[0], built.state()[0])
    built.method.reset()
    assert all(map(torch.equal, before, built.state()))


OTHER_KINDS = {
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(4)),
    "lstm with dropout": lambda: Apply(
        lambda x, rnn: rnn(x)[0], nn.LSTM(4, 4, 2, batch_first=True, dropout=0.3)
    ),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "reentrant checkpoint": lambda: Apply(
        lambda x, a, b: checkpoint(b, a(x), use_reentrant=True), nn.Linear(4, 4), nn.Linear(4, 4)
    ),
    "checkpointed dropout": lambda: Apply(
        lambda x, a: checkpoint(a, x, use_reentrant=False),
        nn.Sequential(nn.Linear(4, 4), nn.Dropout()),
    ),
    "noise": lambda: Apply(
        lambda x, a, b: a(x) + b(x).exp() * torch.randn_like(x), nn.Linear(4, 4), nn.Linear(4, 4)
    ),
    "parametrised": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4, bias=False)),
    "float32 inside": lambda: Apply(lambda x, a: a(x).float() @ torch.eye(4), nn.Linear(4, 4)),
    "input changed in place": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)),
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds_of_model(kind):
    def build(batch_size):
        return (
            OTHER_KINDS[kind](),
            torch.randn(batch_size, 5, 4),
            torch.randn(batch_size, 5, 4),
            nn.MSELoss(),
        )

    ways = dict.fromkeys(("backward", "autograd", "func"), "gradient")
    ways |= dict.fromkeys(("loop", "vmap", "auto"), "per_sample")
    refused = {
        "reentrant checkpoint": ["autograd", "func", "vmap"],
        "checkpointed dropout": ["func", "vmap"],
    }.get(kind, [])
    assert {m: attempt(build, m, quantity=q).status for m, q in ways.items()} == {
        method: "unsupported" if method in refused else "ok" for method in ways
    }


@pytest.mark.parametrize(
    ("where", "named"), [("loss", "The loss (contrastive"), ("layer", "Layer '1'")]
)
def test_samples_that_affect_each_other_are_named(where, named):
    def contrastive(output, targets):
        return nn.functional.cross_entropy(output @ targets.T, torch.arange(len(output)))

    def build(batch_size):
        mix = Apply(lambda x: x - 0.3 * x.mean(0)) if where == "layer" else nn.Identity()
        model = nn.Sequential(nn.Linear(4, 4), mix, nn.Tanh(), nn.Linear(4, 4))
        loss_fn = contrastive if where == "loss" else nn.MSELoss()
        return model, torch.randn(batch_size, 4), torch.randn(batch_size, 4), loss_fn

    result = attempt(build, "loop", quantity="per_sample")
    assert result.status == "unsupported"
    assert result.reason.startswith(named)


@pytest.mark.gpu
@pytest.mark.parametrize("method", [n for n, m in METHODS.items() if not m.requires])
def test_each_method_on_a_gpu(method):
    quantity = METHODS[method].quantities[0]
    result = attempt("small_mlp", method, quantity=quantity, device="cuda")
    assert (result.status, result.reason) == ("ok", "")
    assert result.peak_bytes > 0


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_reduced_precision_on_a_gpu_leaves_the_next_case_alone(precision):
    assert attempt("wide_mlp", precision=precision, device="cuda", batch_size=128).rel_error > 1e-5
    assert attempt("wide_mlp", "func", device="cuda", batch_size=128).rel_error < 1e-5
