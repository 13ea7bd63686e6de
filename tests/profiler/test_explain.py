import gc
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import gradclock
from gradclock.cli import main
from gradclock.results import files
from gradclock.results.journal import Measured
from gradclock.sweeps import studies
from support import CASES, QUICK, QUICK_WORDS


@pytest.mark.end_to_end
def test_the_command_shows_the_line_and_writes_findings(capsys):
    words = f"{CASES}/slow/growing_graph.py:slow", "out=why", "tracking=off"
    assert main(["explain", *words]) == 0
    printed = capsys.readouterr().out
    assert "self.average = torch.lerp(self.average, self.hidden.weight, 0.01)" in printed
    assert "gradclock compare" in printed
    stored = json.loads(Path("why/findings.json").read_text())
    assert stored["format"] == 1
    assert set(stored["findings"][0]) == {
        *("cause", "kind", "file", "line", "module", "calls"),
        *("share", "evidence", "fix", "confirmed_speedup"),
    }
    assert {"file", "line", "forward_s", "backward_s", "share"} <= stored["lines"][0].keys()
    assert "class Averaged(nn.Module):" in Path("why/report.html").read_text()
    assert gradclock.load("why").findings[0].line == 16


@pytest.mark.parametrize(
    ("seconds", "speedups"),
    [(0.25, [4.0]), (0.96, []), pytest.param(2.0, [], marks=pytest.mark.slow)],
)
def test_only_a_clear_gain_confirms_a_fix(step_clock, seconds, speedups):
    step_clock["no_anomaly_mode"] = seconds
    result = gradclock.explain(f"{CASES}/slow/anomaly_mode.py:slow", batch_size=2, **QUICK)
    found = [f.confirmed_speedup for f in result.findings if f.cause == "anomaly_mode"]
    assert found == pytest.approx(speedups, rel=0.02)


@pytest.mark.parametrize(
    "name",
    [pytest.param("dense_embedding", marks=pytest.mark.slow), "float64_conv", "permuted_input"],
)
def test_a_fix_is_tried_on_a_copy_and_keeps_the_gradient(name):
    cases = gradclock.explain(f"{CASES}/slow/{name}.py:slow", batch_size=4, **QUICK).cases
    assert len(cases) > 1
    assert set(cases.status) == {"ok"}


def test_a_collection_that_the_model_asks_for_sees_every_object():
    def build():
        def loss(output, _):
            gc.collect()
            assert gc.get_freeze_count() == 0
            return output.sum()

        return nn.Linear(3, 2), torch.randn(4, 3), None, loss

    assert any(line.calls == 1 for line in gradclock.explain(build, **QUICK).lines)


def test_a_study_keeps_the_warnings_of_its_explanation(monkeypatch):
    monkeypatch.setattr(studies, "explanation", lambda *_: (None, Measured(warnings=["Crowded."])))
    words = "study=layout", "size=smoke", "tracking=off", "out=o"
    assert main(["run", *words, *QUICK_WORDS]) == 0
    [run] = files.load(Path("o"))
    assert "Explaining pointnet_elementwise: Crowded." in run.meta["warnings"]


def test_a_step_without_a_loader_waits_for_none_of_ours():
    def build():
        model = nn.Sequential(nn.Linear(3, 5), nn.Flatten(0, 1))
        return model, torch.randn(4, 6, 3), torch.randint(5, (24,)), nn.CrossEntropyLoss()

    gradclock.explain(build, quantity="step", out="why", tracking=False, report=False)
    assert json.loads(Path("why/findings.json").read_text())["method"] == "resident"


def test_it_takes_one_case(capsys):
    assert main(["explain", "workload=cnn", "batch_size=[1,2]", *QUICK_WORDS]) == 2
    assert "one value of batch_size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "batchable", "followed"),
    [(None, True, "loop"), (None, False, "vmap"), ("loop", False, "loop"), ("vmap", True, "vmap")],
)
def test_it_names_the_per_sample_method_that_it_follows(method, batchable, followed):
    class Net(nn.Linear):
        def forward(self, x):
            rows = (row if batchable else row + torch.histc(row, 3) for row in x)
            return super().forward(torch.stack(list(rows)))

    def build(batch_size=4):
        return Net(3, 3), *torch.randn(2, 4, 3), nn.MSELoss()

    result = gradclock.explain(build, quantity="per_sample", method=method, **QUICK)
    assert f"A call of {followed} takes" in result.answer
