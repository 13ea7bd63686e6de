"""`explain` and `compare` on scripts. Nothing here depends on how fast they are."""

import json
from pathlib import Path

import pytest

import gradclock
from gradclock.cli import main
from gradclock.results.records import Sample
from gradclock.runner.jobs import loops
from gradclock.runner.scheduler import blocks, repeats, steps
from training_script import QUICK, SCRIPT, written

TWO_GPUS = (
    "student = nn.DataParallel(student); vars(student).update(device_ids=[0, 1], "
    "src_device_obj=torch.device('cpu'), scatter=lambda x, *_: ([x, x], [{}, {}]))"
)


@pytest.mark.end_to_end
def test_a_script_gets_its_arguments_and_its_own_lines():
    assert main(["explain", written(), *QUICK, "report=on", "--", "--epochs", "99"]) == 0
    stored = json.loads(Path("out/findings.json").read_text())
    assert {line["file"] for line in stored["lines"]} == {"train.py"}
    assert {13, 14, 16} <= {line["line"] for line in stored["lines"]}
    assert {"data", "forward", "backward", "optimizer"} <= stored["phases"].keys()
    assert "optimizer.zero_grad()" in Path("out/report.html").read_text()


def test_a_module_runs_as_with_python_m():
    written("package/train.py", "import torch\n", "import torch\nfrom . import __name__ as _\n")
    lines = gradclock.explain("package.train", argv=["--epochs", 99]).lines
    assert {line.file for line in lines} == {"package/train.py"}


def test_a_script_with_its_own_hydra_and_loader_processes():
    head, _, body = SCRIPT.replace("shuffle=True", "num_workers=1").partition("student, teacher")
    lines = ("student, teacher" + body).splitlines()
    Path("train.py").write_text(
        head.partition("parser =")[0]
        + "import hydra\n@hydra.main(version_base=None)\ndef main(options):\n"
        + "".join(f"    {line}\n" for line in lines)
        + "main()"
    )
    assert gradclock.explain("train.py", argv=["+epochs=99", "hydra.job.chdir=true"]).lines
    assert [path.name for path in Path().iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("options =", "print('hello'); 1 / 0; _ =", ['train.py", line 8', "ZeroDiv", "hello"]),
        ("options =", "input('Go on? '); _ =", ["waits for input", "Go on?"]),
        ("default=10_000", "required=True", ["exited with status 2", "required: --epochs"]),
        ("optimizer.zero_grad()", "raise SystemExit", ["ended after 1 step,"]),
        ("default=10_000", "default=0", ["without a training step", "train.py:build"]),
        ("optimizer =", f"{TWO_GPUS}; optimizer =", ["train.py:14", "CUDA_VISIBLE_DEVICES=0"]),
        (
            "import argparse",
            "import os; os.environ['TORCH_COMPILE_DISABLE'] = '1'; import argparse",
            ["train.py:1", "Put TORCH_COMPILE_DISABLE=1 before"],
        ),
        (
            "import argparse",
            "import os; os.environ.update(TORCHINDUCTOR_MAX_AUTOTUNE='1'); import argparse",
            ["train.py:1", "Put TORCHINDUCTOR_MAX_AUTOTUNE=1 before"],
        ),
    ],
)
def test_a_script_that_cannot_be_followed(old, new, said, capsys):
    assert main(["explain", written("train.py", old, new), *QUICK]) == 2
    message = capsys.readouterr().err
    assert [part for part in said if part not in message] == []
    assert "gradclock/" not in message


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "MKL_NUM_THREADS"])
def test_a_script_may_set_the_variables_that_are_still_in_time(name):
    same = "OMP_WAIT_POLICY=os.environ['OMP_WAIT_POLICY']"
    setting = f"import os; os.environ.update({name}='3', TORCH_HOME='.', TORCH_LOGS='', {same})\n"
    at_first = "        assert globals().setdefault('threads', torch.get_num_threads()) == 3"
    Path("train.py").write_text(setting + SCRIPT + at_first)
    assert gradclock.explain("train.py", seconds=0.01).lines


@pytest.mark.parametrize(
    "compiling",
    [
        "torch.compile(torch.sin, backend=lambda *_: time.sleep(600))(torch.ones(1))",
        "import torch.utils.cpp_extension as e; e._jit_compile = lambda *_, **__: time.sleep(600)\n"
        "e.load('mine', [])",
    ],
    ids=["model", "extension"],
)
def test_a_scripts_own_compiling_is_held_to_compile_timeout(compiling):
    Path("train.py").write_text(f"import time, torch\n{compiling}")
    with pytest.raises(gradclock.BadInput, match="Raise compile_timeout="):
        gradclock.explain("train.py", timeout=30, compile_timeout=0.1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("explain train.py --epochs 3", "go after --"),
        ("explain train.py batch_size=3", "its arguments have no {batch_size}"),
        ("run train.py threads=1", "threads= is for a factory"),
        ("explain small_mlp -- -h", "is for a script"),
        ("compare train.py", "takes 2 scripts"),
        ("tune trian.py", "no file trian.py"),
    ],
)
def test_a_mistyped_command(words, said, capsys):
    written()
    assert main(words.split()) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "status", "said"),
    [
        ("teacher(x)", "teacher(x).detach()", 0, "steps and the ends of"),
        (".mean()", ".sum()", 1, "in step 1, the gradient of `student."),
        ("lr=0.01", "lr=0.02", 1, "in step 1, the lr of `student.weight` is 0.02, and not 0.01"),
        ("optimizer.zero_grad()", "pass", 1, "in step 2, the gradient of `student."),
    ],
)
def test_compare_holds_two_scripts_to_each_other(old, new, status, said, step_clock, capsys):
    assert main(["compare", written(), written("new.py", old, new), *QUICK]) == status
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(("slow_in", "is_uneven"), [({0, 1, 2}, True), ({0, 2}, False)])
def test_a_slow_round_counts_only_if_it_comes_in_every_repeat(slow_in, is_uneven):
    samples = [
        Sample(0, 0, "", repeat, turn, 1, 9 if turn == 3 and repeat in slow_in else 1)
        for repeat in range(3)
        for turn in range(8)
    ]
    assert blocks.is_uneven(samples) == is_uneven


@pytest.mark.parametrize(
    ("periods", "total"), [((), 48), ((4,), 48), ((20,), 40), ((150,), 150), ((20, 9000), 40)]
)
def test_the_timed_steps_make_up_whole_epochs_that_fit(periods, total):
    assert sum(blocks.blocks_for(0.01, 0.5, periods, most_s=2)) == total


def test_a_block_holds_whole_rounds_of_a_loaders_workers():
    assert blocks.blocks_for(0.04, 0.5, (9000,), most_s=2, workers=4) == [4, 4, 4]


def test_what_lies_between_the_updates_is_timed():
    """The sleep is a least time, which no noise can shorten."""
    validation = "    student.eval(); __import__('time').sleep(0.08); student.train()\n"
    Path("new.py").write_text(SCRIPT.replace("10_000", "4") + validation)
    Path("old.py").write_text(SCRIPT.replace("10_000", "4"))
    result = gradclock.compare("old.py", "new.py", seconds=0.01, workers=5)
    assert result.cases.median_s[1] >= 0.08 / 8
    assert "whole epochs or rounds of 8" in result.answer


def test_a_script_that_differs_from_itself_is_timed_and_unchecked(step_clock, capsys):
    written("train.py", "randn(2048, 4)", "randn(2048, 4) * random.SystemRandom().uniform(1, 1e6)")
    assert main(["compare", "train.py", "train.py", *QUICK]) == 3
    assert "the original differs from itself" in capsys.readouterr().out
    result = gradclock.load("out")
    assert not result.passed
    assert result.cases.median_s.notna().all()


def test_compare_tells_its_check_at_once_and_resumes(step_clock, monkeypatch, capsys):
    words, plain, numbers = ["compare", written(), "train.py", *QUICK], steps.StepTurns.repeat, []

    def repeat(self, pool, number, index):
        numbers.append(number)
        if len(numbers) == 3:
            raise KeyboardInterrupt
        return plain(self, pool, number, index)

    monkeypatch.setattr(steps.StepTurns, "repeat", repeat)
    assert main(words) == 130
    assert "It trains alike over" in capsys.readouterr().err
    monkeypatch.delattr(loops, "check")
    assert main(words) == 0
    assert numbers == [0, 1, 2, 2, 3, 4]
    assert gradclock.load("out").samples.worker.nunique() == 5


def test_a_side_that_is_surely_slower_exits_1(step_clock, capsys):
    step_clock["slower.py"] = 1.2
    assert main(["compare", written(), written("slower.py"), *QUICK]) == 1
    assert "surely slower by more than 5%" in capsys.readouterr().out


def test_a_small_budget_leaves_compare_its_least_repeats(step_clock):
    result = gradclock.compare(written(), "train.py", workers=8, budget=0.5)
    assert result.passed
    assert result.samples.worker.nunique() == repeats.LEAST_REPEATS
