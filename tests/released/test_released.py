"""Programs that follow a release's manual, and in `stored/` what they wrote with that release.

`program.py` is for commit b987aa8 and `scripts_program.py` for 9e007e2. Never edit any of them.
"""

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
WRITTEN_BY = {
    "program.py": {
        "run": "For the per-sample gradients of model.py:build on cpu at batch 3",
        "sweep": "For the gradient of model.py:build on cpu at batch 3",
        "explain": "select_in_loop",
        "compare": "They were compared once",
        "check": "For the gradient of calibration",
    },
    "scripts_program.py": {
        "explain_script": "train.py:8 loses up to 62% of the time",
        "compare_scripts": "edited.py is 2.96× faster than train.py",
        "tune": "With no_anomaly_mode, a step of train.py is 3.23× faster.",
        "variants": "For the clipped sum of model.py:build on cpu at batch 4, keep layerwise",
    },
}
ANSWERS = WRITTEN_BY["program.py"] | WRITTEN_BY["scripts_program.py"]


@pytest.mark.slow
@pytest.mark.end_to_end
@pytest.mark.parametrize("program", WRITTEN_BY)
def test_a_program_written_for_a_release_works(program):
    shell(sys.executable, str(shutil.copy(HERE / program, ".")))
    assert {path.name for path in Path("stored").iterdir()} == WRITTEN_BY[program].keys()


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
    if (folder / "findings.json").exists():
        stored = json.loads((folder / "findings.json").read_text())
        for name in ("findings", "lines"):
            for found, written in zip(getattr(result, name), stored[name], strict=True):
                assert found.items() >= written.items()
    assert kind != "explain" or {finding["kind"] for finding in result.findings} == {"zeros"}
    assert not kind.startswith("compare") or result.passed
    if kind == "tune":
        assert [change.name for change in result.changes] == ["no_anomaly_mode", "threads_2"]
        assert result.combined_speedup == pytest.approx(3.23, abs=0.01)


def test_stored_results_are_reported_and_logged():
    assert main(["report", str(HERE / "stored"), "out=pages"]) == 0
    assert "select_in_loop" in Path("pages/index.html").read_text()
    parents, children = mlflow_runs("sqlite:///mlflow.db", "mine")
    assert (len(parents), len(children)) == (1, 5)
