"""Results in a terminal: the table, any findings, then the answer."""

import io
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gradclock.errors import without_controls
from gradclock.report import activity, answers, findings, memory, ranks, table, units
from gradclock.report.view import View
from gradclock.results.findings import Explanation, Finding
from gradclock.results.memory import MemoryFinding
from gradclock.results.records import Run

_MOST_ROWS = 100


def _plain(text: str, style: str = "") -> Text:
    """Neither markup nor control codes in a user's text are acted on."""
    return Text(without_controls(text), style)


def _print_table(
    console: Console, columns: Sequence[table.Column], file: str = "cases.csv"
) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        grid.add_column(
            column.title, justify="right" if column.numeric else "left", overflow="fold"
        )
    for cells in list(zip(*(column.cells for column in columns), strict=True))[:_MOST_ROWS]:
        grid.add_row(*(_plain(cell.text) for cell in cells))
    console.print(grid)
    if (hidden := len(columns[0].cells) - _MOST_ROWS) > 0:
        console.print(f"... and {hidden:,} more rows in {file}")
    console.print()


def _print_texts(console: Console, texts: dict[str, list[str]], numeric: int) -> None:
    """By column, of which the first few are `numeric`."""
    columns = enumerate(texts.items())
    _print_table(
        console, [table.Column(t, list(map(table.Cell, c)), i < numeric) for i, (t, c) in columns]
    )


def _print_finding(
    console: Console, title: str, code: str, finding: Finding | MemoryFinding
) -> None:
    console.print(_plain(title, "bold"), soft_wrap=True)
    if code:
        console.print(_plain(f"     {code}"), soft_wrap=True)
    console.print(_plain(f"   {finding.evidence}\n   {finding.fix}\n"), soft_wrap=True)


def _print_explanation(console: Console, explanation: Explanation) -> None:
    if columns := ranks.columns(explanation):
        _print_table(console, columns, "findings.json")
    lines = [line for line in explanation["lines"][:6] if line.share >= 0.01]
    texts = {
        "share": [f"{line.share:.0%}" for line in lines],
        "forward": [units.seconds(line.forward_s, 2) for line in lines],
        "backward": [units.seconds(line.backward_s, 2) for line in lines],
        "calls": [f"{line.calls:,}" if line.calls else "" for line in lines],
        "line": [f"{Path(line.file).name}:{line.line}" for line in lines],
        "source": [findings.source_line(explanation, line)[:60] for line in lines],
    }
    if "trace" in explanation:
        del texts["calls"], texts["source"]
        texts["line"] = list(map(findings.place, lines))
    if lines:
        _print_texts(console, texts, numeric=list(texts).index("line"))
    for title, rows in (
        ("module", findings.costliest_layers(explanation, most=6)),
        ("operator", activity.operators(explanation, most=6)),
        ("device", activity.idle(explanation)),
        ("kind", findings.budget(explanation)),
    ):
        if rows:
            names, shares, meanings = map(list, zip(*rows, strict=True))
            texts = {"share": [f"{share:.0%}" for share in shares], title: names}
            _print_texts(console, texts | ({"what it is": meanings} if any(meanings) else {}), 1)
    for number, finding in enumerate(explanation["findings"], 1):
        title = f"{number}. {findings.heading(finding)}: {findings.cost(finding)}"
        _print_finding(console, title, findings.source_line(explanation, finding), finding)
    for dropped in explanation["dropped"]:
        console.print(
            _plain(f"Tried and dropped, {dropped['cause']}: {dropped['outcome']}"), soft_wrap=True
        )
    if "memory" in explanation:
        _print_memory(console, explanation)


def _print_memory(console: Console, explanation: Explanation) -> None:
    held = explanation["memory"]
    for title, rows in (("role", memory.roles(held)), ("held by", memory.lines(held, most=5))):
        if rows:
            names, sizes, meanings = map(list, zip(*rows, strict=True))
            texts = {"memory": [units.size(size) for size in sizes], title: names}
            _print_texts(console, texts | {"what it is": meanings}, 1)
    for number, finding in enumerate(held["findings"], 1):
        heading = f"Memory {number}. {memory.heading(finding)}"
        _print_finding(console, heading, findings.source_line(explanation, finding), finding)


def _print(console: Console, runs: Sequence[Run]) -> None:
    views = View.of(runs)
    for view in views:
        if len(views) > 1:
            console.print(_plain(f"{view.meta['name']} on {view.meta['machine']['id']}", "bold"))
        if view.rows and view.meta["kind"] != "explain":
            _print_table(console, [column for column in table.columns(view) if column.brief])
        for remark in (remarks := table.remarks(view)[:_MOST_ROWS]):
            console.print(_plain(remark), soft_wrap=True)
        if view.explanation:
            _print_explanation(console, view.explanation)
        answer = answers.answer(view)
        for number, (opening, points) in enumerate(answer.parts):
            console.print(
                _plain(("\n" if remarks or number else "") + opening, "bold"), soft_wrap=True
            )
            for point in points:
                console.print(_plain(f"- {point}"), soft_wrap=True)
        if answer.code:
            console.print(_plain("\n" + re.sub("(?m)^", "    ", answer.code)), soft_wrap=True)


def show(runs: Sequence[Run], out: Path | None) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 200)
    _print(console, runs)
    if out:
        report = out / "report.html"
        console.print(_plain(f"\nResults: {report if report.exists() else out}"), soft_wrap=True)


def _captured(write: Callable[[Console], None]) -> str:
    text = io.StringIO()
    write(Console(file=text, width=200, highlight=False, force_jupyter=False))
    return text.getvalue()


def as_text(runs: Sequence[Run]) -> str:
    return _captured(lambda console: _print(console, runs))


def explanation_as_text(explanation: Explanation) -> str:
    return _captured(lambda console: _print_explanation(console, explanation))
