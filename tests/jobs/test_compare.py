from pathlib import Path

import pytest
import torch
from torch import nn

import gradclock
from gradclock.cli import main
from support import QUICK, QUICK_WORDS, table

MODEL = """\
import torch
from lib.layers import Layer

def build(batch_size=4):
    inputs, targets = torch.randn(2, batch_size, 3)
    torch.seed()  # other weights on each side
    return Layer(3, 3), inputs, targets, torch.nn.MSELoss()
"""
LAYER = "import time, torch\nclass Layer(torch.nn.Linear):\n    def forward(self, x):\n        "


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


@pytest.mark.parametrize(
    ("body", "code", "status"),
    [
        ("return x @ self.weight.T + self.bias", 0, "ok"),
        ("return 1.01 * super().forward(x)", 1, "wrong"),
        ("time.sleep(0.05); return super().forward(x)", 1, "ok"),
    ],
)
def test_two_checkouts_each_run_their_own_code(body, code, status, capsys):
    sides = checkout("old", "return super().forward(x)"), checkout("new", body)
    words = ["compare", *sides, "out=diff", "tracking=off", "max_slowdown=200%", *QUICK_WORDS]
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
    result = gradclock.compare(embedding(), embedding(**change), max_slowdown="10000%", **QUICK)
    assert list(result.cases.reason) == ["", ""]
    assert result.passed


def test_one_side_is_bad_input(capsys):
    assert main(["compare", "workload=cnn"]) == 2
    assert "takes 2 factories" in capsys.readouterr().err
