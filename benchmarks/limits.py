"""How long gradclock itself takes: to start, to recommend, and on very large inputs."""

import contextlib
import io
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

import gradclock
from gradclock.report import site, units
from gradclock.results import files
from gradclock.results.records import Run

ROOT = Path(__file__).resolve().parents[1]


class Long(nn.Linear):
    """Two operations a step, forward and backward together."""

    steps = 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = super().forward(x)
        for _ in range(self.steps):
            x = x.tanh()
        return x


def long(batch_size: int = 4, operations: int = 0) -> gradclock.Workload:
    model = Long(8, 8)
    model.steps = operations // 2
    return gradclock.Workload(model, *torch.randn(2, batch_size, 8), nn.MSELoss())


def timed(name: str, action: Callable[[], object], memory: bool = False) -> dict:
    start = time.monotonic()
    with contextlib.redirect_stderr(io.StringIO()):
        action()
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
    return {"task": name, "seconds": time.monotonic() - start, "peak_mb": peak * memory}


def table(stored: dict) -> str:
    lines = ["| Task | Takes |", "| --- | --: |"]
    for task in stored["tasks"]:
        memory = f" in {units.size(1e6 * task['peak_mb'], 2)}" if task["peak_mb"] else ""
        lines.append(f"| {task['task']} | {units.seconds(task['seconds'], 2)}{memory} |")
    return "\n".join(lines)


def command(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "gradclock", *words], check=True, capture_output=True)


def plain_script() -> None:
    script = "from real import *; model, inputs, _, _ = bert_classifier()\n"
    script += "for _ in range(30): model.zero_grad(); model(**inputs).loss.backward()"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT / "tests/cases")


def store_and_report(run: Run, cases: int) -> None:
    count, large = len(run.rows), Run(run.meta)
    for copy in range(cases // count):
        shift = copy * count
        large.rows += [
            replace(r, case=r.case + shift, group=copy, batch_size=copy + 1) for r in run.rows
        ]
        large.samples += [s._replace(case=s.case + shift) for s in run.samples if s.round < 10]
    files.save(large, Path(f"large-{cases}"))
    site.write(files.load(Path(f"large-{cases}")), Path(f"report-{cases}"))


def tasks() -> Iterator[dict]:
    yield timed("`gradclock --help`", lambda: command("--help"))
    for size in (10_000, 100_000):
        words = (
            "explain",
            f"{ROOT}/benchmarks/limits.py:long",
            f"+args.operations={size}",
            "tracking=off",
        )
        yield timed(
            f"`explain` on {size:,} operations", lambda words=words: command(*words), memory=True
        )
    for store in ("creating the MLflow store", "again"):
        yield timed(
            f"The README's model, {store}",
            lambda: command("run", f"{ROOT}/examples/model.py:build", "out=small"),
        )
    factory, runs = f"{ROOT}/tests/cases/real.py:bert_classifier", []
    for _ in range(3):  # in turns, as their ratio is the target
        runs += [timed("A plain script that takes 30 gradients of a small BERT", plain_script)]
        runs += [timed("`gradclock run` on that BERT", lambda: command("run", factory, "out=bert"))]
    yield from (sorted(runs[side::2], key=lambda task: task["seconds"])[1] for side in (0, 1))
    [run] = files.load(Path("small"))
    for cases in (500, 5000):
        yield timed(
            f"Storing and reporting {cases:,} cases", lambda n=cases: store_and_report(run, n)
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        stored = {"tasks": list(tasks()), "machine": files.load(Path("small"))[0].meta["machine"]}
    files.write_files({ROOT / "outputs/benchmarks/limits.json": files.to_json(stored)})
    print(table(stored))
