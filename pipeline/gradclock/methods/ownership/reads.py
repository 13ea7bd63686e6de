"""Noticing what Python does with a tensor without running an operator in this thread."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Queue
from typing import Any

from torch import Tensor

from gradclock.torch_ext.frames import rank

MEMORY = ("numpy",)
VALUES = "tolist", "data_ptr", "__dlpack__", "__float__", "__int__", "__index__"
SIZES = "size", "numel", "nelement", "__len__", "__iter__", "shape"
GRAPH = ("grad_fn",)
_WAITS = (threading.Thread, "join"), (threading.Event, "wait"), (Future, "result"), (Queue, "get")
_ABSENT = object()


class Reads:
    """Wraps methods of all tensors, until `undo`. That costs the other calls nothing."""

    def __init__(self) -> None:
        self.before: dict[tuple[type, str], Any] = {}

    def report(self, names: tuple[str, ...], notice: Callable[[Tensor, Any], None]) -> None:
        """`notice` gets the tensor, and what was read. Torch's own reads count only of values."""
        for name in (name for name in names if (Tensor, name) not in self.before):
            self._set(
                Tensor, name, _wrapped(getattr(Tensor, name), notice, name in VALUES + MEMORY)
            )

    def report_threads(self, notice: Callable[[], None]) -> None:
        """`notice` is called when this thread waits for another's work."""
        for kind, name in _WAITS:
            self._set(kind, name, _announced(getattr(kind, name), notice))

    def wrap_hooks(self, wrap: Callable[[Tensor, Any], Any]) -> None:
        """A hook on a tensor's gradient gives way to `wrap(tensor, hook)`."""
        register = Tensor.register_hook
        self._set(Tensor, "register_hook", lambda t, hook: register(t, wrap(t, hook)))

    def _set(self, kind: type, name: str, method: Any) -> None:
        self.before[kind, name] = vars(kind).get(name, _ABSENT)
        setattr(kind, name, method)

    def undo(self) -> None:
        while self.before:
            (kind, name), method = self.before.popitem()
            delattr(kind, name) if method is _ABSENT else setattr(kind, name, method)


def _announced(method: Any, notice: Callable[[], None]) -> Any:
    thread = threading.get_ident()

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            notice()
        return method(*args, **kwargs)

    return guarded


def _wrapped(method: Any, notice: Callable[[Tensor, Any], None], is_value: bool) -> Any:
    read = method if callable(method) else method.__get__

    def guarded(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        value = read(tensor, *args, **kwargs)
        if is_value or rank(sys._getframe(1).f_code.co_filename):
            notice(tensor, value)
        return value

    return guarded if callable(method) else property(guarded)
