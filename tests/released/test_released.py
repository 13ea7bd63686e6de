"""Commit b987aa8 is a release. `stored/` is what `program.py` wrote with it: never edit either."""

import json
import shutil
import sys
from pathlib import Path

import pandas
import pytest

import gradclock
from gradclock.cli import main
from support import mlflow_runs, shell

HERE = Path(__file__).parent
ANSWERS = {
    "run": "For the per-sample gradients of model.py:build on cpu at batch 3",
    "sweep": "For the gradient of model.py:build on cpu at batch 3",
    "explain": "select_in_loop",
    "compare": "They were compared once",
    "check": "For the gradient of calibration",
}


def test_a_program_written_for_the_release_works():
    shell(sys.executable, str(shutil.copy(HERE / "program.py", ".")))
    assert {path.name for path in Path("stored").iterdir()} == ANSWERS.keys()


@pytest.mark.parametrize("kind", ANSWERS)
def test_a_stored_result_opens_whole(kind):
    folder = HERE / "stored" / kind
    result = gradclock.load(folder)
    assert ANSWERS[kind] in result.answer
    for name, frame in (("cases", result.cases), ("samples", result.samples)):
        paths = sorted(folder.glob(f"*/{name}.csv")) or [folder / f"{name}.csv"]
        stored = pandas.concat(map(pandas.read_csv, paths))
        assert len(frame) == len(stored)
        for column in stored if len(stored) else ():
            expected = stored[column].fillna("").tolist()
            assert frame[column].astype(object).fillna("").tolist() == pytest.approx(expected)
    if kind == "explain":
        stored = json.loads((folder / "findings.json").read_text())
        added = {"calls": None, "kind": "zeros"}
        assert result.findings == [finding | added for finding in stored["findings"]]
        assert result.lines == [line | {"calls": None} for line in stored["lines"]]
    assert kind != "compare" or result.passed


def test_stored_results_are_reported_and_logged():
    assert main(["report", str(HERE / "stored"), "out=pages"]) == 0
    assert "select_in_loop" in Path("pages/index.html").read_text()
    parents, children = mlflow_runs("sqlite:///mlflow.db", "mine")
    assert (len(parents), len(children)) == (1, 5)
