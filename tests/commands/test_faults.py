"""Faults, with real processes."""

import json
import resource
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

import gradclock
from gradclock.report.pages import single_file
from gradclock.results import files
from gradclock.runner import locks
from gradclock.sweeps.config.compose import compose
from support import (
    QUICK,
    QUICK_WORDS,
    TINY_MODEL,
    environment,
    is_gone,
    shell,
    start,
    table,
    wait_until,
)

FAULTY = (
    TINY_MODEL
    + """
import ctypes, os, signal, time, gradclock

def faulty(batch_size=4):
    model, inputs, targets, loss_fn = build(batch_size)
    calls = []

    def right(model, inputs, targets):
        return torch.autograd.grad(loss_fn(model(inputs), targets), list(model.parameters()))

    def dies_later(*batch):
        calls.append(1)
        return right(*batch) if len(calls) < 6 else os._exit(7)

    methods = {
        "hangs": lambda *_: time.sleep(600),
        "segfaults": lambda *_: ctypes.string_at(0),
        "raises": lambda *_: [][0],
        "hoards": lambda *_: torch.ones(10**15),
        "dies_later": dies_later,
        "signalled": lambda *_: os.kill(os.getpid(), signal.SIGRTMIN + 2),
        "right": right,
    }
    return gradclock.Workload(model, inputs, targets, loss_fn, methods)
"""
)
# Logs each batch size that is built, and hangs on the second while a file named `block` exists.
BLOCKING = (
    TINY_MODEL
    + """
import os, pathlib, time

def logged(batch_size=2):
    with open("built.log", "a") as log:
        print(batch_size, file=log)
    while batch_size == 3 and os.path.exists("block"):
        pathlib.Path("blocked").touch()
        time.sleep(0.1)
    return build(batch_size)
"""
)
RUN = [
    "gradclock",
    "run",
    "m.py:logged",
    "method=backward",
    "out=out",
    "tracking=off",
    "report=off",
    *QUICK_WORDS,
]


def test_a_failing_method_costs_only_its_own_case():
    Path("m.py").write_text(FAULTY)
    methods = ["backward", "hangs", "segfaults", "raises", "hoards", "dies_later"]
    methods += ["signalled", "right"]
    cases = gradclock.run("m.py:faulty", method=methods, timeout=5, **QUICK).cases
    assert list(cases.status) == [
        "ok",
        "timeout",
        "crashed",
        "crashed",
        "out_of_memory",
        "crashed",
        "crashed",
        "ok",
    ]
    assert list(cases.median_s.notna()) == list(cases.status == "ok")
    assert "SIGSEGV at" in cases.reason[2]


def start_until_blocked(*words):
    Path("block").touch()
    process = start(*words)
    wait_until(lambda: Path("blocked").exists() or process.poll() is not None)
    return process


def interrupt(words, how, victim=lambda process: process):
    process = start_until_blocked(*words)
    family = psutil.Process(process.pid).children(recursive=True)
    victim(psutil.Process(process.pid)).send_signal(how)
    process.wait(60)
    wait_until(lambda: all(map(is_gone, family)), 30)
    for name in ("block", "blocked", "built.log"):
        Path(name).unlink()
    return process.returncode


def builds(size):
    """Two are the trial calls before anything is timed."""
    return Path("built.log").read_text().split().count(str(size))


@pytest.mark.parametrize(
    ("how", "sizes"),
    [
        (signal.SIGINT, ["batch_size=[2,3]"]),
        pytest.param(signal.SIGKILL, ["batch_size=[2,3]"], marks=pytest.mark.slow),
        (signal.SIGKILL, ["-m", "batch_size=2,3"]),
    ],
)
def test_an_interrupted_run_keeps_its_cases_leaves_no_worker_and_resumes(how, sizes):
    Path("m.py").write_text(BLOCKING)
    assert interrupt([*RUN, *sizes], how) == (130 if how == signal.SIGINT else -9)
    [finished] = table("out/0/cases.csv" if "-m" in sizes else "out/cases.csv")
    assert "Traceback" not in Path("output.log").read_text()
    assert ("With out=out," in Path("output.log").read_text()) == (how == signal.SIGINT)
    shell(*RUN, *sizes)
    rows = table("out/cases.csv")
    assert (rows[0], rows[1]["status"], builds(2)) == (finished, "ok", 2)
    assert not list(Path("out").glob(".*"))


def test_changed_code_is_never_mixed_into_an_old_run():
    Path("m.py").write_text(BLOCKING)
    interrupt([*RUN, "batch_size=[2,3]"], signal.SIGKILL)
    Path("m.py").write_text(BLOCKING.replace("Tanh", "ReLU"))
    shell(*RUN, "batch_size=[2,3]")
    assert builds(2) > 5


@pytest.mark.parametrize(
    ("sizes", "edit"),
    [
        (["batch_size=[2,3]"], BLOCKING.replace("Tanh", "ReLU")),
        pytest.param(["batch_size=[2,3]"], "half an edit (", marks=pytest.mark.slow),
        pytest.param(
            ["-m", "batch_size=2,3,4"], BLOCKING.replace("Tanh", "ReLU"), marks=pytest.mark.slow
        ),
    ],
    ids=["another model", "a syntax error", "in a sweep"],
)
def test_an_edit_during_a_run_stops_it_and_undoing_it_resumes(sizes, edit):
    Path("m.py").write_text(BLOCKING)
    process = start_until_blocked(*RUN, *sizes)
    Path("m.py").write_text(edit)
    Path("block").unlink()
    assert process.wait(120) == 2
    output = Path("output.log").read_text()
    assert ("m.py changed during the run" in output, "Traceback" in output) == (True, False)
    [finished] = table("out/cases.csv")
    Path("m.py").write_text(BLOCKING)
    shell(*RUN, *sizes)
    first, *rest = table("out/cases.csv")
    assert (first, {row["status"] for row in rest}) == (finished, {"ok"})


def test_a_config_edited_during_a_sweep_stops_it_and_its_report_says_so():
    Path("m.py").write_text(BLOCKING)
    Path("conf").mkdir()
    Path("conf/gradclock.yaml").write_text("seed: 1")
    process = start_until_blocked(*RUN, "-m", "batch_size=2,3,4")
    Path("conf/gradclock.yaml").write_text("seed: 2")
    Path("block").unlink()
    assert process.wait(120) == 2
    assert "gradclock.yaml changed during the run" in Path("output.log").read_text()
    assert "lacks all or part of these jobs: 2." in single_file(files.load(Path("out")))


def test_it_resumes_under_dvc_which_deletes_the_outputs():
    Path("m.py").write_text(BLOCKING)
    stage = {"cmd": " ".join([*RUN, "'batch_size=[2,3]'"]), "outs": [{"out": {"cache": False}}]}
    Path("dvc.yaml").write_text(json.dumps({"stages": {"measure": stage}}))
    shell("dvc", "init", "--no-scm")

    def the_stage(dvc):
        return [p for p in dvc.children(recursive=True) if "m.py:logged" in p.cmdline()][-1]

    interrupt(["dvc", "repro"], signal.SIGKILL, the_stage)
    shell("dvc", "repro")
    assert (len(table("out/cases.csv")), builds(2)) == (2, 2)


def test_a_full_disk_leaves_earlier_results_whole():
    Path("m.py").write_text(BLOCKING)
    gradclock.run("m.py:build", method="backward", out="out", tracking=False, report=False, **QUICK)
    before = {path.name: path.read_bytes() for path in Path("out").iterdir()}

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    done = subprocess.run(
        RUN, env=environment(), capture_output=True, text=True, preexec_fn=fill_the_disk
    )
    assert (done.returncode, "Cannot write" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )
    assert {
        path.name: path.read_bytes() for path in Path("out").iterdir() if path.is_file()
    } == before


def test_a_second_process_waits_and_says_for_what():
    Path("m.py").write_text(BLOCKING)
    with locks.exclusive([], "the first job", print):
        process = start(*RUN)
        wait_until(lambda: "the first job" in Path("output.log").read_text())
        assert builds(2) == 2
    assert process.wait(120) == 0


@pytest.mark.parametrize("mode", [[], pytest.param(["-m"], marks=pytest.mark.slow)])
def test_a_second_process_waits_for_a_folder_that_the_first_writes(mode):
    Path("m.py").write_text(BLOCKING)
    with locks.writing(Path("out").absolute(), "the first job", print):
        process = start(*RUN, *mode)
        wait_until(lambda: "Waiting for out=out" in Path("output.log").read_text())
        assert not Path("out").exists()
    assert process.wait(120) == 0


@pytest.mark.parametrize("mode", ["run", "sweep"])
def test_commandsstarted_in_one_second_get_a_folder_each(mode):
    folders = [compose([]).hydra[mode].dir for _ in range(2)]
    assert folders[0] != folders[1]


def test_a_server_that_is_down_costs_a_warning_and_the_run_is_logged_later_once(
    monkeypatch, capsys
):
    from gradclock.cli import main
    from support import mlflow_runs

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert main(["run", "workload=small_mlp", "method=func", "out=out", *QUICK_WORDS]) == 0
    assert "Connection refused" in capsys.readouterr().err.partition("Warning: MLflow")[2]
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    for _ in range(2):
        assert main(["report", "out"]) == 0
    parents, children = mlflow_runs(f"sqlite:///{Path('mlflow.db').resolve()}", "small_mlp")
    assert (len(parents), len(children)) == (1, 2)


def test_machine_replaces_only_its_own_file():
    from gradclock.cli import main

    Path("mine.json").write_text('{"memory_gib": 64}')
    assert [main(["machine", f"out={name}.json"]) for name in ("mine", "new", "new")] == [2, 0, 0]
    assert Path("mine.json").read_text() == '{"memory_gib": 64}'


@pytest.mark.gpu
def test_after_a_cuda_error_the_next_case_gets_a_fresh_worker():
    poison = '"raises": lambda m, x, y: x[torch.tensor([99], device=x.device)].sum().item(),'
    Path("m.py").write_text(FAULTY.replace('"raises": lambda *_: [][0],', poison))
    cases = gradclock.run(
        "m.py:faulty", method=["backward", "raises", "right"], device="cuda", **QUICK
    ).cases
    assert list(cases.status) == ["ok", "crashed", "ok"]


@pytest.mark.slow
def test_recompiling_while_timed_is_a_warning():
    Path("m.py").write_text(
        "import torch\ntorch._dynamo.config.recompile_limit = 10**6\n"
        "@torch.compile(backend='eager', dynamic=False)\n"
        "def same(x, step):\n    return x + 0 * step\n"
        "steps = iter(range(10**6))\n"
        "def build():\n"
        "    loss_fn = lambda y, _: same(y, next(steps)).sum()\n"
        "    return torch.nn.Linear(2, 2), torch.ones(2, 2), None, loss_fn\n"
    )
    assert any(
        "recompiled" in w for w in gradclock.run("m.py:build", method="backward", **QUICK).warnings
    )


@pytest.mark.slow
def test_spawned_workers_measure_as_forked_ones_do():
    Path("m.py").write_text(FAULTY)
    words = "gradclock run m.py:faulty method=[segfaults,right] out=out tracking=off report=off"
    shell(*words.split(), *QUICK_WORDS, GRADCLOCK_START="spawn")
    crashed, right = table("out/cases.csv")
    assert ("SIGSEGV at" in crashed["reason"], right["status"]) == (True, "ok")
