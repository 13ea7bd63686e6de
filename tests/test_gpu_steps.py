"""`make gpu`, with stand-ins for its steps."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from gradclock.results import files
from support import ROOT, made_up_run, shell


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu")


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_installs_nothing():
    printed = shell("make", "--no-print-directory", "gpu", cwd=ROOT, code=2).stdout
    assert printed == "make gpu needs an NVIDIA GPU, and nvidia-smi finds none.\n"


def test_the_steps_cover_the_tests_the_studies_and_the_benchmarks(gpu, monkeypatch):
    monkeypatch.chdir(ROOT)
    studies = {path.stem for path in Path("conf/study").iterdir()}
    scripts = "explain-amp", "compare-tf32", "tune-loader", "explain-compile"
    assert {
        "test_cuda",
        "test_clock",
        "test_recurrent",
        *scripts,
        *studies,
        "race",
        "calibration-50",
    } <= dict(gpu.steps("full")).keys()


def test_a_step_is_done_once_a_failure_stops_no_other_and_a_paused_one_goes_on(gpu, monkeypatch):
    statuses, ran = {"a": [0], "b": [1, 0], "c": [None, None, 0]}, []

    def attempt(words, log, seconds):
        ran.append((words[0], seconds))
        return statuses[words[0]].pop(0)

    monkeypatch.setattr(gpu, "attempt", attempt)
    todo = {name: [name] for name in statuses}
    assert [gpu.run(todo, minutes) for minutes in (0, 60, 60)] == [["a", "b", "c"], ["b"], []]
    assert ran == [(name, 540) for name in "abcccb"]


def test_a_step_that_reaches_its_limit_is_stopped(gpu):
    assert gpu.attempt(["-c", "import signal; signal.pause()"], Path("log"), 0.1) is None


def test_make_reference_takes_the_archive_in():
    files.save(made_up_run([(1, {"device": "cuda"})]), Path("gpu/results/one"))
    files.write_files({Path("gpu/results/machine.json"): json.dumps({"id": "card-2c-123"})})
    files.write_files({Path("gpu/benchmarks/calibration-cuda.json"): "{}"})
    shell(
        sys.executable, ROOT / "benchmarks/reference.py", shutil.make_archive("gpu", "gztar", "gpu")
    )
    assert "on cuda" in Path("reports/reference/card-2c/README.md").read_text()
    assert Path("outputs/benchmarks/calibration-cuda.json").exists()
