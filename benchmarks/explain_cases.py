"""Holds `explain`'s findings, experiments and all, to the expected ones. Exits 1 on a miss.

An argument keeps only the cases whose names hold it, as in `wasteful` or `healthy real`.
"""

import contextlib
import io
import sys
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import gradclock
from gradclock.workers.processes import zygote

CASES = Path(__file__).parents[1] / "tests" / "cases"
BUILT_IN = "small_mlp wide_mlp cnn transformer resnet pointnet regression linear visualiser"
REAL = "gpt2 llama llama_lora bert_classifier t5 vit resnet_frozen_statistics"
REAL_IN_TORCH = "torch_transformer lstm unet"
MOST_SECONDS = 30


class Case(NamedTuple):
    """With `names`, its first finding must have one as its cause or kind, at one of `lines`."""

    group: str
    name: str
    target: str
    settings: dict
    names: tuple[str, ...] = ()
    lines: tuple[int, ...] = ()
    mended: str = ""  # a cause that it must no longer have


def pair(group: str, name: str, slow: str, fixed: str, entry: dict, **twin: dict) -> Iterator[Case]:
    cause = entry.get("cause", "")
    quantity = "input_gradient" if cause == "unneeded_gradients" else "gradient"
    settings = {"quantity": entry.get("quantity", quantity)}
    yield Case(group, name, slow, settings, tuple(entry.get("kinds", [cause])), entry["lines"])
    yield Case("twins", f"{group} {name}", fixed, settings | twin, mended=cause)


def cases() -> Iterator[Case]:
    for group, entries in tomllib.loads((CASES / "expected.toml").read_text()).items():
        for name, entry in entries.items() if group not in ("awkward", "scripts") else ():
            file = CASES / group / f"{name}.py"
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
        return max(unconfirmed, default=0) <= 0.5 and all(f.cause != case.mended for f in findings)
    if not findings:
        return "denormals" in case.names  # some processors do not slow down
    first = findings[0]
    return bool({first.cause, first.kind} & {*case.names}) and first.line in (
        case.lines or [first.line]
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


def main(only: str = "") -> int:
    right, tried, times = Counter(), Counter(), []
    with zygote():
        for case in (case for case in cases() if only in f"{case.group} {case.name}"):
            start = time.monotonic()
            findings, crash = explained(case)
            times.append(time.monotonic() - start)
            found = ", ".join(
                f"{f.cause}:{f.line} {f.share:.0%}" + " confirmed" * bool(f.confirmed_speedup)
                for f in findings
            )
            ok = not crash and is_right(case, findings)
            right[case.group] += ok
            tried[case.group] += 1
            name = f"{case.group} {case.name}"
            print(
                f"{'ok  ' if ok else 'MISS'} {name:40} {times[-1]:3.0f} s  {crash or found}",
                flush=True,
            )
    for group in tried:
        print(f"{group}: {right[group]} of {tried[group]}")
    in_time = sum(seconds <= MOST_SECONDS for seconds in times)
    print(
        f"within {MOST_SECONDS} s: {in_time} of {len(times)}; the longest took {max(times):.0f} s"
    )
    return 0 if right == tried else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
