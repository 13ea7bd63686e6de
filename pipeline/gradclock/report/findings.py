"""An explanation as words, and as shaded source."""

from typing import Any

from gradclock.report import units
from gradclock.report.view import Answer
from gradclock.results.records import PER_SAMPLE, TRAINING


def source_line(explanation: dict[str, Any], item: dict[str, Any]) -> str:
    return explanation["sources"].get(item["file"], {}).get(str(item["line"]), "").strip()


def place(item: dict[str, Any]) -> str:
    return f"{item['file']}:{item['line']}" + (f" ({item['module']})" if item["module"] else "")


def cost(finding: dict[str, Any]) -> str:
    text = f"{finding['share']:.0%} of the time"
    if speedup := finding["confirmed_speedup"]:
        return (
            f"{text}; with the fix it ran {units.number(speedup)}× faster, with the same gradient"
        )
    return text


def overview(explanation: dict[str, Any]) -> str:
    phases = ", ".join(f"{phase} {share:.0%}" for phase, share in explanation["phases"].items())
    kernels = " Lines are charged their kernels' time." if explanation["on_gpu"] else ""
    quantity = explanation.get("quantity")
    call = "A step" if quantity in TRAINING else "A call"
    call += f" of {explanation.get('method')}" * (quantity in PER_SAMPLE)
    return f"{call} takes about {units.seconds(explanation['call_s'], 2)}: {phases}.{kernels}"


def summarise(explanation: dict[str, Any]) -> Answer:
    findings, lines = explanation["findings"], explanation["lines"]
    if findings:
        top = findings[0]
        text = f"{place(top)} costs {top['share']:.0%} of the time: {top['cause']}."
    else:
        text = "Nothing stands out."
        if lines:
            text += f" The costliest line is {place(lines[0])}, with {lines[0]['share']:.0%}."
    return Answer(f"{text} {overview(explanation)}", {"findings": len(findings)})


def listings(explanation: dict[str, Any]) -> list[tuple[str, list[dict[str, Any]]]]:
    """Each file's lines with their shares, the costliest file first."""
    timed = {(line["file"], line["line"]): line for line in explanation["lines"]}
    blamed = {(finding["file"], finding["line"]) for finding in explanation["findings"]}
    total = sum(line["forward_s"] + line["backward_s"] for line in timed.values()) or 1
    order = dict.fromkeys(
        [f["file"] for f in explanation["findings"]] + [file for file, _ in timed]
    )
    files = []
    for file in list(order)[:6]:
        rows = []
        for number, text in explanation["sources"].get(file, {}).items():
            line = timed.get((file, int(number)), {})
            row = {"number": number, "text": text, "blamed": (file, int(number)) in blamed}
            for half in ("forward", "backward"):
                share = line.get(f"{half}_s", 0) / total
                row[half] = share
                row[f"{half}_text"] = units.seconds(line[f"{half}_s"], 2) if share >= 0.005 else ""
            rows.append(row)
        files.append((file, rows))
    return [(file, rows) for file, rows in files if rows]
