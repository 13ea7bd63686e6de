"""Reads of single tensor elements from Python, which stall a GPU and crawl on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradclock.torch_ext import private
from gradclock.torch_ext.frames import Line, calling_line, shown

READ = "_local_scalar_dense"  # behind item(), float(), int() and `if tensor:`


class ScalarReadError(RuntimeError):
    """An element was read inside `forbid_scalar_reads`."""


class CountReads(private.OperatorMode):
    count = 0

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        self.count += name == READ
        return op(*args, **kwargs)


class _Forbid(private.OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.made_at: dict[int, Line | None] = {}  # an autograd node's number -> its forward line

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        node = private.running_node()
        if name == READ:
            message = f"A tensor element was read at {_text(calling_line())}"
            if node is not None:
                forward = self.made_at.get(private.sequence_number(node))
                message += f", in the backward of {_text(forward)} ({node.name()})"
            raise ScalarReadError(f"{message}. Compute on whole tensors instead.")
        number = private.next_sequence_number() - 1
        if node is None and number not in self.made_at:
            self.made_at[number] = calling_line(outside_functions=True)
        return op(*args, **kwargs)


def _text(line: Line | None) -> str:
    return f"{shown(line[0])}:{line[1]}" if line else "a line outside this block or inside torch"


@contextmanager
def forbid_scalar_reads() -> Iterator[None]:
    """Raise `ScalarReadError` at `item()`, `float(tensor)` or `if tensor:`, in backward too.

    >>> with gradclock.forbid_scalar_reads():
    ...     model(inputs).sum().backward()
    """
    with _Forbid():
        yield
