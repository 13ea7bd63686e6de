"""An explanation as words, and as shaded source."""

from collections.abc import Mapping
from typing import Any

from gradclock.report import activity, memory, ranks, units
from gradclock.report.view import Answer
from gradclock.results.axes import SCRIPT
from gradclock.results.findings import FLOOR, KINDS, UNEXPLAINED, Explanation, Finding, Place
from gradclock.results.memory import MemoryFinding

_HEALTHY, _BUSY = 0.6, 0.85
_WITHOUT_A_LINE = {"overhead": " A larger batch, or compiling, makes that matter less."}


def source_line(explanation: Explanation, item: Place | MemoryFinding) -> str:
    return explanation["sources"].get(item.file, {}).get(str(item.line), "").strip()


def place(item: Place) -> str:
    return f"{item.file}:{item.line}" + (f" ({item.module})" if item.module else "")


def heading(finding: Finding) -> str:
    """A trace without stacks names no line."""
    rank = f" on rank {finding['rank']}" if "rank" in finding else ""
    return title(finding) + rank + (f" at {place(finding)}" if finding.file else "")


def title(finding: Finding) -> str:
    return finding.cause + (f" ({finding.kind})" if finding.cause != finding.kind else "")


def cost(finding: Finding) -> str:
    if speedup := finding.confirmed_speedup:
        proof = f"with the fix it ran {units.number(speedup)}× faster, with the same result"
        return f"{finding.share:.0%} of the time; {proof}"
    return f"up to {finding.share:.0%} of the time" if finding.share else "no time"


def budget(explanation: Explanation) -> list[tuple[str, float, str]]:
    """Each kind's share of the time and its meaning, from the floor to what is unexplained."""
    shares = explanation.get("kinds", {})
    order = sorted(shares, key=lambda kind: (kind != FLOOR, kind == UNEXPLAINED))
    return [(kind, shares[kind], KINDS[kind]) for kind in order if shares[kind] >= 0.005]


def costliest_lines(explanation: Explanation) -> list[tuple[str, float, str]]:
    """As `budget`, for a trace, which holds no source."""
    return [
        (place(line), line.share, "") for line in explanation["lines"][:15] if line.share >= 0.005
    ]


def costliest_layers(explanation: Explanation, most: int = 12) -> list[tuple[str, float, str]]:
    """As `budget`, where the lines say little: one of them has most, or they are a library's."""
    layers, lines = explanation.get("layers", {}), explanation["lines"]
    rows = [(name, share, "") for name, share in layers.items() if share >= 0.01][:most]
    has_names = sum(not name.isdigit() for name, _, _ in rows) >= 3
    is_library = bool(lines) and "1" not in explanation["sources"].get(lines[0].file, {})
    return rows if has_names and (is_library or lines[0].share > 0.5) else []


def floor_note(explanation: Explanation) -> str:
    flops, copies = (explanation["rates"][key] / 1e9 for key in ("flops_per_s", "bytes_per_s"))
    return (
        f"The floor is at this device's measured rates: {units.number(flops, 2)} GFLOP/s on a "
        f"float32 matrix product, and {units.number(copies, 2)} GB/s on a copy."
    )


def overview(explanation: Explanation) -> str:
    shares = explanation["phases"].items()
    phases = ", ".join(f"{phase} {share:.0%}" for phase, share in shares if share >= 0.005)
    method = explanation.get("method", "backward")
    call = "A call" + (f" of {method}" if method != "backward" else "")
    call = "A step" if "optimizer" in explanation["phases"] or method == SCRIPT else call
    if trace := explanation.get("trace"):
        call = "A step" if trace["steps"] else "The whole trace"
    return f"{call} takes about {units.seconds(explanation['call_s'], 2)}: {phases}."


def pace(explanation: Explanation) -> str:
    """Of a script's loop: its samples a second, its epoch, and how much of it was watched."""
    if not (loop := explanation.get("loop")):
        return ""
    step_s, said = explanation["call_s"], []
    speed = units.number(loop["samples"] / step_s, 2)
    if loop["batch_size"]:
        said.append(f"That is {speed} samples a second, in batches of {loop['batch_size']:,}.")
    elif loop["samples"]:
        said.append(f"It takes {loop['samples']:,} rows of a tensor a step, or {speed} a second.")
    if (steps := loop["epoch_steps"]) and loop["samples"] and not loop["batch_size"]:
        said.append(f"A pass over all its rows takes about {units.seconds(steps * step_s, 2)}.")
    elif steps:
        without = "" if loop["has_epoch_ends"] else ", without its end, which was not reached"
        epoch = units.seconds(steps * step_s, 2)
        said.append(f"An epoch of {steps:,.0f} steps takes about {epoch}{without}.")
    ends = " and their epochs' ends" if loop["has_epoch_ends"] else ""
    said.append(
        f"The shares are from {loop['steps']:,} steps{ends}: anything rarer is not in them."
    )
    return " ".join(said)


def _without_findings(explanation: Explanation) -> tuple[str, list[str]]:
    lines, near = explanation["lines"], explanation.get("near_floor")
    costliest = [f"The costliest line is {place(top)}, with {top.share:.0%}." for top in lines[:1]]
    if operators := activity.operators(explanation, most=3):
        named = ", ".join(f"{name} {share:.0%}" for name, share, _ in operators)
        costliest.append(f"The costliest operators are {named}.")
    if "trace" in explanation:
        if explanation.get("device_busy", 0) >= _BUSY:
            return (
                "The device is kept busy, so only less or faster work on it can gain much.",
                costliest,
            )
        return "The trace shows no cause that takes a tenth of the time.", costliest
    if near is None:  # as of a compiled model
        return "No detector found a cause.", costliest
    evidence = f"{near:.0%} of the time goes to needed operators within 3 times of their floor."
    if near >= _HEALTHY:
        evidence += " Another algorithm, or another order of products, could still need fewer."
        return "Nothing stands out.", [evidence, *costliest]
    shares = explanation["kinds"]
    kind = max(shares, key=lambda kind: 0 if kind == FLOOR else shares[kind])
    where = f"{shares[kind]:.0%} {'is' if kind == UNEXPLAINED else 'goes to'} {KINDS[kind]}."
    points = [evidence, where + _WITHOUT_A_LINE.get(kind, ""), *costliest]
    return "The cause is unknown: no line to mend was found.", points


def summarise(explanation: Explanation) -> Answer:
    findings, held = explanation["findings"], explanation.get("memory")
    if held and "ran_out" in held:
        return Answer.of(*memory.exhaustion(held), memory.metrics(held))
    if findings and (top := findings[0]).share:
        share = f"{top.share:.0%}" if top.confirmed_speedup else f"up to {top.share:.0%}"
        who = place(top) if top.file else "A step"
        opening = f"{who} loses {share} of the time to {KINDS[top.kind]}: {top.cause}."
        if "rank" in top:
            where = f" at {place(top)}" if top.file else ""
            opening = f"Rank {top['rank']} is slow{where}, and the others wait {share} of the time."
        points = [f"Also {heading(f)}: {cost(f)}." for f in findings[1:4] if f.share]
    else:
        opening, points = _without_findings(explanation)
        if held and held["findings"]:
            points.insert(0, f"As for its time: {opening[0].lower()}{opening[1:]}")
            opening = "It holds more memory than it needs."
    metrics: dict[str, float] = {"findings": len(findings)}
    metrics |= {f"share_{kind}": share for kind, share in explanation.get("kinds", {}).items()}
    if (loop := explanation.get("loop")) and loop["samples"]:
        metrics["samples_per_s"] = loop["samples"] / explanation["call_s"]
    if loop and loop["epoch_steps"]:
        metrics["epoch_s"] = loop["epoch_steps"] * explanation["call_s"]
    if "device_busy" in explanation:
        metrics["device_busy"] = explanation["device_busy"]
    points += [overview(explanation), ranks.overview(explanation)]
    points += [pace(explanation), activity.busy(explanation)]
    if held:
        points += memory.points(held)
        metrics |= memory.metrics(held)
    return Answer.of(opening, points, metrics)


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
            row["calls"] = f"{line['calls']:,}×" if (line.get("calls") or 0) > 1 else ""
            for half in ("forward", "backward"):
                share = line.get(f"{half}_s", 0) / total
                row[half] = share
                row[f"{half}_text"] = units.seconds(line[f"{half}_s"], 2) if share >= 0.005 else ""
            rows.append(row)
        files.append((file, rows))
    return [(file, rows) for file, rows in files if rows]
