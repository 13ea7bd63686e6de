"""Runs `compare` on each edit in tests/cases/edits/. Exits 1 if a target is missed.

An argument keeps only the edits whose names hold it. The check has its default time, and the
timing after it is cut short.
"""

import contextlib
import io
import json
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gradclock
from gradclock.results.files import write_files
from gradclock.runner.workers.processes import zygote

ROOT = Path(__file__).parents[1]
CASES, OUT = ROOT / "tests/cases/edits", ROOT / "outputs/benchmarks/mutations.json"
MOST_REFUSED = 0.02


class Mutant(NamedTuple):
    name: str
    is_alike: bool
    original: str
    edited: str


def mutants() -> Iterator[Mutant]:
    for script, labels in tomllib.loads((CASES / "edits.toml").read_text()).items():
        original = (CASES / f"{script}.py").read_text()
        for label, edits in labels.items():
            for name, texts in edits.items():
                edited = original
                for old, new in zip(texts[::2], texts[1::2], strict=True):
                    assert edited.count(old) == 1, f"{script}.py has not exactly one {old!r}"
                    edited = edited.replace(old, new)
                yield Mutant(f"{script}: {name}", label == "alike", original, edited)


def outcome(mutant: Mutant) -> dict:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("old.py").write_text(mutant.original)
        Path("new.py").write_text(mutant.edited)
        with contextlib.redirect_stderr(io.StringIO()):
            gradclock.compare(
                "old.py", "new.py", seconds=0.01, workers=5, out="out", tracking=False
            )
        check = json.loads(Path("out/run.json").read_text())["check"]
    said = "failed" if check["difference"] else "unchecked" if check["unchecked"] else "passed"
    reason = check["difference"] or check["unchecked"]
    return {"is_alike": mutant.is_alike, "said": said, "reason": reason, "steps": check["steps"]}


def table(stored: dict) -> str:
    lines = ["| Edits | in all | passed | failed | unchecked |", "| --- |" + " --: |" * 4]
    for label, is_alike in (("That keep training the same", True), ("That change it", False)):
        said = [each["said"] for each in stored.values() if each["is_alike"] == is_alike]
        counts = [len(said), *map(said.count, ("passed", "failed", "unchecked"))]
        lines.append(f"| {label} | {' | '.join(map(str, counts))} |")
    return "\n".join(lines)


def main(only: str = "") -> int:
    stored = {}
    with zygote():
        for mutant in [mutant for mutant in mutants() if only in mutant.name]:
            stored[mutant.name] = found = outcome(mutant)
            mark = (
                "ok  " if found["said"] == ("passed" if mutant.is_alike else "failed") else "MISS"
            )
            print(mark, mutant.name, *list(found.values())[1:], sep=" | ", flush=True)
    if not only:
        write_files({OUT: json.dumps(stored, indent=1) + "\n"})
    print(table(stored))
    right = [each["said"] != "passed" for each in stored.values() if each["is_alike"]]
    wrong = [each["said"] == "passed" for each in stored.values() if not each["is_alike"]]
    return int(any(wrong) or sum(right) > MOST_REFUSED * len(right))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
