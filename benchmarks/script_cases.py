"""Holds `explain` to the expected answers on the scripts. Exits 1 on a miss.

An argument keeps only the scripts whose names hold it. `idle` instead counts how often `tune`
recommends a change that does nothing.
"""

import ast
import contextlib
import io
import sys
import time
import tomllib
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import gradclock
from gradclock.profiler import trials
from gradclock.profiler.fixes import Fix
from gradclock.profiler.patches.rewrites import How, Rewrite
from gradclock.results import files
from gradclock.runner.workers.processes import zygote

ROOT = Path(__file__).parents[1]
CASES, OUT = ROOT / "tests" / "cases", ROOT / "outputs/benchmarks"
NEEDS = {"with_lightning": "lightning", "with_trainer": "accelerate"}
MOST_SECONDS, IDLE_TRIES = 30, 20
SURVEY = trials.diagnosis


def scored(name: str, expected: dict) -> dict:
    file, argv = str(CASES / "scripts" / f"{name}.py"), expected.get("words", [])
    starts, began = [], time.monotonic()

    def survey(*given: object) -> object:
        starts.append((found := SURVEY(*given)).start_s)
        return found

    with mock.patch.object(trials, "diagnosis", survey):
        findings = gradclock.explain(file, argv=argv).findings
    extra_s, first = time.monotonic() - began - starts[0], next(iter(findings), None)
    is_right = not findings
    if expected["kinds"]:
        is_right = (
            bool(first) and first.kind in expected["kinds"] and first.line in expected["lines"]
        )
    score = {"name": name, "first": first.cause if first else "", "explain_s": extra_s}
    score["met"] = is_right and extra_s <= MOST_SECONDS
    print(score, flush=True)
    return score


def table(stored: dict) -> str:
    lines = ["| Script | first finding | `explain`, after start-up | as expected |"]
    lines.append("| --- | --- | --: | --- |")
    for score in stored["scripts"]:
        first = f"`{score['first']}`" if score["first"] else "none"
        cells = f"`{score['name']}`", first, f"{score['explain_s']:.0f} s"
        lines.append(f"| {' | '.join(cells)} | {'yes' if score['met'] else 'no'} |")
    return "\n".join(lines)


def idle_recommendations() -> int:
    def survey(*given: object) -> object:
        line = Rewrite(file, (first.lineno, 0), How.AFTER, "pass")
        nothing = Fix(name="nothing", edits=[line]).proposal()
        return SURVEY(*given)._replace(proposals={"nothing": nothing}, suspects=[])

    file = str(CASES / "scripts" / "visualise.py")
    first = ast.parse(Path(file).read_text()).body[0]
    with mock.patch.object(trials, "diagnosis", survey):
        return sum(bool(gradclock.tune(file).combined_speedup) for _ in range(IDLE_TRIES))


def main(only: str = "") -> int:
    expected = tomllib.loads((CASES / "expected.toml").read_text())["scripts"]
    with zygote(), contextlib.redirect_stderr(io.StringIO()):
        if only == "idle":
            print(f"recommended in {(count := idle_recommendations())} of {IDLE_TRIES} tries")
            return int(count > 1)
        names = [name for name in expected if only in name]
        lacking = [name for name in names if name in NEEDS and not find_spec(NEEDS[name])]
        stored = {"scripts": [scored(n, expected[n]) for n in names if n not in lacking]}
    for name in lacking:
        print(f"{name}: not run, as it needs {NEEDS[name]}")
    if not only:
        files.write_files({OUT / "script-cases.json": files.to_json(stored)})
    print(table(stored))
    return 0 if all(score["met"] for score in stored["scripts"]) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
