"""Progress, on standard error or in a notebook. It redraws only between workers."""

import html
import sys
import time
from collections.abc import Sequence
from importlib import import_module

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from gradclock.errors import counted
from gradclock.runner.cases import Comparison, Sampling

_COMPILING = 20  # a compiled case takes about as long as this many others


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _weight(comparison: Comparison) -> int:
    return 1 + sum(_COMPILING if e.method.compiles else 1 for e in comparison.cases if not e.skip)


class _Lines:
    """For a log: a line for each comparison."""

    def show(self, text: str, share: float, left: str, is_new: bool) -> None:
        if is_new:
            say(", ".join(filter(None, (text, left))))

    def close(self) -> None:
        pass


class _InTerminal(_Lines):
    def __init__(self, console: Console) -> None:
        text = TextColumn("{task.description}", markup=False)
        columns = text, BarColumn(), TextColumn("{task.fields[left]}")
        self.bar = Bar(*columns, console=console, auto_refresh=False, transient=True)
        self.task = self.bar.add_task("", total=1, left="")
        self.bar.start()

    def show(self, text: str, share: float, left: str, is_new: bool) -> None:
        self.bar.update(self.task, description=text, completed=share, left=left, refresh=True)

    def close(self) -> None:
        self.bar.stop()


class _InNotebook(_Lines):
    """Plain HTML, which needs no widgets."""

    def __init__(self) -> None:
        self.handle = import_module("IPython.display").display({}, raw=True, display_id=True)

    def show(self, text: str, share: float, left: str, is_new: bool) -> None:
        page = f'<progress value="{share:.3f}"></progress> {html.escape(text)} {left}'
        self.handle.update({"text/html": page, "text/plain": f"{text} {share:.0%}"}, raw=True)

    def close(self) -> None:
        self.handle.update({"text/plain": ""}, raw=True)


class Progress:
    def __init__(self, name: str, todo: Sequence[Comparison], sampling: Sampling) -> None:
        self.name, self.workers, self.count = name, sampling.workers, len(todo)
        self.total, self.text = sum(map(_weight, todo)), name
        self.started, self.begun, self.goal = time.monotonic(), 0, 0
        self.done = self.stride = 0.0

    def __enter__(self) -> "Progress":
        console = Console(stderr=True)
        if console.is_jupyter:
            self.display: _Lines = _InNotebook()
        else:
            self.display = _InTerminal(console) if console.is_terminal else _Lines()
        return self

    def __exit__(self, *_: object) -> None:
        self.display.close()

    def _left(self) -> str:
        if not self.done:
            return ""
        left = round((time.monotonic() - self.started) * (self.total / self.done - 1))
        return f"about {left // 60}:{left % 60:02} left"

    def begin(self, comparison: Comparison) -> None:
        self.begun, self.done = self.begun + 1, self.goal
        self.goal += _weight(comparison)
        self.stride = _weight(comparison) / self.workers
        cases = counted(len(comparison.cases), "case")
        self.text = f"{self.name} {self.begun}/{self.count}: {cases}"
        self.display.show(self.text, self.done / self.total, self._left(), is_new=True)

    def step(self) -> None:
        self.done = min(self.goal, self.done + self.stride)
        self.display.show(self.text, self.done / self.total, self._left(), is_new=False)
