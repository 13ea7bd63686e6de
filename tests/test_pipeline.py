"""The whole pipeline, shortened, and the package as it is installed elsewhere."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from gradclock.cli import main
from gradclock.results import files
from gradclock.sweeps.config import params
from support import QUICK_WORDS, ROOT, TINY_MODEL, made_up_run, mlflow_runs, shell, table

STUDIES = ["per_sample", "batching", "autograd_overhead", "input_gradient", "phases", "layout"]
STUDIES += ["second_order"]
STUDY = "name: {}\ngrids: [{{workload: 'model.py:build', method: backward, threads: 1}}]\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "studies", [["layout"], pytest.param(STUDIES, marks=pytest.mark.end_to_end)]
)
def test_dvc_repro_runs_every_study_and_then_only_what_changed(studies):
    for name in ("conf", "pipeline"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    Path(".dvc").mkdir()
    shutil.copytree(ROOT / ".dvc/plots", ".dvc/plots")
    for name in ("dvc.yaml", ".dvcignore", ".gitignore", ".dvc/config", ".dvc/.gitignore"):
        shutil.copy(ROOT / name, name)
    settings = (ROOT / "params.yaml").read_text().replace("size: default", "size: smoke")
    settings = settings.replace(", ".join(STUDIES), ", ".join(studies))
    Path("params.yaml").write_text(settings.replace("threads: null", "threads: 1"))
    shell("git", "init", "-q")
    shell("git", "add", ".")

    def dvc(*words):
        return shell("dvc", *words, PYTHONPATH=str(Path("pipeline").resolve())).stdout

    def stages(*targets):
        return re.findall(r"Running stage '(.+)'", dvc("repro", *targets))

    def changed():
        return set(json.loads(dvc("status", "--json")))

    def append(path, text):
        Path(path).write_text(Path(path).read_text() + text)

    assert stages() == ["machine", "profiler", *(f"measure@{s}" for s in studies), "report"]
    for study in studies:
        assert {row["status"] for row in table(f"results/{study}/cases.csv")} == {"ok"}
        parents, children = mlflow_runs(f"sqlite:///{Path('mlflow.db').resolve()}", study)
        assert (len(parents), len(children)) == (1, len(table(f"results/{study}/cases.csv")))
    metrics = json.loads(Path("reports/local/metrics.json").read_text())
    assert all(any(name.startswith("cpu_") for name in metrics[study]) for study in studies)
    assert next(iter(metrics["layout"])) in shell("dvc", "metrics", "show").stdout
    assert "scalar_reads (overhead) at" in Path("reports/local/layout.html").read_text()
    assert shell("git", "ls-files", "-mo", "--exclude-standard").stdout.split() == [
        "dvc.lock",
        "summary/metrics.json",
        "summary/times.json",
    ]
    assert changed() == {"machine"}
    append("pipeline/gradclock/report/templates/reading.txt", "One more sentence.")
    assert changed() == {"machine", "report"}
    append("pipeline/gradclock/profiler/ledger.py", "# One more line.")
    assert stages("profiler") == ["profiler"]
    assert changed() == {"machine", "measure@layout", "report"}
    if "phases" in studies:
        append("conf/study/phases.yaml", "phases: true\n")
        assert changed() == {"machine", "profiler", "measure@layout", "measure@phases", "report"}


def test_dvc_experiments_in_a_new_project():
    shell("gradclock", "init", ".")
    Path("model.py").write_text(TINY_MODEL)
    Path("conf/gradclock.yaml").write_text("seconds: 0.01\nworkers: 5\ntracking: false\n")
    Path("conf/study/my_model.yaml").write_text(STUDY.format("my_model"))
    who = {
        f"GIT_{r}_{k}": "t@example.org" for r in ("AUTHOR", "COMMITTER") for k in ("NAME", "EMAIL")
    }
    shell("dvc", "repro")
    shell("git", "add", ".")
    shell("git", "commit", "-qm", "First", **who)
    tracked = shell("git", "ls-files").stdout.split()
    assert "summary/metrics.json" in tracked and not any("results" in name for name in tracked)
    refused = shell("dvc", "exp", "run", "-S", "+batchsize=64", code=255, **who)
    assert "Did you mean batch_size?" in refused.stderr
    shell("git", "checkout", "params.yaml")
    shutil.copytree("results/my_model", "results/removed")
    shell("dvc", "exp", "run", "-S", "batch_size=64", **who)
    assert {row["batch_size"] for row in table("results/my_model/cases.csv")} == {"64"}
    machine = json.loads(Path("machine.json").read_text())["id"]
    changes = json.loads(shell("dvc", "metrics", "diff", "--json").stdout)["summary/metrics.json"]
    assert changes[f"{machine}.my_model.batch_size"] == {"old": 4, "new": 64, "diff": 60}
    assert "best_median_s" in shell("dvc", "exp", "show", "--csv").stdout
    shell("dvc", "plots", "diff")
    assert all(f'"batch_size": {n}' in Path("dvc_plots/index.html").read_text() for n in (4, 64))
    assert "dvc_plots" not in shell("git", "status", "--short").stdout


@pytest.mark.parametrize("folder", [ROOT, ROOT / "pipeline/gradclock/sweeps/template"])
def test_dvc_tracks_each_key_that_params_may_set(folder):
    stages, keys = (
        yaml.safe_load(next(folder.glob(f"{name}.yaml*")).read_text().replace("@DEPS@", "[]"))
        for name in ("dvc", "params")
    )
    tracked = [key for key in stages["stages"]["measure"]["do"]["params"] if isinstance(key, str)]
    assert tracked == list(params.SETTINGS) == list(keys)[2:]


def test_a_removed_study_leaves_the_report_and_two_machines_share_no_figure():
    for name, machine in (("kept", "a"), ("other", "b"), ("removed", "a")):
        files.save(made_up_run([(1, {})], name=name, machine=machine), Path("results", name))
    Path("params.yaml").write_text("studies: [kept, other]\n")
    assert main(["report", "results", "params=params.yaml", "dvc=summary", "tracking=off"]) == 0
    metrics = json.loads(Path("summary/metrics.json").read_text())
    assert {machine: list(held) for machine, held in metrics.items()} == {
        "a": ["kept"],
        "b": ["other"],
    }
    [points] = json.loads(Path("summary/times.json").read_text()).values()
    assert [point["panel"][-4:] for point in points] == ["of a", "of b"]
    assert "removed" not in Path("reports/local/index.html").read_text()


def test_the_wheel_runs_a_study_and_makes_a_project():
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
        "from gradclock.sweeps.config.folders import packaged; print(packaged())",
        **site,
    )
    assert where.stdout.startswith(site["PYTHONPATH"])
    Path("m.py").write_text(TINY_MODEL)
    words = "run", "study=autograd_overhead", "size=smoke", "tracking=off", *QUICK_WORDS
    assert "95% interval" in shell("gradclock", *words, **site).stdout
    shell("gradclock", "init", "my project", **site)
    assert "exists" in shell("gradclock", "init", "my project", "m.py:build", code=2, **site).stderr
    assert Path("my project/.dvc/config").exists()
