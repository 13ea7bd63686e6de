"""Runs `tune` on the cases and on public scripts, and tests each patch. Exits 1 on a miss.

    tune_cases.py [FOLDER] [NAME ...]

FOLDER holds the clones that public_scripts.toml lists. With names, only those run again, and the
stored results of the others stay.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import torch

import gradclock
from gradclock.results import files

HERE = Path(__file__).parent
CASES, STORED = HERE.parent / "tests/cases", HERE.parent / "outputs/benchmarks/tune-cases.json"
NUDGE, ROUNDS = 2e-7, 3
_DRIFT, _CLOSE = 10, 0.01  # times that of a nudge, or of the way that the weights have come


class Script(NamedTuple):
    name: str
    clone: Path
    folder: str
    command: list[str]
    target: float = 0  # a public script has none of its own


def scripts(public: Path | None) -> Iterator[Script]:
    for group, entries in tomllib.loads((CASES / "expected.toml").read_text()).items():
        for name, entry in entries.items():
            if "tuned" in entry:
                command = [f"{name}.py", *entry.get("words", [])]
                yield Script(name, CASES / group, ".", command, entry["tuned"])
    listed = tomllib.loads((HERE / "public_scripts.toml").read_text()) if public else {}
    for name, entry in listed.items():
        clone = public / entry["repository"].partition("/")[2]
        yield Script(name, clone, entry["folder"], shlex.split(entry["command"]))


def command(folder: Path, script: Script, *words: str) -> int:
    whole = [sys.executable, "-m", "gradclock", *words, "tracking=off", "--", *script.command[1:]]
    return subprocess.run(whole, cwd=folder).returncode


def alone(folder: Path, script: Script, passes: int, nudge: float = 0, **variables: str) -> dict:
    with tempfile.NamedTemporaryFile() as file:
        words = [HERE / "plain_timer.py", file.name, str(passes), str(nudge), *script.command]
        environment = os.environ | {"PYTHONHASHSEED": "0"} | variables
        quiet = subprocess.DEVNULL
        subprocess.run(
            [sys.executable, *words], cwd=folder, env=environment, stdout=quiet, check=True
        )
        return torch.load(file.name)


def by_a_plain_timer(before: Path, after: Path, script: Script, draws_otherwise: bool) -> dict:
    """The original's later runs are nudged, to show how far rounding alone can take it."""
    old, new = [alone(before, script, 0)], []
    for number in range(ROUNDS):
        new.append(alone(after, script, old[0]["passes"]))
        old.append(alone(before, script, old[0]["passes"], NUDGE * (number + 1)))

    def drift(run: dict, of: dict = old[0]) -> float:
        return float((run["last"] - of["last"]).norm() / (of["last"] - of["first"]).norm())

    score = {
        "plain_speedup": median(r["seconds"] for r in old) / median(r["seconds"] for r in new),
        "plain_seconds": [[r["seconds"] for r in side] for side in (old, new)],
        "passes": old[0]["passes"],
        "drift": max(map(drift, new)),
        "nudged_drift": max(map(drift, old[1:])),
    }
    if draws_otherwise:
        pair = (alone(side, script, score["passes"], SAME_MASKS="1") for side in (after, before))
        score |= {"drift_with_other_masks": score["drift"], "drift": drift(*pair)}
    return score


def scored(script: Script) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        before, after = (
            shutil.copytree(script.clone, Path(scratch, side)) / script.folder for side in "ab"
        )
        began, out = time.monotonic(), Path(scratch, "tuned")
        status = command(before, script, "tune", script.command[0], f"out={out}")
        score = {"target": script.target, "status": status, "seconds": time.monotonic() - began}
        result = gradclock.load(out) if status in (0, 3) else None
        if not (result and result.patch):
            return score
        row = result.cases.loc[(result.cases.ratio * result.combined_speedup - 1).abs().idxmin()]
        score["speedup"] = result.combined_speedup
        score["interval"] = [1 / row.ratio_high, 1 / row.ratio_low]
        score["changes"] = [change.name for change in result.changes if change.recommended]
        subprocess.run(["git", "apply", out / files.PATCH], cwd=after, check=True)
        if script.target:
            sides = (str(side / script.command[0]) for side in (before, after))
            score["compare"] = command(before, script, "compare", *sides, "budget=60", "out=proof")
        check = json.loads((out / "run.json").read_text())["check"]
        return score | by_a_plain_timer(before, after, script, check["draws_otherwise"])


def agrees(score: dict) -> bool:
    (low, high), plain = score["interval"], score["plain_speedup"]
    return low <= plain <= high or abs(plain / score["speedup"] - 1) <= 0.1


def trains_alike(score: dict) -> bool:
    return score["drift"] <= max(_CLOSE, _DRIFT * score["nudged_drift"])


def is_met(score: dict) -> bool:
    if "speedup" not in score:
        return not score["target"] and score["status"] == 0
    is_right = agrees(score) and trains_alike(score) and not score.get("compare")
    return is_right and score["speedup"] >= score["target"]


def _row(name: str, score: dict) -> str:
    nothing = {0: "no gain", 3: "out of budget"}.get(score["status"], "failed")
    cells = [nothing, "", "", ""]
    if "speedup" in score:
        cells = [
            "{:.2f}× ({:.2f}–{:.2f})".format(score["speedup"], *score["interval"]),
            ", ".join(f"`{change}`" for change in score["changes"]),
            f"{score['plain_speedup']:.2f}×",
            f"{score['drift']:.1g} ({score['nudged_drift']:.1g})"
            + " with the same masks" * ("drift_with_other_masks" in score),
        ]
    target = f", {score['target']:g}×" if score["target"] else ""
    ends = f"{score['seconds']:.0f} s", "yes" if is_met(score) else "no"
    return f"| `{name}`{target} | {' | '.join([*cells, *ends])} |"


def table(stored: dict) -> str:
    lines = ["| Script and target | `tune` | changes | plain timer | drift | takes | holds |"]
    lines.append("| --- | --- | --- | --: | --: | --: | --- |")
    lines += [_row(name, score) for name, score in stored["scripts"].items()]
    if gains := [s.get("speedup", 1) for s in stored["scripts"].values() if not s["target"]]:
        mean = f"{geometric_mean(gains):.2f}×, with a gain on {sum(gain > 1 for gain in gains)}"
        lines.append(f"| Geometric mean of {len(gains)} public scripts | {mean} | | | | | |")
    return "\n".join(lines)


def main(*words: str) -> int:
    public = next((Path(word).resolve() for word in words[:1] if Path(word).is_dir()), None)
    names = words[bool(public) :]
    stored = json.loads(STORED.read_text()) if names and STORED.exists() else {"scripts": {}}
    for script in (each for each in scripts(public) if each.name in names or not names):
        stored["scripts"][script.name] = score = scored(script) | {"torch": str(torch.__version__)}
        files.write_files({STORED: files.to_json(stored)})
        print(_row(script.name, score), flush=True)
    print(table(stored))
    return 0 if all(map(is_met, stored["scripts"].values())) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
