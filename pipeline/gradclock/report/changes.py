"""What changed between two results with cases in common: other machines, versions or days."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import Any

from gradclock.report import units
from gradclock.report.table import Cell, Column
from gradclock.report.view import View
from gradclock.results.axes import AXES
from gradclock.results.records import Row
from gradclock.results.stats import unpaired_ratio


@dataclass(frozen=True)
class Change:
    before: View
    after: View
    differences: list[str]
    columns: list[Column]


def circumstances(view: View) -> dict[str, object]:
    machine, meta = view.meta["machine"], view.meta
    gpus = ", ".join(gpu["name"] for gpu in machine["gpus"]) or None
    threads = ", ".join(map(str, sorted({row.threads for row in view.rows}))) or None
    facts: dict[str, object] = {
        "CPU": machine["cpu"],
        "cores": machine["cores"],
        "threads": threads,
        "GPU": gpus,
    }
    facts |= machine["versions"] | {"gradclock": meta["libraries"]["gradclock"]}
    facts |= meta.get("settings", {})
    facts["commit"] = meta["git"] and meta["git"]["commit"][:10] + (
        " with changes" if meta["git"]["dirty"] else ""
    )
    return {name: value for name, value in facts.items() if value is not None}


def _by_case(view: View, axes: Sequence[str]) -> dict[tuple[Any, ...], Row]:
    return {tuple(row[axis] for axis in axes): row for row in view.rows}


def _time(view: View, row: Row) -> float | None:
    """As the unpaired ratio takes it: the geometric mean of the workers' medians."""
    blocks = view.timings.blocks(row).values() if row.ok else ()
    return geometric_mean(median(rounds.values()) for rounds in blocks) if blocks else None


def _change(before: View, after: View) -> Change | None:
    axes = [a for a in AXES if a != "threads" or a in (*before.axes, *after.axes)]
    old, lines = _by_case(before, axes), []
    for key, row in _by_case(after, axes).items():
        if (was := old.get(key)) is None:
            continue
        cells = [Cell(after.label(row))]
        cells += [
            Cell(units.seconds(t) or r.status, t)
            for r, t in ((was, _time(before, was)), (row, _time(after, row)))
        ]
        if was.ok and row.ok:
            noise = max(before.timings.noise(was), after.timings.noise(row))
            ratio = unpaired_ratio(after.timings.blocks(row), before.timings.blocks(was), noise)
            cells.append(
                Cell(f"{units.number(ratio.value)} ({units.interval(ratio)})", ratio.value)
            )
        lines.append([*cells, Cell("")][:4])
    if not lines:
        return None
    titles = ("case", "before", "after", "after / before (95%, unpaired)")
    a, b = circumstances(before), circumstances(after)
    differences = [
        f"{k}: {a.get(k, 'none')} → {b.get(k, 'none')}" for k in a | b if a.get(k) != b.get(k)
    ]
    return Change(
        before,
        after,
        differences,
        [Column(t, [c[i] for c in lines], i > 0) for i, t in enumerate(titles)],
    )


def changes(views: Sequence[View]) -> list[Change]:
    """Each result against the first earlier one of the same study that shares a case with it."""
    found = []
    for index, after in enumerate(views):
        earlier = (view for view in views[:index] if view.meta["study"] == after.meta["study"])
        if change := next(filter(None, (_change(view, after) for view in earlier)), None):
            found.append(change)
    return found
