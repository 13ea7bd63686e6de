"""A loop's clipping. A limit that no gradient reaches during the check leaves no other trace."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from gradclock.runner.sandbox.redirect import replace_everywhere
from gradclock.runner.training.messages import Clipping
from gradclock.torch_ext import private


class Clips:
    """Its hooks stay for the rest of the process. `note_limit` is told of each call's limit."""

    def __init__(self, note_limit: Callable[[str, float], object]) -> None:
        self.note_limit = note_limit
        self.called, self.acted = set[str](), set[str]()
        self.reads_gradients = self._is_clipping = False
        self.sizes: dict[str, float] = {}  # the largest that each has found in this update
        plain_norm, plain_value = nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_

        def by_norm(parameters: Any, max_norm: float, *more: Any, **named: Any) -> Tensor:
            with self._clipping():
                found = plain_norm(parameters, max_norm, *more, **named)
            self._note("clip_grad_norm_", "max_norm", max_norm, float(private.local_part(found)))
            return found

        def by_value(parameters: Any, clip_value: float, *more: Any, **named: Any) -> None:
            tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            with self._clipping():
                size = max((_largest(t.grad) for t in tensors if t.grad is not None), default=0)
                plain_value(tensors, clip_value, *more, **named)
            self._note("clip_grad_value_", "clip_value", clip_value, size)

        replace_everywhere({plain_norm: by_norm, plain_value: by_value})

    @contextmanager
    def _clipping(self) -> Iterator[None]:
        self._is_clipping = True
        try:
            yield
        finally:
            self._is_clipping = False

    def _note(self, function: str, argument: str, limit: float, size: float) -> None:
        if math.isinf(limit):  # it only measures
            return
        self.note_limit(f"the {argument} of {function}", limit)
        self.called.add(function)
        self.sizes[function] = max(size, self.sizes.get(function, 0))
        if size > limit:
            self.acted.add(function)

    def note_read(self) -> None:
        """Of a gradient, by the loop, which may clip it by hand."""
        self.reads_gradients |= not self._is_clipping

    @property
    def seen(self) -> Clipping:
        return Clipping(frozenset(self.called), frozenset(self.acted), self.reads_gradients)


def _largest(gradient: Tensor) -> float:
    values = private.local_part(gradient).detach()
    return float(values.abs().max()) if values.numel() else 0.0
