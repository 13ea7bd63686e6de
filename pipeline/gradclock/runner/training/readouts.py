"""What a script takes out of its tensors after its last update, to print it or to save it.

An edit that trains alike may still change a last test, which can run its line in another way.
"""

import linecache
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradclock.runner.training.state import Values, has_values, values_of
from gradclock.torch_ext import batch
from gradclock.torch_ext.frames import HIDDEN, USER, rank_of
from gradclock.torch_ext.patching import around

_READING = "item", "tolist", "numpy", "__float__", "__repr__"
_MOST, _SAMPLED = 500, 256  # tensors for each line, and elements of each


def _users_code() -> str:
    """The line that made this call, unless a library did."""
    frame: FrameType | None = sys._getframe(1)
    while frame and rank_of(frame) == HIDDEN:
        frame = frame.f_back
    if not frame or rank_of(frame) != USER:
        return ""
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


class Readouts:
    """Its hooks stay until `stack` closes. They note a call only while `is_wanted`."""

    def __init__(self, stack: ExitStack, is_wanted: Callable[[], bool]) -> None:
        self.found = defaultdict[str, list[Values]](list)
        self.is_wanted, self.is_inside = is_wanted, False
        for name in _READING:
            stack.enter_context(around(Tensor, name, self._read))
        stack.enter_context(around(torch, "save", self._read))

    def _read(self, plain: Any, *given: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or self.is_inside or not self.is_wanted():
            return plain(*given, **named)
        self.is_inside = True  # as one way of reading may use another
        try:
            if (code := _users_code()) and len(self.found[code]) < _MOST:
                tensors = filter(has_values, batch.tensors(given[:1]))
                self.found[code] += [values_of(each, _SAMPLED) for each in tensors]
            return plain(*given, **named)
        finally:
            self.is_inside = False

    def by_code(self) -> dict[str, Values]:
        """Since `found` was last cleared. A line goes by its code, as an edit moves lines."""
        return {code: np.concatenate([[], *some]) for code, some in self.found.items()}
