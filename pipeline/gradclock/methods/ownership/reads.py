"""Noticing what Python learns of a tensor without running an operator, or hooks onto it."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradclock.workloads.frames import rank

VALUES = "tolist", "numpy", "data_ptr", "__dlpack__", "__float__", "__int__", "__index__"
SIZES = "size", "numel", "nelement", "__len__", "__iter__", "shape"
_ABSENT = object()


class Reads:
    """Wraps methods of all tensors, until `undo`. That costs the other calls nothing."""

    def __init__(self) -> None:
        self.before: dict[str, Any] = {}

    def report(self, names: tuple[str, ...], notice: Callable[[Tensor, Any], None]) -> None:
        """`notice` gets the tensor, and what was read. Torch's own looks at sizes are left out."""
        for name in (name for name in names if name not in self.before):
            self._set(name, _wrapped(getattr(Tensor, name), notice, name in SIZES))

    def wrap_hooks(self, wrap: Callable[[Tensor, Any], Any]) -> None:
        """A hook on a tensor's gradient gives way to `wrap(tensor, hook)`."""
        register = Tensor.register_hook
        self._set("register_hook", lambda tensor, hook: register(tensor, wrap(tensor, hook)))

    def _set(self, name: str, method: Any) -> None:
        self.before[name] = vars(Tensor).get(name, _ABSENT)
        setattr(Tensor, name, method)

    def undo(self) -> None:
        while self.before:
            name, method = self.before.popitem()
            delattr(Tensor, name) if method is _ABSENT else setattr(Tensor, name, method)


def _wrapped(method: Any, notice: Callable[[Tensor, Any], None], is_size: bool) -> Any:
    read = method if callable(method) else method.__get__

    def guarded(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        value = read(tensor, *args, **kwargs)
        if not is_size or rank(sys._getframe(1).f_code.co_filename):
            notice(tensor, value)
        return value

    return guarded if callable(method) else property(guarded)
