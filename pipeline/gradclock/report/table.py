"""The table of cases, as text that the pages and the terminal share."""

from collections.abc import Callable
from typing import NamedTuple

from gradclock.report import units
from gradclock.report.view import View, axis_text, method_text
from gradclock.results.outcomes import Verdict
from gradclock.results.records import PHASES, SCRIPT_PHASES, Row
from gradclock.results.stats import NOISY, Estimate


class Cell(NamedTuple):
    text: str
    order: float | None = None  # what a number sorts by


class Column(NamedTuple):
    title: str
    cells: list[Cell]
    numeric: bool = False
    brief: bool = True  # whether a terminal has room for it


def _axis(view: View, axis: str) -> Column:
    def cell(row: Row) -> Cell:
        value = row[axis]
        if axis == "batch_size" and view.is_of_scripts and row.ok and not row.samples_per_call:
            return Cell("")
        if isinstance(value, int):
            return Cell(f"{value:,}", value)
        return Cell(method_text(row) if axis == "method" else axis_text(axis, value))

    return Column(
        axis.replace("_size", ""),
        list(map(cell, view.rows)),
        axis in ("batch_size", "threads", "ranks"),
    )


def _ratio(row: Row) -> Cell:
    if row.ratio is None or row.verdict == Verdict.BASELINE:
        return Cell("" if row.ratio is None else "1×", row.ratio)
    ratio = Estimate(row.ratio, row.ratio_low or 0, row.ratio_high or 0)
    if row.verdict == Verdict.FASTER:
        ratio = ratio.apply(lambda share: 1 / share)
    word = {Verdict.FASTER: "faster", Verdict.SLOWER: "slower"}.get(row.verdict, "the time")
    value, low, high = map(units.number, (ratio.value, ratio.low, ratio.high))
    return Cell(f"{value}× {word} ({low}–{high})", row.ratio)


def columns(view: View) -> list[Column]:
    """Only those that hold something."""

    def figure(title: str, name: str, text: Callable[..., str], brief: bool = False) -> Column:
        values = [row[name] for row in view.rows]
        return Column(title, [Cell("" if v is None else text(v), v) for v in values], True, brief)

    def spread(row: Row) -> Cell:
        if not row.ok:
            return Cell("")
        time = view.timings.time(row)
        return Cell(f"±{(half := (time.high - time.low) / 2 / time.value):.0%}", half)

    def beside_phases(name: str) -> Column:
        times = [view.timings.median(row, name) for row in view.rows]
        return Column(name, [Cell(units.seconds(t) if t else "", t) for t in times], True, is_sweep)

    is_sweep = view.is_of_scripts and view.meta["kind"] == "run"
    found = [
        *([figure("job", "job", str, True)] if len(view.runs) > 1 else []),
        *(_axis(view, axis) for axis in view.axes),
        figure("time", "median_s", units.seconds, True),
        Column("spread", list(map(spread, view.rows)), True, False),
        Column(
            f"{'step ' if is_sweep else ''}against the baseline (95%)",
            list(map(_ratio, view.rows)),
            True,
        ),
        Column("verdict", [Cell(row.verdict or row.status) for row in view.rows]),
        figure("memory", "peak_bytes", units.size, True),
        *(figure(phase, f"{phase}_s", units.seconds, is_sweep) for phase in PHASES),
        *(beside_phases(name) for name in SCRIPT_PHASES[len(PHASES) :]),
        figure("convert", "convert_s", units.seconds),
        figure("reads", "scalar_reads", "{:,}".format),
        figure("allocations", "allocations", "{:,}".format),
        *([figure("samples", "samples_per_call", "{:,}".format, True)] if is_sweep else []),
        figure("samples/s", "samples_per_s", units.count, is_sweep),
        figure("first call", "first_call_s", units.seconds),
        figure("error", "rel_error", units.error),
    ]
    return [column for column in found if any(cell.text for cell in column.cells)]


def _warnings(view: View) -> list[str]:
    said = [] if all(run.meta["complete"] for run in view.runs) else ["This run is unfinished."]
    if lost := view.meta.get("lost_jobs"):
        said = [f"This sweep is unfinished, and lacks all or part of these jobs: {lost}."]
    said += dict.fromkeys(f"Warning: {w}" for run in view.runs for w in run.meta["warnings"])
    return said


def cautions(view: View, most: int = 3) -> list[str]:
    """What must stand beside the answer. Noise need not, as the verdicts allow for it."""
    said = [warning for warning in _warnings(view) if NOISY not in warning]
    return said[:most] + (
        [f"The notes have {len(said) - most:,} more."] if len(said) > most else []
    )


def remarks(view: View) -> list[str]:
    """Warnings, failures and notes, each once, with the cases that it holds for."""
    said = _warnings(view)
    cases: dict[str, list[str]] = {}
    for row in view.rows:
        if text := f"{row.status}. {row.reason}\n{row.note}".strip() if not row.ok else row.note:
            cases.setdefault(text, []).append(view.label(row))
    for text, names in cases.items():
        more = f" and {len(names) - 2:,} more" if len(names) > 2 else ""
        said.append(
            text if len(names) == len(view.rows) > 1 else f"{'; '.join(names[:2])}{more}: {text}"
        )
    return said
