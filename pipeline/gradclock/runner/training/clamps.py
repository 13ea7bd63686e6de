"""The bounds of a loop's clamps. One that no value reaches in the check leaves no other trace."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradclock.runner.training import limits
from gradclock.runner.training.messages import Bounds
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import PACKAGE

_SIDES = {"clamp": ("min", "max"), "clamp_min": ("min",), "clamp_max": ("max",)}
_LEAST_SHARE = 0.25  # of the updates. A rarer clamp without a gradient serves a log or a picture.


@dataclass
class _Bound:
    """One side of a clamp in the user's code."""

    updates: set[int] = field(default_factory=set)  # in which it ran
    outcomes: set[bool] = field(default_factory=set)  # whether a value was beyond it
    has_gradient: bool = False


def _calling_code() -> str:
    """Of the user's clamp that has called this kernel, or nothing if a library has."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(str(PACKAGE)):
        frame = frame.f_back
    return limits.clamps_by_line.get((frame.f_code.co_filename, frame.f_lineno), "")


def _described(side: str, bound: Tensor | float) -> str:
    if isinstance(bound, Tensor) and bound.numel() != 1:
        return f"the {side}"
    return f"the {side} of {float(bound):.6g}"


class Clamps:
    """Wraps torch's kernels, for the rest of this process. `updates` gives their count so far."""

    def __init__(self, updates: Callable[[], int]) -> None:
        self.updates = updates
        self.applied: set[str] = set()
        self.own = defaultdict[tuple[str, str], _Bound](_Bound)  # by description and code
        self.libraries = [
            private.wrap_kernel(f"{name}{in_place}{overload}", partial(self._clamp, sides))
            for name, sides in _SIDES.items()
            for in_place in ("", "_")
            for overload in ("", ".Tensor")
        ]

    def _clamp(self, sides: tuple[str, ...], clamp: Any, tensor: Tensor, *bounds: Any) -> Tensor:
        if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.numel() and not tensor.is_meta:
            for side, bound in zip(sides, bounds, strict=False):
                if bound is not None:
                    self._note(side, bound, tensor)
        return clamp(tensor, *bounds)

    def _note(self, side: str, bound: Any, tensor: Tensor) -> None:
        self.applied.add(described := _described(side, bound))
        if not (code := _calling_code()) or len((own := self.own[described, code]).outcomes) > 1:
            return
        beyond = tensor < bound if side == "min" else tensor > bound
        own.outcomes |= {bool(beyond.any()), bool(beyond.all())}
        own.updates.add(self.updates())
        own.has_gradient |= tensor.requires_grad

    @property
    def seen(self) -> Bounds:
        least = max(2, _LEAST_SHARE * self.updates())
        idle = [
            key
            for key, own in self.own.items()
            if len(own.outcomes) == 1 and (own.has_gradient or len(own.updates) >= least)
        ]
        written = limits.clamps_by_line.values()
        return Bounds(frozenset(self.applied), frozenset(idle), frozenset(written))
