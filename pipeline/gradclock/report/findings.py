"""An explanation as words, and as shaded source."""

from collections.abc import Mapping
from typing import Any

from gradclock.core.findings import Explanation, Finding, Place
from gradclock.report import units
from gradclock.report.view import Answer


def source_line(explanation: Explanation, item: Place) -> str:
    return explanation["sources"].get(item.file, {}).get(str(item.line), "").strip()


def place(item: Place) -> str:
    return f"{item.file}:{item.line}" + (f" ({item.module})" if item.module else "")


def cost(finding: Finding) -> str:
    text = f"{finding.share:.0%} of the time"
    if speedup := finding.confirmed_speedup:
        return (
            f"{text}; with the fix it ran {units.number(speedup)}× faster, with the same gradient"
        )
    return text


def overview(explanation: Explanation) -> str:
    phases = ", ".join(f"{phase} {share:.0%}" for phase, share in explanation["phases"].items())
    kernels = " Lines are charged their kernels' time." if explanation["on_gpu"] else ""
    method = explanation.get("method", "backward")
    call = "A call" + f" of {method}" * (method != "backward")
    call = "A step" if "optimizer" in explanation["phases"] else call
    return f"{call} takes about {units.seconds(explanation['call_s'], 2)}: {phases}.{kernels}"


def summarise(explanation: Explanation) -> Answer:
    findings, lines = explanation["findings"], explanation["lines"]
    if findings:
        top = findings[0]
        text = f"{place(top)} costs {top.share:.0%} of the time: {top.cause}."
    else:
        text = "Nothing stands out."
        if lines:
            text += f" The costliest line is {place(lines[0])}, with {lines[0].share:.0%}."
    return Answer(f"{text} {overview(explanation)}", {"findings": len(findings)})


def listings(explanation: Explanation) -> list[tuple[str, list[dict[str, Any]]]]:
    """Each file's lines with their shares, the costliest file first."""
    timed = {(line.file, line.line): line for line in explanation["lines"]}
    blamed = {(finding.file, finding.line) for finding in explanation["findings"]}
    total = sum(line.forward_s + line.backward_s for line in timed.values()) or 1
    order = dict.fromkeys([f.file for f in explanation["findings"]] + [file for file, _ in timed])
    files = []
    for file in list(order)[:6]:
        rows = []
        for number, text in explanation["sources"].get(file, {}).items():
            line: Mapping[str, float] = timed.get((file, int(number))) or {}
            row = {"number": number, "text": text, "blamed": (file, int(number)) in blamed}
            for half in ("forward", "backward"):
                share = line.get(f"{half}_s", 0) / total
                row[half] = share
                row[f"{half}_text"] = units.seconds(line[f"{half}_s"], 2) if share >= 0.005 else ""
            rows.append(row)
        files.append((file, rows))
    return [(file, rows) for file, rows in files if rows]
