from pathlib import Path

import pytest
import torch

import gradclock
from gradclock.torch_ext import batch
from support import QUICK, TINY_MODEL

HEAD = "import torch\nfrom torch import nn\nx, y = torch.randn(2, 4, 3)\n\ndef build():\n"
BAD = {
    "raises": ("    raise KeyError('no such key')", "m.py:6: KeyError"),
    "exits": ("    raise SystemExit(3)", "m.py:6: SystemExit"),
    "syntax": ("    return (", "m.py:6: SyntaxError"),
    "import": ("    pass\nimport nowhere", "m.py:7: ModuleNotFoundError"),
    "nothing": ("    pass", "m.py:5: m.py:build returned None"),
    "three": ("    return nn.Linear(3, 3), x, y", "m.py:5: m.py:build returned a tuple of 3"),
    "no module": ("    return x, x, y, None", "m.py:5: m.py:build returned a Tensor as its model"),
    "shapes": ("    return nn.Linear(9, 3), x, y, nn.MSELoss()", "m.py:5: RuntimeError: "),
    "vector": (
        "    return nn.Linear(3, 3), x, y, lambda a, b: a - b",
        "m.py:6: the loss has shape (4, 3)",
    ),
    "float": ("    return nn.Linear(3, 3), x, y, lambda a, b: 1.5", "m.py:6: the loss is 1.5"),
    "nan": (
        "    return nn.Linear(3, 3), x * torch.nan, y, nn.MSELoss()",
        "m.py:5: the loss is nan",
    ),
    "cut": (
        "    return nn.Linear(3, 3), x, y, lambda a, b: a.sum().detach()",
        "m.py:6: the loss is not connected",
    ),
    "frozen": (
        "    return nn.Linear(3, 3).requires_grad_(False), x, y, nn.MSELoss()",
        "use quantity=input_gradient",
    ),
    "segfault": ("    import ctypes; ctypes.string_at(0)", "killed by SIGSEGV at"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_factory_is_named_by_file_and_line(fault):
    body, message = BAD[fault]
    Path("m.py").write_text(f"{HEAD}{body}\n")
    with pytest.raises(gradclock.BadInput) as caught:
        gradclock.run("m.py:build", out="out")
    assert message in str(caught.value)
    assert "gradclock/" not in str(caught.value)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("m.py:biuld", {}, "Did you mean build"),
        ("nowhere.py:build", {}, "there is no file nowhere.py"),
        ("no.such.module:build", {}, "No module named 'no'"),
        ("m.py:build", {"args": {"depth": 2}}, "It takes: batch_size"),
    ],
)
def test_a_missing_factory_or_argument(target, settings, message):
    Path("m.py").write_text(TINY_MODEL)
    with pytest.raises(gradclock.BadInput, match=message):
        gradclock.run(target, **settings)


@pytest.mark.parametrize(
    "target", ["mes modèles/a=b/random.py:build", "pack.sub.model:build", "pack/sub/model.py:build"]
)
def test_files_and_modules_import_their_neighbours(target):
    for name, text in {
        "mes modèles/a=b/random.py": "from nearby import build",
        "mes modèles/a=b/nearby.py": TINY_MODEL,
        "pack/__init__.py": "",
        "pack/sub/__init__.py": "",
        "pack/sub/model.py": "from ..net import build",
        "pack/net.py": TINY_MODEL,
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert list(gradclock.run(target, method="backward", **QUICK).cases.status) == ["ok"]


def test_a_global_model_is_not_shared_between_cases():
    Path("m.py").write_text(
        "import torch, gradclock\n"
        "model = torch.nn.Conv2d(2, 2, 2)\n"
        "def mine(model, x, y):\n"
        "    assert model.weight.is_contiguous() == x.is_contiguous()\n"
        "    return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))\n"
        "def build():\n"
        "    return gradclock.Workload(model, torch.randn(2, 2, 3, 3), None,"
        " lambda y, _: y.square().sum(), {'mine': mine})\n"
    )
    result = gradclock.run(
        "m.py:build", method="mine", layout=["as_built", "channels_last"], **QUICK
    )
    assert list(result.cases.status) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("inputs", "targets", "size"),
    [([(7, 7), (4, 7)], [(4,)], 4), ([(1, 9), (4, 9)], [], 4), ([(1, 9), (7, 7)], [(1,)], 1)],
)
def test_the_batch_size_among_shared_tensors(inputs, targets, size):
    assert batch.batch_size(*(tuple(map(torch.zeros, s)) for s in (inputs, targets))) == size
