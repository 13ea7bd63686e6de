import inspect
import random
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import gradclock
from gradclock.sweeps.config import compose
from support import QUICK, QUICK_WORDS, TINY_MODEL, shell


@pytest.mark.end_to_end
def test_a_closure_is_measured_and_the_caller_is_left_as_it_was():
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Flatten()).eval()
    model[0].weight.grad = torch.ones_like(model[0].weight)

    def build(batch_size=3, scale=1):
        return (
            model,
            scale * torch.randn(batch_size, 2, 2, 2),
            torch.randn(batch_size, 2),
            nn.MSELoss(),
        )

    def state():
        weight = model[0].weight
        values = weight.tolist(), weight.grad.tolist(), weight.stride()
        return values, random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads()

    before = state()
    settings = QUICK | {
        "threads": [1, 2],
        "layout": ["as_built", "channels_last"],
        "args": {"scale": 2},
    }
    result = gradclock.run(build, method="backward", **settings)
    assert state() == before
    assert not list(Path().iterdir())
    assert set(
        zip(result.cases.status, result.cases["mode"], result.cases.batch_size, strict=True)
    ) == {("ok", "eval", 3)}
    assert "Using 2 threads is" in result.answer
    assert "<table>" in result._repr_html_()
    assert gradclock.load(result.save("saved")).cases.equals(result.cases)


@pytest.mark.end_to_end
def test_a_script_needs_no_main_guard():
    call = f"print(*gradclock.run(build, method='backward', **{QUICK}).cases.status)"
    Path("script.py").write_text(f"{TINY_MODEL}\nimport gradclock\n{call}\n")
    assert shell(sys.executable, "script.py").stdout == "ok\n"


def test_what_cannot_be_a_factory_is_refused():
    lock = threading.Lock()
    with pytest.raises(gradclock.BadInput, match="Create that object inside the factory"):
        gradclock.run(lambda: lock)
    with pytest.raises(gradclock.BadInput, match="The factory is a Linear"):
        gradclock.run(nn.Linear(1, 1))
    with pytest.raises(gradclock.BadInput, match="Did you mean batch_size"):
        gradclock.run(lambda: None, batch_sizes=[1])


def test_help_and_the_package_import_nothing_heavy():
    code = "import sys, gradclock.cli as c; c.main(['--help']); "
    code += "print({'torch', 'hydra', 'numpy'} & {*sys.modules})"
    assert shell(sys.executable, "-c", code).stdout.endswith("set()\n")


def test_an_ascii_terminal_still_gets_its_answer():
    words = "gradclock run workload=small_mlp method=func tracking=off report=off"
    assert "95% interval" in shell(*words.split(), *QUICK_WORDS, PYTHONIOENCODING="ascii").stdout


def test_an_editor_sees_each_setting_of_run():
    assert {*inspect.signature(gradclock.run).parameters} == {
        *set(compose.setting_names()) - {"argv", "budget", "rev"},  # those are for other commands
        "build",
        "settings",
    }
