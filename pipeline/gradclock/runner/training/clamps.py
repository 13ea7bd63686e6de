"""The bounds of a loop's clamps. One that no value reaches in the check leaves no other trace."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradclock.runner.training import limits
from gradclock.runner.training.messages import Bounds, IdleBound
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import PACKAGE

_SIDES = {"clamp": ("min", "max"), "clamp_min": ("min",), "clamp_max": ("max",)}
_LASTING = re.compile(r"_\(|\.(data|grad)\b")  # in a clamp's code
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


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta and tensor.numel() > 0
    )


def _is_fixed(bound: Tensor) -> bool:
    return bound.numel() == 1 and not bound.requires_grad


class Clamps:
    """Wraps torch's kernels, for the rest of this process. `updates` gives their count so far."""

    def __init__(self, updates: Callable[[], int]) -> None:
        self.updates = updates
        self.applied = Counter[str]()
        self.own = defaultdict[tuple[str, str], _Bound](_Bound)  # by description and code
        self.libraries = [
            private.wrap_kernel(f"{name}{in_place}{overload}", partial(self._clamp, sides))
            for name, sides in _SIDES.items()
            for in_place in ("", "_")
            for overload in ("", ".Tensor")
        ]
        both = partial(self._clamp, _SIDES["clamp"])
        self.libraries += [private.wrap_kernel(name, both) for name in ("hardtanh", "hardtanh_")]
        for name, side in (("minimum", "max"), ("maximum", "min")):
            self.libraries.append(private.wrap_kernel(name, partial(self._extreme, side)))

    def _extreme(self, side: str, extreme: Any, first: Tensor, second: Tensor) -> Tensor:
        """The smaller or the larger of two is a clamp if one is a fixed number."""
        for tensor, bound in ((first, second), (second, first)):
            if _is_plain(tensor) and _is_plain(bound) and _is_fixed(bound):
                self._note(side, bound, tensor)
                break
        return extreme(first, second)

    def _clamp(self, sides: tuple[str, ...], clamp: Any, tensor: Tensor, *bounds: Any) -> Tensor:
        if _is_plain(tensor):
            for side, bound in zip(sides, bounds, strict=False):
                if bound is not None:
                    self._note(side, bound, tensor)
        return clamp(tensor, *bounds)

    def _note(self, side: str, bound: Any, tensor: Tensor) -> None:
        self.applied[described := _described(side, bound)] += tensor.numel()
        if not (code := _calling_code()) or len((own := self.own[described, code]).outcomes) > 1:
            return
        beyond = tensor < bound if side == "min" else tensor > bound
        own.outcomes |= {bool(beyond.any()), bool(beyond.all())}
        own.updates.add(self.updates())
        own.has_gradient |= tensor.requires_grad

    def seen(self, may_miss_some: bool) -> Bounds:
        least = max(2, _LEAST_SHARE * self.updates())
        idle = [
            IdleBound(bound, code, bool(_LASTING.search(code)))
            for (bound, code), own in self.own.items()
            if len(own.outcomes) == 1 and (own.has_gradient or len(own.updates) >= least)
        ]
        written = frozenset(limits.clamps_by_line.values())
        unseen = written - {code for _, code in self.own} if may_miss_some else frozenset()
        return Bounds(dict(self.applied), frozenset(idle), written, unseen)
