"""Suspects on every case. Whether an experiment confirms one depends on the machine's speed, so
`benchmarks/explain_cases.py` holds the findings themselves to the same answers."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from cases.wasteful import sleep_stages
from gradclock.profiler import (
    diagnosis,
    observer,
    operators,
    probes,
    roofline,
    stepper,
    survey,
    timeline,
)
from gradclock.profiler.charges import Proof, Spot
from gradclock.profiler.requests import Diagnose
from gradclock.profiler.tracing_cost import TracingCost
from support import CASES, EXPECTED, entry, observed

SECOND = CASES / "second" / "kinds.py"
BLAMED = {
    line.rpartition("# ")[2]: number
    for number, line in enumerate(SECOND.read_text().splitlines(), 1)
    if "  # " in line
}


@pytest.fixture(autouse=True)
def _without_memory(monkeypatch):
    """Following it is slow on these long graphs, and has tests of its own."""
    monkeypatch.setattr(probes.Probes, "track_memory", lambda _: None)


@pytest.fixture(autouse=True)
def any_share(monkeypatch):
    """Shares are timings, and no test depends on one."""
    monkeypatch.setattr(diagnosis, "LEAST_SHARE", 0)
    monkeypatch.setattr(diagnosis, "LEAST_SHARE_TO_TRY", 0)
    monkeypatch.setattr(stepper, "ENOUGH_S", 0)
    monkeypatch.setattr(roofline, "_COPIED_BYTES", 1 << 22)


def diagnose(factory, cause="", batch_size=None, **axes):
    axes.setdefault("quantity", "input_gradient" if cause == "unneeded_gradients" else "gradient")
    explanation, suspects, *_ = survey.survey(
        Diagnose(entry(factory, batch_size=batch_size, **axes), Path(), 0)
    )
    return explanation | {"suspects": suspects}


def lines_of(cause, seen):
    return [s.finding.line for s in seen["suspects"] if s.finding.cause == cause]


@pytest.mark.parametrize("name", EXPECTED["slow"])
def test_each_slow_case_is_suspected_and_its_twin_is_not(name):
    cause, lines = (EXPECTED["slow"][name][key] for key in ("cause", "lines"))
    lines = lines or {"float64": [21], "anomaly_mode": [28], "unneeded_gradients": [19]}[cause]
    size = {"scalar_reads": 2}.get(name)  # its time grows with the batch
    assert set(lines_of(cause, diagnose(f"{CASES}/slow/{name}.py:slow", cause, size))) & set(lines)
    assert not lines_of(cause, diagnose(f"{CASES}/slow/{name}.py:fixed", cause))


@pytest.mark.parametrize("cause", BLAMED)
def test_each_second_case_is_suspected_and_its_twin_is_not(cause):
    assert BLAMED[cause] in lines_of(cause, diagnose(f"{SECOND}:{cause}", cause))
    assert not lines_of(
        cause, diagnose(f"{SECOND}:{cause}", cause, args=json.dumps({"fixed": True}))
    )


@pytest.mark.parametrize(
    "factory",
    [
        f"{CASES}/healthy/mlp.py:healthy",
        f"{CASES}/healthy/cnn.py:healthy",
        "transformer",
        "resnet",
        "pointnet",
    ],
)
def test_a_healthy_model_has_no_suspect_that_an_experiment_cannot_settle(factory):
    seen = diagnose(factory, batch_size=4)
    assert [
        s.finding.cause for s in seen["suspects"] if s.proof is Proof.NEVER and not s.charges
    ] == []
    assert sum(line["share"] for line in seen["lines"]) == pytest.approx(1)


class Waiting(nn.Linear):
    now = 0  # a fake clock, in nanoseconds

    def forward(self, x):
        Waiting.now += 2_000_000
        return super().forward(x)


def waiting(batch_size=4):
    model = nn.Sequential(nn.Tanh(), Waiting(3, 3))
    return model, torch.randn(4, 3), torch.randn(4, 3), nn.MSELoss()


@pytest.mark.parametrize(
    ("method", "quantity", "calls"),
    [("backward", "gradient", 1), ("loop", "per_sample", 4), ("vmap", "per_sample", 1)],
)
def test_a_cost_outside_torch_is_charged_to_its_line_as_often_as_the_method_pays_it(
    monkeypatch, method, quantity, calls
):
    with observed(entry(waiting, method, 4, quantity=quantity)) as watcher:
        clock = type(watcher.factory.built.work.model[1])
        monkeypatch.setattr(timeline, "time", SimpleNamespace(time_ns=lambda: clock.now))
        watcher.follow(traced := timeline.Timeline(watcher.modules, watcher.default))
    seconds = traced.seconds()
    [(spot, spent)] = [(spot, spent) for spot, spent in seconds.items() if spent]
    line = Waiting.forward.__code__.co_firstlineno + 1
    assert (spot.site[1:3], spot.phase) == ((line, "1"), "forward")
    assert spent == pytest.approx(calls * 0.002)
    assert any(s.site.line == line + 1 and s.node == "AddmmBackward0" for s in seconds)


@pytest.mark.parametrize(
    ("threads", "is_crowded", "timed_on", "warnings"),
    [(2, False, 2, []), (2, True, 1, [probes.ONE_THREAD]), (1, True, 1, [observer.CROWDED])],
)
def test_threads_that_fight_for_cores_are_not_blamed_on_a_line(
    monkeypatch, threads, is_crowded, timed_on, warnings
):
    def timed(*_):
        return {Spot(watcher.default, "forward", ""): timeline.Tally(torch.get_num_threads(), 0, 0)}

    monkeypatch.setattr(observer.host, "was_crowded", lambda *_: is_crowded)
    monkeypatch.setattr(timeline.Timeline, "tallies", timed)
    monkeypatch.setattr(TracingCost, "measured", lambda *_: TracingCost(0, 0))
    monkeypatch.setattr(TracingCost, "fitted", lambda cost, *_: cost)
    with observed(entry(waiting, batch_size=4, threads=threads)) as watcher:
        watcher.gather()
    assert sum(watcher.evidence.wall.values()) == sum(watcher.evidence.cost.values()) == timed_on
    assert watcher.warnings == warnings


def test_telling_the_phases_apart_is_no_lines_time(monkeypatch):
    class Slow(list):
        def append(self, phase):
            clock.now += 1000
            super().append(phase)

    clock = SimpleNamespace(now=0, time_ns=lambda: clock.now)
    monkeypatch.setattr(timeline, "time", clock)
    traced = timeline.Timeline({}, timeline.Site("", 0, ""))
    traced.phases = Slow()
    traced.run(lambda: [number for number in range(50)])
    traced.label_until_a_model("other")
    traced.label("forward")
    assert clock.now > 0
    assert sum(traced.seconds().values()) == 0


def test_a_line_is_charged_the_memory_of_its_backward():
    lines = {line["line"]: line for line in diagnose(waiting)["lines"]}
    assert lines[Waiting.forward.__code__.co_firstlineno + 2]["backward_bytes"] >= 4 * (9 + 3)


def test_a_step_gives_the_loader_and_the_optimizer_their_shares():
    phases = diagnose("regression", quantity="step", method="dataloader", batch_size=8)["phases"]
    assert phases.keys() >= {"data", "transfer", "forward", "backward", "optimizer"}


def test_a_datasets_lines_are_followed_though_it_runs_in_other_processes():
    def build(batch_size=8):
        work = sleep_stages.slow(batch_size)
        work.loader = lambda size: DataLoader(sleep_stages.Windows(), size, num_workers=1)
        return work

    seen = diagnose(build, quantity="step", method="dataloader", batch_size=8)
    assert {line.line: line.calls for line in seen["lines"]}[26] == 8


def test_a_table_that_is_also_the_output_layer_keeps_its_dense_gradient():
    def build(batch_size=4, tied=False):
        model = nn.Sequential(nn.Embedding(500, 8), nn.Linear(8, 500, bias=False))
        model[1].weight = model[0].weight if tied else model[1].weight
        return model, *torch.randint(500, (2, 4)), nn.CrossEntropyLoss()

    assert lines_of("dense_embedding", diagnose(build))
    assert not lines_of("dense_embedding", diagnose(build, args='{"tied": true}'))


class Unbatchable(nn.Linear):
    def forward(self, x):
        return super().forward(torch.stack([row + torch.histc(row, 3) for row in x]))


def test_a_vmap_fallback_is_found_at_its_line():
    def build(batch_size):
        return Unbatchable(3, 3), torch.randn(8, 3), torch.randn(8, 3), nn.MSELoss()

    seen = diagnose(build, quantity="per_sample", method="vmap", batch_size=8)
    assert lines_of("vmap_fallback", seen) == [Unbatchable.forward.__code__.co_firstlineno + 1]


def test_recompilation_is_found():
    def build(batch_size=4):
        from cases.second.recompiling import Counting

        return Counting(3, 3), torch.randn(4, 3), torch.randn(4, 3), nn.MSELoss()

    assert lines_of("recompilation", diagnose(build))


@pytest.mark.gpu
def test_a_real_gpu_has_kernel_times_and_launch_overhead():
    seen = diagnose("small_mlp", device="cuda", batch_size=8)
    assert sum(line["backward_s"] for line in seen["lines"]) > 0
    assert lines_of("launch_overhead", seen)


@pytest.mark.parametrize(
    "walk", ["nodes_behind(loss)", "line.run(lambda: line.watch_backward(loss))"]
)
def test_a_very_deep_graph_is_freed_without_overflowing_the_stack(walk):
    program = f"""
import resource, torch
from gradclock.profiler.timeline import Site, Timeline
from gradclock.torch_ext.graphs import nodes_behind

resource.setrlimit(resource.RLIMIT_STACK, (2**21, resource.getrlimit(resource.RLIMIT_STACK)[1]))
loss = torch.ones(1, requires_grad=True)
for _ in range(20_000):
    loss = loss.tanh()
line = Timeline({{}}, Site("", 0, ""))
{walk}
del loss
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_float32_saves_at_most_half_however_slow_the_recorded_step_was(monkeypatch):
    def build():
        model = nn.Linear(8, 8).double()
        return model, torch.ones(4, 8).double(), torch.ones(4, 8).double(), nn.MSELoss()

    def retime(recorder, watches):
        for op in recorder.ops:
            op.seconds = 1.0

    monkeypatch.setattr(operators.Recorder, "retime", retime)
    [share] = [s.finding.share for s in diagnose(build)["suspects"] if s.finding.cause == "float64"]
    assert 0 < share <= 0.5
