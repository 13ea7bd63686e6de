"""Progress on standard error. It redraws only between workers, so that it never disturbs a turn."""

import sys
import time
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar

from gradclock.core.cases import Comparison, Sampling

_COMPILING = 20  # a compiled case takes about as long as this many others


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _weight(comparison: Comparison) -> int:
    return 1 + sum(_COMPILING if e.method.compiles else 1 for e in comparison.cases if not e.skip)


class Progress:
    def __init__(self, name: str, todo: Sequence[Comparison], sampling: Sampling) -> None:
        self.name, self.workers, self.count = name, sampling.workers, len(todo)
        self.total = sum(map(_weight, todo))
        self.started, self.begun, self.goal = time.monotonic(), 0, 0
        self.done = self.stride = 0.0
        console = Console(stderr=True, force_jupyter=False)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[left]}"),
        )
        self.bar = Bar(
            *columns,
            console=console,
            auto_refresh=False,
            transient=True,
            disable=not console.is_terminal,
        )
        self.task = self.bar.add_task(name, total=self.total, left="")

    def __enter__(self) -> "Progress":
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def _left(self) -> str:
        if not self.done:
            return ""
        left = round((time.monotonic() - self.started) * (self.total / self.done - 1))
        return f"about {left // 60}:{left % 60:02} left"

    def begin(self, comparison: Comparison) -> None:
        self.begun, self.done = self.begun + 1, self.goal
        self.goal += _weight(comparison)
        self.stride = _weight(comparison) / self.workers
        text = f"{self.name} {self.begun}/{self.count}"
        self.bar.update(self.task, description=text, completed=self.done, refresh=True)
        if self.bar.disable:
            cases = f"{len(comparison.cases)} case{'s' * (len(comparison.cases) > 1)}"
            say(", ".join(filter(None, (f"{text}: {cases}", self._left()))))

    def step(self) -> None:
        self.done = min(self.goal, self.done + self.stride)
        self.bar.update(self.task, completed=self.done, left=self._left(), refresh=True)
