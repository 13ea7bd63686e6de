"""A worker's sign of life between two calls, so that `timeout=` bounds each call on its own."""

from collections.abc import Callable

listeners: list[Callable[[bool], None]] = []


def beat(compiling: bool = False) -> None:
    for listener in listeners:
        listener(compiling)
