from pathlib import Path

import pytest
import torch

import gradclock
from gradclock.cli import main
from support import QUICK_WORDS, TINY_MODEL, mlflow_runs, mlflow_server, shell, table


def test_a_multirun_joins_its_jobs():
    axes = "workload=cnn device=cpu,cuda batch_size=2 method=func layout=contiguous,channels_last"
    assert main(["run", "-m", *axes.split(), "out=my sweep é", "tracking=off", *QUICK_WORDS]) == 0
    rows = table("my sweep é/cases.csv")
    on_gpu = "ok" if torch.cuda.is_available() else "skipped"
    assert [(r["job"], r["layout"], r["status"]) for r in rows if r["role"] == "case"] == [
        ("0", "contiguous", "ok"),
        ("1", "channels_last", "ok"),
        ("2", "contiguous", on_gpu),
        ("3", "channels_last", on_gpu),
    ]
    assert "channels_last" in Path("my sweep é/report.html").read_text()
    assert len(gradclock.load("my sweep é").cases) == len(rows)


@pytest.mark.slow
def test_a_launcher_logs_to_one_server_and_a_killed_job_costs_only_itself():
    Path("m.py").write_text(
        TINY_MODEL
        + "import os, psutil\n"
        + "def fragile(batch_size=2):\n"
        + "    if batch_size == 3 and os.path.exists('kill'):\n"
        + "        psutil.Process().parent().parent().kill()  # the job that owns this worker\n"
        + "    return build(batch_size)\n"
    )
    words = "gradclock run -m m.py:fragile hydra/launcher=submitit_local out=out "
    words += "method=backward batch_size=2,3"
    with mlflow_server() as address:
        Path("kill").touch()
        done = shell(*words.split(), *QUICK_WORDS, MLFLOW_TRACKING_URI=address)
        assert "did not finish: 1" in done.stderr
        [first] = table("out/cases.csv")
        Path("kill").unlink()
        shell(*words.split(), *QUICK_WORDS, MLFLOW_TRACKING_URI=address)
        parents, children = mlflow_runs(address, "m.py")
    assert [row == first for row in table("out/cases.csv")] == [True, False]
    assert [run.info.status for run in parents + children] == ["FINISHED"] * 4


def test_the_slurm_launcher_asks_for_a_gpu():
    from gradclock.sweeps.config.compose import compose

    launcher = compose(["hydra/launcher=submitit_slurm"]).hydra.launcher
    assert (launcher.gpus_per_node, launcher._target_.endswith("SlurmLauncher")) == (1, True)


def test_check_times_identical_and_larger_work(capsys):
    assert main(["check", *QUICK_WORDS]) == 0
    assert "The smallest difference that this machine resolves" in capsys.readouterr().out
