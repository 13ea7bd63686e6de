"""Holds `explain`'s findings, experiments and all, to the expected ones. Exits 1 on a miss."""

import contextlib
import io
import sys
import time
import tomllib
from pathlib import Path

import gradclock
from gradclock.workers.processes import zygote

CASES = Path(__file__).parents[1] / "tests" / "cases"
HEALTHY = [f"{CASES}/healthy/{name}.py:healthy" for name in ("mlp", "cnn")]
HEALTHY += [
    "small_mlp",
    "wide_mlp",
    "cnn",
    "transformer",
    "resnet",
    "pointnet",
    "regression",
    "linear",
    "visualiser",
]


def explain(target: str, cause: str = "", **args: bool) -> tuple[list, float]:
    start = time.monotonic()
    quantity = {"quantity": "input_gradient"} if cause == "unneeded_gradients" else {}
    with contextlib.redirect_stderr(io.StringIO()):
        findings = gradclock.explain(target, args=args, **quantity).findings
    return findings, time.monotonic() - start


def show(name: str, right: bool, findings: list, seconds: float) -> bool:
    found = [
        f"{f.cause}:{f.line} {f.share:.0%}" + " confirmed" * bool(f.confirmed_speedup)
        for f in findings
    ]
    print(
        f"{'ok  ' if right else 'MISS'} {name:34} {seconds:4.0f} s  {', '.join(found)}", flush=True
    )
    return right


def slow_cases() -> list[tuple[str, str, list[int], str, str, dict]]:
    expected = tomllib.loads((CASES / "expected.toml").read_text())["slow"]
    cases = [
        (
            name,
            e["cause"],
            e["lines"],
            f"{CASES}/slow/{name}.py:slow",
            f"{CASES}/slow/{name}.py:fixed",
            {},
        )
        for name, e in expected.items()
    ]
    second = CASES / "second" / "kinds.py"
    for number, line in enumerate(second.read_text().splitlines(), 1):
        if cause := line.partition("  # ")[2]:
            target = f"{second}:{cause}"
            cases.append((f"second {cause}", cause, [number], target, target, {"fixed": True}))
    return cases


def main(only: str = "") -> int:
    results = []
    with zygote():
        for name, cause, lines, slow, fixed, args in slow_cases():
            if only in name:
                findings, seconds = explain(slow, cause)
                first = (
                    bool(findings)
                    and findings[0].cause == cause
                    and (not lines or findings[0].line in lines)
                )
                gone = all(f.cause != cause for f in explain(fixed, cause, **args)[0])
                free = cause == "denormals" and not findings  # some processors do not slow down
                results.append(show(name, (first or free) and gone, findings, seconds))
        for target in HEALTHY:
            if only in (name := f"healthy {Path(target).name}"):
                findings, seconds = explain(target)
                results.append(
                    show(name, all(f.confirmed_speedup for f in findings), findings, seconds)
                )
    print(f"{sum(results)} of {len(results)} as expected")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
