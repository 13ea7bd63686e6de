"""A loop's memory as words, tables and plots."""

from pathlib import Path
from typing import Any

import numpy as np

from gradclock.errors import counted
from gradclock.report import style, units
from gradclock.report.view import Part, Plot
from gradclock.results.memory import (
    NO_VARIABLE,
    ROLES,
    Grower,
    Holder,
    Memory,
    MemoryFinding,
    Saving,
)
from gradclock.results.records import HORIZON
from gradclock.results.records import Row as Case
from gradclock.results.run_record import LargestBatch
from gradclock.results.stats import Estimate

Row = tuple[str, int, str]  # a name, its bytes, and what it is
PLOT = "memory-by-role"
_LEAST_SHARE = 0.005
_SLACK = 0.1  # by which an allocator alone may move a peak
_TO_NAME_IT = "`gradclock explain` names what grows."
_BY_BATCH = " With batch_size=max, `run` finds the largest batch that fits."
_WHEN = {
    "data": "as a batch is fetched",
    "optimizer": "in the optimizer's step",
    "occasional": "in work that only some steps do",
    "other": "between the passes",
    "": "at a step's start",
}


def place(item: Holder | MemoryFinding | Grower) -> str:
    return f"{item.file}:{item.line}" if item.file else ""


def heading(finding: MemoryFinding) -> str:
    at = f" at {place(finding)}" if finding.file else ""
    over = f" over {finding.steps:,} steps" if finding.steps else ""
    return f"{finding.cause}{at}: mending it frees {units.size(finding.bytes, 2)}{over}"


def _process(memory: Memory) -> str:
    return "resident" if memory["device"] == "cpu" else "reserved"


def roles(memory: Memory) -> list[Row]:
    """They add up to the process's own figure."""
    least = _LEAST_SHARE * memory["peak_bytes"]
    rows = [(role, size, ROLES[role]) for role, size in memory["roles"].items() if size > least]
    rest = "spare blocks, and kernels' workspaces"
    if memory["device"] == "cpu":
        rest = "Python, libraries, spare blocks and our records"
    if (extra := memory["process_bytes"] - memory["peak_bytes"]) > 0:
        rows.append(("the rest", extra, f"of the {_process(memory)} memory: {rest}"))
    return rows


def lines(memory: Memory, most: int = 12) -> list[Row]:
    rows = []
    for each in memory["lines"][:most]:
        notes = [each.role]
        notes += [f"in `{each.keeper}`"] * bool(each.keeper and each.file)
        notes += [f"{units.size(each.saved_bytes, 2)} saved for backward"] * bool(each.saved_bytes)
        name = f"{Path(each.file).name}:{each.line}" if each.file else each.keeper or "elsewhere"
        if each.bytes > 2 * _LEAST_SHARE * memory["peak_bytes"]:
            rows.append((name, each.bytes, ", ".join(notes)))
    return rows


def _when(memory: Memory) -> str:
    phase = memory["peak_phase"]
    return _WHEN.get(phase, f"in {phase}") + (memory["peak_at"] and f", at {memory['peak_at']}")


def _of_a_grower(each: Grower) -> str:
    name, rate = f"`{each.keeper}`", units.size(each.growth_bytes, 2)
    if each.fate == "bounded":
        return f"{name} fills to about {units.size(each.bytes, 2)}, and no further."
    end = f"it comes to {units.size(each.bytes, 2)}"
    if each.runs_out_at:
        end = f"memory runs out after about {each.runs_out_at:,} steps"
    if each.keeper == NO_VARIABLE:
        return (
            f"Memory that none of your variables keeps grows by {rate} a step, in a library or in "
            f"native code. If that does not stop, {end}."
        )
    return (
        f"{name} grows by {rate} a step. It may be a cache or a buffer with a bound: that cannot "
        f"be told yet. Without one, {end}."
    )


def _of_a_saving(each: Saving) -> str:
    if not each["time"]:
        return f"With {each['name']}, nothing was measured. {each['note']}"
    sizes = f"from {units.size(each['before_bytes'])} to {units.size(each['peak_bytes'])}"
    time = units.ratio(Estimate(*each["time"]), " the time")
    return (
        f"With {each['name']}, the process's peak goes {sizes}, for {time}. {each['note']}".strip()
    )


def points(memory: Memory) -> list[str]:
    """For an answer."""
    peak, process = (units.size(memory[key]) for key in ("peak_bytes", "process_bytes"))
    held = f"{peak} {_when(memory)}, with {process} {_process(memory)}"
    said = [f"In the steps that were followed, memory peaks at {held}."]
    if outside := memory.get("outside"):
        highest = units.size(outside["process_bytes"])
        said[0] += f" Outside them, the process peaks at {highest}, at {outside['at']}."
    said += [f"Memory: {heading(finding)}." for finding in memory["findings"][:3]]
    blamed = set(map(place, memory["findings"]))
    others = (g for g in memory["growing"] if g.fate in ("bounded", "unknown"))
    said += [_of_a_grower(each) for each in others if place(each) not in blamed - {""}][:3]
    return said + list(map(_of_a_saving, memory.get("savings", [])))


def exhaustion(memory: Memory) -> tuple[str, list[str]]:
    """The opening and the points of an answer for a loop that ran out of memory."""
    ran_out, held = memory["ran_out"], units.size(memory["peak_bytes"])
    asker = f"`{ran_out['operator']}`" if ran_out["operator"] else "It"
    asked = f"{asker} asked for {units.size(ran_out['asked_bytes'])} more."
    parts = (row for row in roles(memory) if row[0] in ROLES)
    shares = ", ".join(f"{name} {units.size(size)}" for name, size, _ in parts)
    when = "at an epoch's end" if ran_out["was_hurried"] else f"in step {ran_out['step'] + 1:,}"
    return f"It ran out of memory {when}, {_when(memory)}.", [
        asked if ran_out["asked_bytes"] else ran_out["message"],
        f"It held {held}: {shares}.",
        *points(memory)[1:],
        "Nothing was timed." + _BY_BATCH * (not memory["growing"]),
    ]


def compared(before: Case, after: Case, skipped: int | None = None) -> str:
    """A sentence, if both peaks are known. So many steps were `skipped` to reach their ends."""
    if not (before.peak_bytes and after.peak_bytes):
        return ""
    sizes = f"{units.size(after.peak_bytes)} against {units.size(before.peak_bytes)}"
    ratio = after.peak_bytes / before.peak_bytes
    change = f"{units.number(max(ratio, 1 / ratio), 2)}× {'more' if ratio > 1 else 'less'}"
    when = {None: "Early in training", 0: "Over its whole run"}.get(skipped, "With steps skipped")
    said = f"{when}, its memory peaks at {sizes}"
    return said + (f": {change}." if abs(ratio - 1) > _SLACK else ".")


def still_growing(row: Case, growth: int) -> str:
    """A sentence, if that would matter in a long run."""
    if growth * HORIZON <= _SLACK * (row.peak_bytes or 0):
        return ""
    return f"{row.workload} grows by {units.size(growth, 2)} a step. {_TO_NAME_IT}"


def followed(steps: int, horizon: int) -> str:
    return f"What grows was followed for {steps:,} more steps, and weighed over {horizon:,}."


def largest(found: LargestBatch) -> Part:
    size, tried = found["batch_size"], found["tried"]
    subject = " ".join(filter(None, [found["workload"], found["args"]]))
    fitted = max((t for t in tried if t["fits"]), key=lambda t: t["batch_size"])
    peak, limit = units.size(fitted["peak_bytes"]), units.size(found["limit_bytes"])
    said = [f"Its first steps peak at {peak} on {found['device']}, where the limit is {limit}."]
    larger = min((t for t in tried if not t["fits"]), key=lambda t: t["batch_size"], default=None)
    if found["has_all_samples"]:
        said.append("That batch holds all its samples.")
    elif larger and larger["failure"]:
        said.append(f"Batch {larger['batch_size']:,} fails otherwise: {larger['failure']}")
    elif larger:
        said.append(f"Batch {larger['batch_size']:,} does not fit. That took {len(tried)} tries.")
    if not found["has_epoch_ends"]:
        said.append("No epoch's end was seen, so a validation may need more.")
    elif epochs := found.get("epochs"):
        ends = counted(epochs, "short epoch")
        said.append(f"It ran for {ends}. A validation that comes less often may need more.")
    opening = f"The largest batch that fits {subject} is {size:,}"
    least = next(t["batch_size"] for t in tried if t["fits"])
    if (growth := found.get("growth_bytes", 0)) * HORIZON > _SLACK * found["limit_bytes"]:
        opening += " at first, but its memory keeps growing, so a long run may fit at no size"
        said.append(f"At batch {least}, it grows by {units.size(growth, 2)} a step. {_TO_NAME_IT}")
    elif (filling := found.get("filling_bytes", 0)) > found["limit_bytes"] - fitted["peak_bytes"]:
        opening += " at first, but a buffer is still filling, so a long run needs a smaller one"
        said.append(f"At batch {least}, it will take {units.size(filling, 2)} more. {_TO_NAME_IT}")
    return Part(f"{opening}.", said)


def metrics(memory: Memory) -> dict[str, float]:
    return {"peak_bytes": memory["peak_bytes"], "growth_bytes": memory["growth_bytes"]}


def plot(memory: Memory) -> Plot:
    def draw(figure: Any) -> None:
        has_run = len(memory["run"]) > 2
        panels = figure.subplots(1, 1 + has_run, sharey=True, squeeze=False)[0]
        parts = {role: sizes for role, sizes in memory["step"].items() if any(sizes)}
        colours = [style.ROLE_COLOURS[role] for role in parts]
        moments = np.arange(max(map(len, parts.values())))
        panels[0].stackplot(moments, *parts.values(), labels=parts, colors=colours, step="post")
        panels[0].set(xticks=[], xlabel="operators of the step with the peak")
        panels[0].margins(x=0)
        panels[0].yaxis.set_major_formatter(lambda value, _: units.size(value) if value else "0")
        if has_run:
            panels[1].plot(*zip(*memory["run"], strict=True), marker=".", color=style.GREY)
            panels[1].set(xlabel="step", xlim=(0, None))
        figure.legend(loc="outside upper center", ncols=6, columnspacing=1, handlelength=1)

    caption = "Memory through one step, by role"
    caption += ", and what is held between the steps of the run." if len(memory["run"]) > 2 else "."
    return Plot(PLOT, caption, draw, 2.8)
