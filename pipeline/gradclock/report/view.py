"""One page's results: a job, or the jobs of a sweep that share a study, a machine and settings."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gradclock.errors import counted
from gradclock.report import units
from gradclock.results.axes import AXES, SCRIPT
from gradclock.results.outcomes import Role, Verdict
from gradclock.results.records import LEAST_MEAN, MOST_MEAN, SUSTAINED, Row, Run
from gradclock.results.stats import Estimate, Ratio, Timings

_STRIDE = 10**9  # keeps each job's cases, groups and workers apart


class Part(NamedTuple):
    """One sentence with at most one figure, and its evidence."""

    opening: str
    points: list[str]


@dataclass(frozen=True)
class Answer:
    parts: list[Part]
    metrics: dict[str, float] = field(default_factory=dict)
    code: str = ""

    @staticmethod
    def of(
        opening: str,
        points: Iterable[str] = (),
        metrics: dict[str, float] | None = None,
        code: str = "",
    ) -> "Answer":
        return Answer([Part(opening, list(filter(None, points)))], metrics or {}, code)

    @property
    def text(self) -> str:
        return "\n\n".join("\n- ".join([part.opening, *part.points]) for part in self.parts)


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    draw: Callable[[Any], None]  # on a matplotlib figure
    height: float = 3.6


def axis_text(axis: str, value: Any) -> str:
    if axis == "args":
        return ", ".join(
            f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in json.loads(value or "{}").items()
        )
    if axis in ("threads", "ranks"):
        return counted(value, axis.removesuffix("s"))
    return f"batch {value:,}" if axis == "batch_size" else str(value)


def varying(rows: Sequence[Row], axes: Iterable[str] = AXES) -> list[str]:
    cases = [row for row in rows if row.role != Role.YARDSTICK]
    return [axis for axis in axes if len({row[axis] for row in cases}) > 1]


def method_text(row: Row) -> str:
    return row.method + (
        " (whole batch)" if row.role == Role.YARDSTICK and row.quantity == "gradient" else ""
    )


def label(row: Row, axes: Iterable[str]) -> str:
    shown = [axis for axis in axes if row[axis] not in ("as_built", "")]
    parts = [method_text(row) if a == "method" else axis_text(a, row[a]) for a in shown]
    return ", ".join(parts) or "as built"


def grouped(rows: Iterable[Row], *axes: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[axis] for axis in axes), []).append(row)
    return groups


def _is_tight(low: float, high: float) -> bool:
    return high <= 2 * low


class View:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, self.meta = list(runs), runs[0].meta
        self.rows: list[Row] = []
        samples = []
        for index, run in enumerate(runs):
            shift = index * _STRIDE
            self.rows += [replace(r, case=r.case + shift, group=r.group + shift) for r in run.rows]
            samples += [
                s._replace(case=s.case + shift, worker=s.worker + shift) for s in run.samples
            ]
        self.timings = Timings(self.rows, samples, self.meta["joint_ratios"])
        calls = Counter[tuple[int, int, str]]()
        for s in (s for s in samples if s.role == Role.CASE and s.phase in ("total", SUSTAINED)):
            calls[s.case, s.worker, s.phase] += s.calls
        self._steps = {key[0]: count for key, count in reversed(calls.most_common())}
        self.ok = [row for row in self.rows if row.ok]
        self.baselines = {row.group: row for row in self.ok if row.verdict == Verdict.BASELINE}
        self._agree_with_the_ratios()
        self.methods = {name: m for run in runs for name, m in run.meta["methods"].items()}
        self.axes = [a for a in AXES if a == "method" or a in varying(self.rows)]
        if self.is_of_scripts and len(self.axes) > 1:
            self.axes.remove("method")
        self.explanation = next((run.explanation for run in runs if run.explanation), None)

    def _agree_with_the_ratios(self) -> None:
        """A median drifts with the machine, and a ratio does not. So times follow from ratios.

        Where a ratio is itself unsure, the case keeps the median that was measured.
        """
        firsts: dict[tuple[int, int], Row] = {}
        for row in sorted(self.ok, key=lambda row: row.verdict != Verdict.BASELINE):
            first = firsts.setdefault((row.case // _STRIDE, row.comparison), row)
            if row.verdict != Verdict.BASELINE:
                if _is_tight(row.ratio_low or 0, row.ratio_high or 0):
                    row.median_s = (self.baselines[row.group].median_s or 0) * (row.ratio or 0)
            elif (ratio := self.ratio(row, first)).paired and _is_tight(ratio.low, ratio.high):
                row.median_s = (first.median_s or 0) * ratio.value
            if row.samples_per_call and row.median_s:
                row.samples_per_s = row.samples_per_call / row.median_s

    @property
    def is_of_scripts(self) -> bool:
        return bool(self.rows) and all(row.method == SCRIPT for row in self.rows)

    def time(self, row: Row) -> Estimate:
        """The row's time as it is shown, with its interval."""
        found = self.timings.time(row)
        return found.apply(lambda seconds: seconds * (row.median_s or 0) / found.value)

    def span(self, row: Row) -> str:
        """How many of a loop's steps stand behind its time."""
        said = f"Each repeat timed {self._steps[row.case]:,} steps: what is rarer may be missed."
        if not self.timings.doubt(row):
            return said
        least, most = (units.seconds(self.timings.median(row, p)) for p in (LEAST_MEAN, MOST_MEAN))
        return f"{said} With its rare, slow steps, a long run's mean may be from {least} to {most}."

    @staticmethod
    def of(runs: Iterable[Run]) -> list["View"]:
        pages: dict[Any, list[Run]] = {}
        for run in runs:
            meta = run.meta
            key = meta.get("sweep", meta["id"]), meta["study"], meta["machine"]["id"]
            pages.setdefault((key, repr(meta.get("settings"))), []).append(run)
        return [View(page) for page in pages.values()]

    def find(self, **axes: Any) -> list[Row]:
        """The `ok` rows with these values, by batch size."""
        rows = (row for row in self.ok if all(row[a] == v for a, v in axes.items()))
        return sorted(rows, key=lambda row: row.batch_size)

    def one(self, **axes: Any) -> Row | None:
        return next(iter(self.find(**axes)), None)

    def values(self, axis: str, asked: bool = False) -> list[Any]:
        rows = [row for row in self.rows if row.role == Role.CASE] if asked else self.ok
        return list(dict.fromkeys(row[axis] for row in rows))

    def label(self, row: Row) -> str:
        return label(row, self.axes)

    def ratio(self, top: Row, bottom: Row) -> Ratio:
        return self.timings.ratio(top, bottom)

    def fastest(self, rows: Iterable[Row]) -> Row:
        """By paired ratio where the rows share a baseline, since medians drift."""
        rows = list(rows)
        bases = {tuple(self.baselines[r.group][axis] for axis in AXES) for r in rows}
        return min(rows, key=lambda row: (row.ratio if len(bases) == 1 else row.median_s) or 0)

    def versus(self, row: Row, other: Row, name: str) -> str:
        """How `row` stands to `other`, as words that follow "is"."""
        ratio = self.ratio(row, other)
        if ratio.verdict == Verdict.FASTER:
            return units.ratio(self.ratio(other, row), f" faster than {name}")
        if ratio.verdict == Verdict.SLOWER:
            return units.ratio(ratio, f" slower than {name}")
        stance = "as fast as" if ratio.verdict == Verdict.SAME else "not clearly different from"
        if ratio.verdict == Verdict.UNCLEAR and (ratio.low > 1 or ratio.high < 1):
            stance = "perhaps slower than" if ratio.low > 1 else "perhaps faster than"
        return f"{stance} {name}, at {units.ratio(ratio, ' its time')}"

    def as_long_as(self, row: Row, other: Row, name: str) -> str:
        """Words that follow "takes"."""
        ratio = self.ratio(row, other)
        return f"{units.number(ratio.value)} times as long as {name} ({units.doubt(ratio)})"

    def payoff(self, row: Row, eager: Row) -> int | None:
        """The calls after which `row` has made up for its first, if it is clearly faster."""
        ratio = self.ratio(row, eager)
        if ratio.verdict != Verdict.FASTER:
            return None
        saved = (eager.median_s or 0) * (1 - ratio.value)
        extra = (row.first_call_s or 0) - (eager.first_call_s or 0)
        return max(1, int(float(f"{extra / saved:.2g}")))

    def is_compiled(self, row: Row) -> bool:
        return bool(self.methods[row.method]["compiled"])
