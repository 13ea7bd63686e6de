from pathlib import Path

import pytest
import torch
from torch import nn

import gradclock
from gradclock.cli import main
from gradclock.runner.jobs.compare import passes
from support import QUICK, QUICK_WORDS, made_up_run, table

ANY_SPEED = "max_slowdown=1e9%"
MODEL = """\
import torch
from lib.layers import Layer

def build(batch_size=4):
    inputs, targets = torch.randn(2, batch_size, 3)
    torch.seed()  # other weights on each side
    return Layer(3, 3), inputs, targets, torch.nn.MSELoss()
"""
LAYER = "import torch\nclass Layer(torch.nn.Linear):\n    def forward(self, x):\n        "


def checkout(name, body):
    for path, text in {
        "pyproject.toml": "",
        "bench/model.py": MODEL,
        "lib/__init__.py": "",
        "lib/layers.py": LAYER + body,
    }.items():
        Path(name, path).parent.mkdir(parents=True, exist_ok=True)
        Path(name, path).write_text(text)
    return f"{name}/bench/model.py:build"


@pytest.mark.end_to_end
@pytest.mark.parametrize(
    ("body", "code", "status"),
    [
        ("return x @ self.weight.T + self.bias", 0, "ok"),
        ("return 1.01 * super().forward(x)", 1, "wrong"),
        ("return super().forward(vars(self).setdefault('kept', x.clone()))", 1, "wrong"),
    ],
)
def test_two_checkouts_each_run_their_own_code(body, code, status, capsys):
    sides = checkout("old", "return super().forward(x)"), checkout("new", body)
    words = ["compare", *sides, "out=diff", "tracking=off", ANY_SPEED, *QUICK_WORDS]
    assert main(words) == code
    assert [(row["verdict"] == "baseline", row["status"]) for row in table("diff/cases.csv")] == [
        (True, "ok"),
        (False, status),
    ]
    printed = capsys.readouterr().out
    assert "old/lib/layers.py" in printed
    assert "new/lib/layers.py" in printed


def embedding(names=("table", "head"), sparse=False, dtype=torch.float32):
    def build(batch_size=4):
        model = nn.Sequential()
        for name, layer in zip(
            names, (nn.Embedding(9, 5, sparse=sparse), nn.Linear(5, 2)), strict=True
        ):
            model.add_module(name, layer)
        return (
            model.to(dtype),
            torch.randint(9, (batch_size,)),
            torch.randint(2, (batch_size,)),
            nn.CrossEntropyLoss(),
        )

    return build


@pytest.mark.parametrize(
    "change", [{"names": "ab", "sparse": True, "dtype": torch.float64}, {"dtype": torch.bfloat16}]
)
def test_sides_may_differ_in_names_sparsity_and_precision(change):
    result = gradclock.compare(embedding(), embedding(**change), max_slowdown="1e9%", **QUICK)
    assert list(result.cases.reason) == ["", ""]
    assert result.passed


def test_one_side_is_bad_input(capsys):
    assert main(["compare", "workload=cnn"]) == 2
    assert "takes 2 factories" in capsys.readouterr().err


@pytest.mark.parametrize(("seconds", "passed"), [(0.5, True), (1.04, True), (1.1, False)])
def test_the_gate_shuts_on_a_sure_slowdown(seconds, passed):
    assert passes(made_up_run([(1, {}), (seconds, {"method": "func"})]), 0.05) == passed


def test_dropout_that_is_switched_off_is_named_beside_the_verdict():
    def before(batch_size=4, training=True):
        model = nn.Sequential(nn.Linear(3, 9), nn.Dropout(0.5), nn.Linear(9, 1)).train(training)
        return model, torch.randn(4, 3), torch.randn(4, 1), nn.MSELoss()

    result = gradclock.compare(before, lambda: before(training=False), **QUICK)
    text = gradclock.load(result.save("diff")).answer
    assert "the same as far as it was compared" in text
    assert "are identical.\n- The first is in train mode" in text
    assert "dropout at 0.5 against none" in text
