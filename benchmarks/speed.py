"""The per-sample race. Prints the tables of docs/per-sample.md; arguments name the parts to run."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean

from gradclock.report import units
from gradclock.report.view import View, grouped
from gradclock.results import files
from gradclock.results.records import Row

OUT = Path("../outputs/bench")
MODELS = {"small_mlp": 1000, "wide_mlp": 128, "cnn": 64, "transformer": 32}
PEERS = ["vmap", "opacus_hooks", "opacus_expanded", "backpack"]
EAGER = ["quantity=per_sample", f"method=[{','.join(PEERS)},auto]", "seconds=1"]
FOUR = f"workload=[{','.join(MODELS)}]"
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def run(name: str, *words: str, one_core: bool = True, **variables: str) -> View:
    def pin() -> None:  # so that JAX, too, has one thread
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    command = [sys.executable, "-m", "gradclock", "run", *words, f"out={OUT / name}"]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | variables
    subprocess.run(
        command,
        check=True,
        env=environment,
        stdout=sys.stderr,
        preexec_fn=pin if one_core else None,
    )
    return View(files.load(OUT / name))


def table(title: str, head: Iterable[str], lines: dict[str, list[str]]) -> None:
    head = list(head)
    print(f"\n| {title} | {' | '.join(head)} |\n| --- |{' --: |' * len(head)}")
    for name, cells in lines.items():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def spread(view: View, top: Row, bottom: Row) -> str:
    ratio = view.ratio(top, bottom)
    return f"{units.number(ratio.value)} ({units.number(ratio.low)}–{units.number(ratio.high)})"


def race(title: str, view: View) -> None:
    for (device,), rows in grouped(view.rows, "device").items():
        models = [
            {row.method: row for row in model} for model in grouped(rows, "workload").values()
        ]
        lines = {"batch gradient": [units.seconds(m["backward"].median_s) for m in models] + [""]}
        for method in dict.fromkeys(row.method for row in rows if row.method != "backward"):
            lines[f"`{method}`"] = [cost(view, m.get(method), m["backward"]) for m in models] + [""]
        entries: dict[str, Callable[[str], bool]] = {"`auto`": lambda name: name == "auto"}
        if any(row.method.startswith("layerwise") for row in rows):
            entries["our best"] = lambda name: name.startswith(("auto", "layerwise"))
        for name, is_ours in entries.items():
            pairs = [
                (
                    view.fastest(r for r in m.values() if r.ok and r.method in PEERS),
                    view.fastest(r for r in m.values() if r.ok and is_ours(r.method)),
                )
                for m in models
            ]
            mean = geometric_mean(view.ratio(*pair).value for pair in pairs)
            lines[f"**lead of {name}**"] = [spread(view, *p) for p in pairs] + [f"**{mean:.2f}**"]
        names = [f"`{m['backward'].workload}`" for m in models]
        table(f"{title}, {device}", [*names, "geometric mean"], lines)


def cost(view: View, row: Row | None, whole: Row) -> str:
    return (
        "" if row is None else units.number(view.ratio(row, whole).value) if row.ok else row.status
    )


def norms() -> None:
    view = run("norms", FOUR, "quantity=per_sample_norm", "method=auto", "seconds=1")
    pairs = [
        (view.find(workload=m, method="auto")[0], view.find(workload=m, method="backward")[0])
        for m in MODELS
    ]
    lines = {
        "time": [spread(view, *pair) for pair in pairs],
        "memory": [units.number(ours.peak_bytes / whole.peak_bytes) for ours, whole in pairs],
    }
    table("Norms, in batch gradients", (f"`{m}`" for m in MODELS), lines)


def scaling() -> None:
    view = run("scaling", "study=scaling", "device=cpu", "seconds=0.5")
    pairs = [view.find(workload=model, method="auto")[::-1] for model in MODELS]
    lines = {
        "time": [spread(view, *pair) for pair in pairs],
        "memory": [units.number(large.peak_bytes / small.peak_bytes) for large, small in pairs],
        "the batch gradient's time": [
            spread(view, *view.find(workload=m, method="backward")[::-1]) for m in MODELS
        ],
    }
    table("Ten times the batch, `auto`", (f"`{m}`" for m in MODELS), lines)


PARTS = {
    "race": lambda: race("One thread", run("race", "study=speed")),
    "cores": lambda: race("All cores", run("cores", FOUR, *EAGER, one_core=False)),
    "allocator": lambda: race("Tuned allocator", run("allocator", FOUR, *EAGER, **TUNED)),
    "others": lambda: race(
        "Other models", run("others", "workload=[deep_mlp,strided_cnn,long_transformer]", *EAGER)
    ),
    "norms": norms,
    "scaling": scaling,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
