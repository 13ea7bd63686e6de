"""Holds `explain`'s findings, experiments and all, to the expected ones. Exits 1 on a miss.

An argument keeps only the cases whose names hold it, as in `wasteful` or `healthy real`.
With `shared`, some cases run on one core beside a busy process. That needs Linux.
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from script_cases import NEEDS

import gradclock
from gradclock.results import files
from gradclock.runner.workers.processes import zygote

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
BUILT_IN = "small_mlp wide_mlp cnn transformer resnet pointnet regression linear visualiser"
REAL = "gpt2 llama llama_lora bert_classifier t5 vit resnet_frozen_statistics"
REAL_IN_TORCH = "torch_transformer lstm unet"
MOST_SECONDS, MOST_UNCONFIRMED = 30, 1 / 3
GROUPS = {
    "unseen": "`unseen/`: from public reports, and no longer blind",
    "wasteful": "`wasteful/`, which the measures were built on",
    "slow": "`slow/`, which the detectors were built on",
    "second": "`second/`: another case for each detector",
    "loops": "`loops/`: whole scripts, which following values was built on",
    "blind": "`blind/`: scripts from public reports, written once that was frozen",
    "twins": "The mended versions of all these",
    "healthy": "Healthy and real models",
}


class Case(NamedTuple):
    """With `names`, its first finding must have one as its cause or kind, at one of `lines`."""

    group: str
    name: str
    target: str
    settings: dict
    names: tuple[str, ...] = ()
    lines: tuple[int, ...] = ()
    mended: str = ""  # a cause that it must no longer have
    says: tuple[str, ...] = ()  # its advice must hold one of these


def pair(group: str, name: str, slow: str, fixed: str, entry: dict, **twin: dict) -> Iterator[Case]:
    cause = entry.get("cause", "")
    quantity = "input_gradient" if cause == "unneeded_gradients" else "gradient"
    settings = {"quantity": entry.get("quantity", quantity)}
    yield Case(group, name, slow, settings, tuple(entry.get("kinds", [cause])), entry["lines"])
    yield Case("twins", f"{group} {name}", fixed, settings | twin, mended=cause)


def cases() -> Iterator[Case]:
    for group, entries in tomllib.loads((CASES / "expected.toml").read_text()).items():
        for name, entry in entries.items() if group in GROUPS else ():
            file = CASES / group / f"{name}.py"
            if group in ("loops", "blind"):
                wanted = tuple(entry["kinds"]), entry["lines"]
                yield Case(group, name, str(file), {}, *wanted, says=tuple(entry["says"]))
                yield Case("twins", f"{group} {name}", str(file.with_stem(f"{name}_fixed")), {})
            else:
                yield from pair(group, name, f"{file}:slow", f"{file}:fixed", entry)
    second = CASES / "second" / "kinds.py"
    for number, line in enumerate(second.read_text().splitlines(), 1):
        if cause := line.partition("  # ")[2]:
            target, entry = f"{second}:{cause}", {"cause": cause, "lines": [number]}
            yield from pair("second", cause, target, target, entry, args={"fixed": True})
    for name in ("mlp", "cnn"):
        yield Case("healthy", name, f"{CASES}/healthy/{name}.py:healthy", {})
    for name in BUILT_IN.split():
        yield Case("healthy", f"built-in {name}", name, {})
    for name in REAL.split() * bool(find_spec("peft")) + REAL_IN_TORCH.split():
        yield Case("healthy", f"real {name}", f"{CASES}/real.py:{name}", {})


def is_right(case: Case, findings: list) -> bool:
    if not case.names:
        unconfirmed = [f.share for f in findings if not f.confirmed_speedup]
        is_mended = all(finding.cause != case.mended for finding in findings)
        return is_mended and max(unconfirmed, default=0) <= MOST_UNCONFIRMED
    if not findings:
        return "denormals" in case.names  # some processors do not slow down
    first = findings[0]
    said = f"{first.evidence} {first.fix}".lower()
    return (
        bool({first.cause, first.kind} & {*case.names})
        and first.line in (case.lines or [first.line])
        and any(word.lower() in said for word in case.says or [""])
    )


def explained(case: Case) -> tuple[list, str]:
    """The findings, and the error if they or their report could not be made."""
    try:
        with contextlib.redirect_stderr(io.StringIO()), tempfile.TemporaryDirectory() as folder:
            result = gradclock.explain(case.target, **case.settings)
            result.save(folder)
            return result.findings, ""
    except Exception as error:
        return [], f"crashed: {error!r}"


def scored(case: Case) -> dict:
    start = time.monotonic()
    findings, crash = explained(case)
    seconds, right = time.monotonic() - start, not crash and is_right(case, findings)
    found = crash or ", ".join(
        f"{f.cause}:{f.line} {f.share:.0%}" + (" confirmed" if f.confirmed_speedup else "")
        for f in findings
    )
    name = f"{case.group} {case.name}"
    print(f"{'ok  ' if right else 'MISS'} {name:40} {seconds:3.0f} s  {found}", flush=True)
    return {
        "group": case.group,
        "name": case.name,
        "right": right,
        "seconds": seconds,
        "found": found,
    }


def table(stored: dict) -> str:
    lines = [
        f"| Cases for `explain` | right | within {MOST_SECONDS} s | longest |",
        "| --- | --: | --: | --: |",
    ]
    for group, title in GROUPS.items():
        if scores := [case for case in stored["cases"] if case["group"] == group]:
            right, times = (
                sum(case["right"] for case in scores),
                [case["seconds"] for case in scores],
            )
            in_time = sum(seconds <= MOST_SECONDS for seconds in times)
            lines.append(f"| {title} | {right} of {len(scores)} | {in_time} | {max(times):.0f} s |")
    return "\n".join(lines)


def shared_table(stored: dict) -> str:
    lines = ["| On a shared core | right |", "| --- | --: |"]
    for group in dict.fromkeys(case["group"] for case in stored["cases"]):
        rights = [case["right"] for case in stored["cases"] if case["group"] == group]
        lines.append(f"| `{group}/` | {sum(rights)} of {len(rights)} |")
    return "\n".join(lines)


def scripts() -> Iterator[Case]:
    for name, entry in tomllib.loads((CASES / "expected.toml").read_text())["scripts"].items():
        if name not in NEEDS or find_spec(NEEDS[name]):
            file, argv = str(CASES / "scripts" / f"{name}.py"), entry.get("words", [])
            yield Case("scripts", name, file, {"argv": argv}, tuple(entry["kinds"]), entry["lines"])


def on_a_shared_core() -> int:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    chosen = [*(case for case in cases() if case.group in ("wasteful", "slow")), *scripts()]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy, zygote():
        try:
            stored = {"cases": list(map(scored, chosen))}
        finally:
            busy.kill()
    files.write_files({ROOT / "outputs/benchmarks/explain-shared.json": files.to_json(stored)})
    print(shared_table(stored))
    return 0 if all(case["right"] for case in stored["cases"]) else 1


def main(only: str = "") -> int:
    if only == "shared":
        return on_a_shared_core()
    with zygote():
        stored = {
            "cases": [scored(case) for case in cases() if only in f"{case.group} {case.name}"]
        }
    if not only:
        files.write_files({ROOT / "outputs/benchmarks/explain-cases.json": files.to_json(stored)})
    print(table(stored))
    return 0 if all(case["right"] for case in stored["cases"]) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
