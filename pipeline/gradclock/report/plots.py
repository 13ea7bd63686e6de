"""The kinds of plot. Each function describes one, which is drawn only when it is needed."""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from gradclock.report import style, units
from gradclock.report.view import Plot, View, grouped, label, varying
from gradclock.results.axes import AXES, LAYOUTS, SCRIPT
from gradclock.results.outcomes import Verdict
from gradclock.results.records import SCRIPT_PHASES, Row
from gradclock.results.stats import Estimate

_MOST_ROWS = 40
_MOST_SERIES = 12


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", text.lower()).strip("-")[-60:] or "result"


def _wrapped(text: str, width: int = 40) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)


def _names(rows: Sequence[Row], *without: str) -> list[str]:
    alone = "workload" if all(row.method == SCRIPT for row in rows) else "method"
    axes = [a for a in varying(rows) if a not in (*without, "quantity")] or [alone]
    names = [label(row, axes) for row in rows]
    if len(set(names)) < len(names) and len({row.quantity for row in rows}) > 1:
        return [label(row, [*axes, "quantity"]) for row in rows]
    return names


def _lines(names: Sequence[str]) -> int:
    """Of a list of labels, each with as much room as the longest."""
    return len(names) * max((_wrapped(name).count("\n") + 1 for name in names), default=1)


def curves(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows that differ only in their batch size, in its order, by name."""
    alike = grouped(rows, *(axis for axis in AXES if axis != "batch_size")).values()
    lines = [sorted({r.batch_size: r for r in reversed(s)}.items()) for s in alike]
    names = _names([line[0][1] for line in lines], "batch_size")
    return {name: [row for _, row in line] for name, line in zip(names, lines, strict=True)}


def _unit(view: View) -> str:
    return "step" if view.is_of_scripts else "call"


def _colour(view: View, row: Row) -> str:
    return style.colour(view.methods[row.method]["base"] or row.method)


def _log_axis(axes: Any, which: str, text: Callable[[float], str]) -> None:
    from matplotlib import ticker

    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    if (widen := math.sqrt(1.5 * low / high)) > 1:  # or a trifle would fill the axis
        low, high = low / widen, high * widen
        axes.set(**{f"{which}lim": (low, high)})
    decades = math.log10(high / low)
    subs = (1,) if decades > 2 else (1, 3) if decades > 1.4 else (1, 2, 5)
    axis.set_major_locator(
        ticker.LogLocator(subs=subs, numticks=7) if decades > 0.7 else ticker.MaxNLocator(4)
    )
    axis.set_major_formatter(lambda v, _: re.sub(r"\.0*(?!\d)|(\.\d*?)0+\b", r"\1", text(v)))
    axis.set_minor_locator(ticker.NullLocator())
    axes.grid(True, axis=which)


def _times(value: float) -> str:
    return f"1/{units.number(1 / value)}" if 0 < value < 0.1 else f"{units.number(value)}×"


def _bars(estimates: Sequence[Estimate]) -> list[list[float]]:
    return [[e.value - e.low for e in estimates], [e.high - e.value for e in estimates]]


def _legend(figure: Any, axes: Any) -> None:
    handles, names = axes.get_legend_handles_labels()
    columns = max(1, min(len(names), 88 // (max(map(len, names)) + 7)))
    wrapped = [_wrapped(name, 80) for name in names]
    figure.legend(handles, wrapped, loc="outside lower center", ncols=columns)


def _rows_axis(axes: Any, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), list(map(_wrapped, names)))
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def _capped(caption: str, count: int) -> str:
    return caption + (f" The first {_MOST_ROWS} of {count:,} cases." if count > _MOST_ROWS else "")


def crossovers(view: View, a: Sequence[Row], b: Sequence[Row]) -> list[tuple[float, float]]:
    """(batch size, seconds) where one method clearly overtakes another, by interpolation."""
    theirs = {row.batch_size: row for row in b}
    points = [(r, view.ratio(r, theirs[r.batch_size])) for r in a if r.batch_size in theirs]
    found = []
    for (left, before), (right, after) in pairwise(points):
        if {before.verdict, after.verdict} == {"faster", "slower"}:
            part = math.log(before.value) / math.log(before.value / after.value)
            size = left.batch_size ** (1 - part) * right.batch_size**part
            found.append((size, (left.median_s or 0) ** (1 - part) * (right.median_s or 0) ** part))
    return found


def scaling(view: View, rows: Sequence[Row], over: str = "") -> Plot:
    """Time against batch size, or with `over` the ratio to that method."""
    series = list(curves(rows).values())[:_MOST_SERIES]
    base = {row.batch_size: row for row in rows if row.method == over}
    if over:
        series = [
            kept
            for s in series
            if (kept := [r for r in s if r.batch_size in base and r.method != over])
        ]

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for i, (line, name) in enumerate(
            zip(series, _names([s[0] for s in series], "batch_size"), strict=True)
        ):
            points = [view.ratio(r, base[r.batch_size]) if over else view.time(r) for r in line]
            earlier = sum(_colour(view, s[0]) == _colour(view, line[0]) for s in series[:i])
            axes.errorbar(
                [row.batch_size for row in line], [p.value for p in points], _bars(points),
                color=_colour(view, line[0]), marker=style.MARKERS[earlier % 10], markersize=5,
                linestyle=("-", "--", ":", "-.")[earlier % 4], capsize=2, label=name,
            )  # fmt: skip
        if over:
            axes.axhline(1, color=style.INK, linewidth=0.8)
            axes.axhline(1.1, color=style.INK, linewidth=0.8, linestyle=":", label="10% overhead")
        elif marks := [p for a, b in combinations(series, 2) for p in crossovers(view, a, b)]:
            axes.plot(
                *zip(*marks, strict=True),
                "x",
                color=style.INK,
                markersize=7,
                label="crossover",
                zorder=5,
            )
        _log_axis(axes, "y", _times if over else units.seconds)
        axes.set_xscale("log")
        ticks = sorted({row.batch_size for row in rows})
        gap = math.log(ticks[-1] / ticks[0]) / 10
        for size in ticks[1:]:
            kept = ticks[ticks.index(size) - 1]
            if math.log(size / kept) < gap:
                ticks.remove(size)
        axes.set_xticks(ticks, [f"{size:,}" for size in ticks])
        axes.minorticks_off()
        axes.set_title(_wrapped(where, 60), loc="left")
        axes.set(
            xlabel="batch size", ylabel=f"time over {over}'s" if over else f"time per {_unit(view)}"
        )
        _legend(figure, axes)

    where = f"{rows[0].workload} on {rows[0].device}"
    what = f"Time over {over}'s" if over else "Time"
    caption = f"{what} against batch size for {where}, with 95% intervals."
    return Plot(
        slug(f"{'overhead' if over else 'scaling'} {where}"),
        caption,
        draw,
        3.5 + 0.14 * len(series),
    )


def throughput(view: View, rows: Sequence[Row]) -> Plot:
    """A script's samples a second: against the batch size if that varies, and else as bars."""
    lines = dict(list(curves(rows).items())[:_MOST_SERIES])
    sizes = sorted({row.batch_size for row in rows})

    def speed(row: Row) -> Estimate:
        return view.time(row).apply(lambda seconds: (row.samples_per_call or 0) / seconds)

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for i, (name, line) in enumerate(lines.items()):
            points = list(map(speed, line))
            colour = style.SERIES[i % len(style.SERIES)] if len(sizes) > 1 else style.BLUE
            values, look = [p.value for p in points], {"color": colour, "capsize": 2}
            if len(sizes) > 1:
                at, marker = [row.batch_size for row in line], style.MARKERS[i % 10]
                axes.errorbar(at, values, _bars(points), marker=marker, label=name, **look)
            else:
                axes.barh(i, values, xerr=_bars(points), ecolor=style.INK, **look)
        if len(sizes) > 1:
            axes.set(xscale="log", xlabel="batch size", ylabel="samples a second", ylim=(0, None))
            axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
            axes.minorticks_off()
            axes.grid(True, axis="y")
            _legend(figure, axes)
        else:
            _rows_axis(axes, list(lines))
            axes.set_xlabel("samples a second")

    where = f"{rows[0].workload} on {rows[0].device}"
    height = 3.5 + 0.14 * len(lines) if len(sizes) > 1 else 0.9 + 0.3 * _lines(list(lines))
    return Plot(
        slug(f"throughput {where}"),
        f"Samples a second for {where}, with 95% intervals.",
        draw,
        height,
    )


def paired(
    view: View, name: str, caption: str, unit: str, pairs: Sequence[tuple[Row, Row]]
) -> Plot:
    """Each first row's ratio to its second, with its interval."""
    shown = pairs[:_MOST_ROWS]

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        values = []
        for i, (row, base) in enumerate(shown):
            ratio = Estimate(1, 1, 1) if row is base else view.ratio(row, base)
            axes.errorbar(
                ratio.value, i, xerr=_bars([ratio]), color=_colour(view, row), marker="o", capsize=3
            )
            values.append("baseline" if row is base else units.factor(ratio.value))
        axes.axvline(1, color=style.INK, linewidth=0.8)
        _log_axis(axes, "x", _times)
        _rows_axis(axes, _names([row for row, _ in shown]))
        right = axes.secondary_yaxis("right")
        right.set_yticks(range(len(shown)), values)
        right.tick_params(length=0)
        right.spines["right"].set_visible(False)
        axes.set_xlabel(unit)

    caption = _capped(f"{caption} Less is faster; bars are 95% intervals.", len(pairs))
    return Plot(name, caption, draw, 0.9 + 0.24 * _lines(_names([row for row, _ in shown])))


def ratios(view: View, rows: Sequence[Row]) -> Plot:
    pairs = [(row, view.baselines[row.group]) for row in rows]
    return paired(
        view, "ratios", "Each case against its baseline.", "time over the baseline's", pairs
    )


def memory(view: View, rows: Sequence[Row]) -> Plot:
    shown = rows[:_MOST_SERIES]

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for i, (row, name) in enumerate(zip(shown, _names(shown), strict=True)):
            point = max(row.peak_bytes or 1, 1), row.median_s
            axes.plot(
                *point, style.MARKERS[i % 10], color=_colour(view, row), markersize=7, label=name
            )
        _log_axis(axes, "x", units.size)
        _log_axis(axes, "y", units.seconds)
        axes.set(xlabel="peak tensor memory of a call", ylabel="time per call")
        _legend(figure, axes)

    row = rows[0]
    caption = f"Time against memory for {row.workload} on {row.device} at batch {row.batch_size:,}."
    return Plot("memory", caption, draw, 3.2 + 0.12 * len(shown))


def phases(view: View, rows: Sequence[Row]) -> Plot:
    """Stacked phases. Where a step has them, those of a timer that does not wait lie beneath."""
    from matplotlib import ticker

    shown = rows[: _MOST_ROWS // 2]
    bars = [
        (name + (" (wrong: no wait)" if prefix else ""), row, prefix)
        for row, name in zip(shown, _names(shown), strict=True)
        for prefix in ("", "unwaited_")
        if view.timings.seconds(row, f"{prefix}forward")
    ]

    def draw(figure: Any) -> None:
        axes, left = figure.subplots(), np.zeros(len(bars))
        for phase in (*SCRIPT_PHASES, "rest"):
            widths = np.array(
                [view.timings.median(row, prefix + phase) or 0 for _, row, prefix in bars]
            )
            if widths.any():
                name = "next wait, as in loss.item()" if phase == "rest" else phase
                drawn = axes.barh(
                    range(len(bars)),
                    widths,
                    0.7,
                    left,
                    color=style.PHASE_COLOURS[phase],
                    label=name,
                )
                for patch, (_, _, prefix) in zip(drawn, bars, strict=True):
                    patch.set_alpha(0.45 if prefix else 1)
                left += widths
        _rows_axis(axes, [name for name, _, _ in bars])
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4))
        axes.xaxis.set_major_formatter(lambda value, _: units.seconds(value, 2) if value else "0")
        axes.grid(True, axis="x")
        axes.set_xlabel(f"time per {_unit(view)}")
        if bars:
            _legend(figure, axes)

    caption = f"The phases of a {_unit(view)}, with a wait for the device after each."
    if any(prefix for _, _, prefix in bars):
        caption += (
            " The pale bars are the wrong way: the same phases from a timer that does not wait."
        )
    return Plot("phases", caption, draw, 1.5 + 0.27 * _lines([name for name, _, _ in bars]))


def grid(view: View, rows: Sequence[Row]) -> Plot:
    """Device and workload by layout."""
    lines = list(grouped(rows, "workload", "device").items())
    layouts = [name for name in LAYOUTS if any(row.layout == name for row in rows)]

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for y, (_, line) in enumerate(lines):
            for x, layout in enumerate(layouts):
                row = next((row for row in line if row.layout == layout), None)
                text = f"{units.seconds(row.median_s)}\n{_times(row.ratio or 1)}" if row else "–"
                axes.text(x, y, text, ha="center", va="center")
                if row and row.verdict in (Verdict.FASTER, Verdict.SLOWER):
                    strength = min(0.6, 0.12 + 0.5 * abs(math.log2(row.ratio or 1)))
                    tint = style.SKY if row.verdict == Verdict.FASTER else style.ORANGE
                    axes.barh(y, 0.96, 0.92, x - 0.48, color=tint, alpha=strength)
        _rows_axis(axes, [f"{workload} on {device}" for (workload, device), _ in lines])
        axes.set_xticks(range(len(layouts)), layouts)
        axes.set_xlim(-0.5, len(layouts) - 0.5)
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)

    caption = "Time in each layout, and its ratio to the row's baseline. "
    caption += "Blue is surely faster, and orange slower."
    return Plot("grid", caption, draw, 0.6 + 0.6 * len(lines))


def distributions(view: View, rows: Sequence[Row]) -> Plot:
    shown = rows[:_MOST_ROWS]

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for i, row in enumerate(shown):
            times = np.sort(view.timings.seconds(row))
            times = times[np.linspace(0, len(times) - 1, min(len(times), 40)).round().astype(int)]
            axes.plot(
                times / view.timings.median(row),
                [i] * len(times),
                "|",
                color=_colour(view, row),
                alpha=0.7,
            )
        _log_axis(axes, "x", _times)
        _rows_axis(axes, _names(shown))
        axes.set_xlabel("a block's time over its case's median")

    caption = "The timed blocks of each case: up to 40, evenly by rank, from fastest to slowest."
    return Plot(
        "distributions", _capped(caption, len(rows)), draw, 0.9 + 0.21 * _lines(_names(shown))
    )
