"""Holds `explain` and `tune` to their targets on two ranks. Exits 1 on a miss.

    rank_cases.py [PART ...]

The parts are `faults`, `healthy` and `tune`. With names, the stored results of the others stay.
"""

import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib.util import find_spec
from pathlib import Path

import gradclock
from gradclock.results import files

ROOT = Path(__file__).parents[1]
CASES, STORED = ROOT / "tests/cases/ranks", ROOT / "outputs/benchmarks/rank-cases.json"
MOST_SECONDS, HEALTHY_TRIES = 45, 20


def command(folder: Path, kind: str, *words: str) -> int:
    ours = [sys.executable, "-m", "gradclock", kind, f"out={kind}", "tracking=off"]
    return subprocess.run([*ours, *words], cwd=folder).returncode


def explained(folder: Path, words: str) -> tuple[list, float]:
    began = time.monotonic()
    if command(folder, "explain", *shlex.split(words)):
        sys.exit(f"explain failed on {words}")
    return gradclock.load(folder / "explain").findings, time.monotonic() - began


def faults(folder: Path) -> dict:
    scores = {}
    for name, wanted in tomllib.loads((CASES / "expected.toml").read_text()).items():
        if not find_spec(wanted.get("needs", "torch")):
            sys.exit(f"{name} needs {wanted['needs']}. Install it.")
        findings, seconds = explained(folder, wanted["command"])
        first = findings[0] if findings else {}
        score = {key: first.get(key) for key in ("cause", "rank", "line")} | {"seconds": seconds}
        is_placed = score["rank"] == wanted.get("rank") and score["line"] in wanted["lines"]
        scores[name] = score | {"is_right": is_placed and score["cause"] == wanted["cause"]}
    return scores


def healthy(folder: Path) -> dict:
    tries = [explained(folder, "ranks=2 balanced.py") for _ in range(HEALTHY_TRIES)]
    blamed = sum(any("rank" in finding for finding in findings) for findings, _ in tries)
    return {"tries": len(tries), "blamed": blamed}


def tune(folder: Path) -> dict:
    shutil.copy(folder / "two_ranks.py", folder / "before.py")
    command(folder, "tune", "two_ranks.py", "ranks=2")
    result = gradclock.load(folder / "tune")
    if not result.patch:
        return {"changes": []}
    subprocess.run(["git", "apply", "tune/tune.patch"], cwd=folder, check=True)
    return {
        "changes": [change.name for change in result.changes if change.recommended],
        "speedup": result.combined_speedup,
        "compare": command(folder, "compare", "before.py", "two_ranks.py", "ranks=2", "budget=90"),
    }


def _rows(stored: dict) -> list[tuple[str, str, bool]]:
    rows = []
    for name, score in stored.get("faults", {}).items():
        rank = "" if score["rank"] is None else f" on rank {score['rank']}"
        found = f"`{score['cause']}`{rank} at line {score['line']}, in {score['seconds']:.0f} s"
        rows.append((f"`{name}`", found, score["is_right"] and score["seconds"] <= MOST_SECONDS))
    if score := stored.get("healthy"):
        found = f"A rank is blamed in {score['blamed']} of {score['tries']} tries"
        rows.append(("`balanced`", found, not score["blamed"]))
    if score := stored.get("tune"):
        found = ", ".join(f"`{name}`" for name in score["changes"]) or "No patch"
        if score["changes"]:
            found += f": {score['speedup']:.1f}×, and `compare` exits {score['compare']}"
        is_met = "no_sync" in score["changes"] and not score["compare"]
        rows.append(("`tune` on `two_ranks`", found, is_met))
    return rows


def table(stored: dict) -> str:
    lines = ["| On two ranks | result | as expected |", "| --- | --- | --- |"]
    lines += [
        f"| {name} | {text} | {'yes' if met else 'no'} |" for name, text, met in _rows(stored)
    ]
    return "\n".join(lines)


def main(*names: str) -> int:
    stored = json.loads(STORED.read_text()) if names and STORED.exists() else {}
    for part in (part for part in (faults, healthy, tune) if part.__name__ in names or not names):
        with tempfile.TemporaryDirectory() as scratch:
            stored[part.__name__] = part(shutil.copytree(CASES, Path(scratch, "cases")))
        files.write_files({STORED: files.to_json(stored)})
    print(table(stored))
    return 0 if all(met for *_, met in _rows(stored)) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
