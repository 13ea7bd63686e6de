"""The whole pipeline, shortened, and the package as it is installed elsewhere."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from support import QUICK_WORDS, ROOT, TINY_MODEL, mlflow_runs, shell, table

STUDIES = ["per_sample", "batching", "autograd_overhead", "input_gradient", "phases", "layout"]
STUDIES += ["second_order"]


def test_dvc_repro_runs_every_study_and_then_only_what_changed():
    for name in ("conf", "pipeline"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    Path(".dvc").mkdir()
    for name in ("dvc.yaml", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/.gitignore"):
        shutil.copy(ROOT / name, name)
    Path("params.yaml").write_text(
        (ROOT / "params.yaml").read_text().replace("size: default", "size: smoke")
    )
    shell("git", "init", "-q")
    shell("git", "add", ".")

    def stages():
        output = shell("dvc", "repro", PYTHONPATH=str(Path("pipeline").resolve())).stdout
        return re.findall(r"Running stage '(.+)'", output)

    def append(path, text):
        Path(path).write_text(Path(path).read_text() + text)

    assert stages() == ["machine", *(f"measure@{study}" for study in STUDIES), "report"]
    for study in STUDIES:
        assert {row["status"] for row in table(f"results/{study}/cases.csv")} == {"ok"}
        parents, children = mlflow_runs(f"sqlite:///{Path('mlflow.db').resolve()}", study)
        assert (len(parents), len(children)) == (1, len(table(f"results/{study}/cases.csv")))
    metrics = json.loads(Path("reports/local/metrics.json").read_text())
    assert all(any(name.startswith("cpu_") for name in metrics[study]) for study in STUDIES)
    assert "cpu_loop_cost" in shell("dvc", "metrics", "show").stdout
    assert "scalar_reads (overhead) at" in Path("reports/local/layout.html").read_text()
    assert shell("git", "ls-files", "-mo", "--exclude-standard").stdout == "dvc.lock\n"
    assert stages() == ["machine"]
    append("pipeline/gradclock/report/templates/reading.txt", "One more sentence.")
    assert stages() == ["machine", "report"]
    assert "One more sentence." in Path("reports/local/phases.html").read_text()
    append("conf/study/autograd_overhead.yaml", "phases: true\n")
    assert stages() == ["machine", "measure@autograd_overhead", "report"]


@pytest.mark.slow
def test_the_wheel_runs_a_study_a_file_and_a_new_project():
    pip = sys.executable, "-m", "pip"
    shell(*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", "dist", str(ROOT))
    shell(
        *pip,
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        "site",
        *map(str, Path("dist").glob("*.whl")),
    )
    site = {"PYTHONPATH": str(Path("site").resolve())}
    where = shell(
        sys.executable,
        "-c",
        "from gradclock.config.folders import packaged; print(packaged())",
        **site,
    )
    assert where.stdout.startswith(site["PYTHONPATH"])
    Path("m.py").write_text(TINY_MODEL)
    for what in (["study=autograd_overhead", "size=smoke"], ["m.py:build"]):
        assert (
            "95% interval"
            in shell("gradclock", "run", *what, "tracking=off", *QUICK_WORDS, **site).stdout
        )
    shell("gradclock", "init", "my project", **site)
    assert "exists" in shell("gradclock", "init", "my project", "m.py:build", code=2, **site).stderr
    Path("my project/conf/gradclock.yaml").write_text("seconds: 0.01\n")
    shell("dvc", "repro", cwd="my project", **site)
    assert "per_sample of model.py:build" in Path("my project/reports/local/index.html").read_text()
