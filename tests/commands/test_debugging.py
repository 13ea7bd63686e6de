"""What a failure shows, `debug=true`, and workers that fork from a loaded factory."""

import os
import sys
from pathlib import Path

import pytest

import gradclock
from gradclock.cli import main
from support import QUICK, TINY_MODEL

FAILING = """\
import torch
print("importing")

def inner(x):
    print("shape", tuple(x.shape))
    raise KeyError("missing")

def outer(model, x, y):
    return inner(x)

def build(batch_size=4):
    from gradclock import Workload
    x = torch.randn(batch_size, 3)
    return Workload(torch.nn.Linear(3, 3), x, x + 1, torch.nn.MSELoss(), {"mine": outer})

def broken():
    return outer(None, torch.ones(7), None)
"""


def test_a_factorys_failure_shows_all_its_frames_and_what_it_printed(capsys):
    Path("m.py").write_text(FAILING)
    assert main(["run", "m.py:broken"]) == 2
    said = capsys.readouterr().err
    places = [
        said.rindex(text) for text in ("m.py:17, in broken", "m.py:9, in outer", "m.py:6, in")
    ]
    assert places == sorted(places) and "importing\n  shape (7,)" in said
    assert "gradclock/" not in said


def test_so_does_a_cases():
    Path("m.py").write_text(FAILING)
    result = gradclock.run("m.py:build", method=["backward", "mine"], **QUICK)
    assert list(result.cases.status) == ["ok", "crashed"]
    assert all(text in repr(result) for text in ("m.py:9, in outer", "importing", "shape (4, 3)"))


def test_debug_runs_here_raises_the_users_error_and_gives_no_verdict(capsys):
    Path("m.py").write_text(FAILING + f"import os; assert os.getpid() == {os.getpid()}\n")
    assert main(["run", "m.py:build", "method=[backward,func]", "debug=true"]) == 0
    shown = capsys.readouterr().out
    assert "importing" in shown and "agrees with plain autograd" in shown and "faster" not in shown
    assert [path.name for path in Path().iterdir() if path.name != "__pycache__"] == ["m.py"]
    for factory in ("m.py:build", "m.py:broken"):
        with pytest.raises(KeyError) as raised:
            gradclock.run(factory, method="mine", debug=True)
        assert raised.traceback[-1].name == "inner"
    assert "m" not in sys.modules


@pytest.mark.parametrize(
    ("holding", "imports"),
    [("", 1), ("held = open('m.py')", 7), ("threading.Timer(99, print).start()", 7)],
)
def test_a_factory_is_imported_once_unless_a_fork_would_lose_what_it_holds(holding, imports):
    counting = "import threading\nwith open('imports', 'a') as file: file.write('x')\n"
    Path("m.py").write_text(f"{TINY_MODEL}\n{counting}{holding}\n")
    assert list(gradclock.run("m.py:build", method="backward", **QUICK).cases.status) == ["ok"]
    assert len(Path("imports").read_text()) == imports


def test_what_a_factory_keeps_from_one_batch_size_does_not_reach_the_next():
    keeping = "from functools import cache\nonce = cache(lambda: [])\n"
    keeping += (
        "def kept(batch_size=4):\n    once().append(batch_size)\n    return build(once()[0])\n"
    )
    Path("m.py").write_text(f"{TINY_MODEL}\n{keeping}")
    result = gradclock.run("m.py:kept", method="backward", batch_size=[6, 64], **QUICK)
    assert list(result.cases.samples_per_call) == [6, 64]


def test_one_sides_import_and_factory_leave_the_other_alone():
    patching = (
        "def patched(batch_size=4):\n    nn.Tanh.forward = lambda _, x: x\n    return build()\n"
    )
    Path("m.py").write_text(f"{TINY_MODEL}\n{patching}")
    assert gradclock.compare("m.py:patched", "m.py:build", **QUICK).cases.status[1] == "wrong"
