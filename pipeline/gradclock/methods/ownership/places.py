"""Where in a model an operator runs."""

import sys
from types import FrameType
from typing import NamedTuple

from torch import nn

from gradclock.torch_ext.frames import rank, shown

_RELAYS = {"__torch_dispatch__", "__torch_function__", "guarded"}


class Site(NamedTuple):
    """An operator, and the line that called it."""

    operator: str
    file: str
    line: int
    on_values: bool  # whether a sample's floating-point numbers go in

    @classmethod
    def here(cls, operator: str, on_values: bool = True, depth: int = 2) -> "Site":
        """The call lies `depth` frames up, or beyond the frames there that only relay it."""
        frame = sys._getframe(depth)
        while frame.f_code.co_name in _RELAYS and frame.f_back:
            frame = frame.f_back
        return cls(operator, frame.f_code.co_filename, frame.f_lineno, on_values)


class Place(NamedTuple):
    at: str  # the innermost line that is not torch's, as " at file:number"
    layer: nn.Module | None

    @classmethod
    def here(cls, top: FrameType | None) -> "Place":
        """Among the calls that `top` has made."""
        frame: FrameType | None = sys._getframe(1)
        at, layer = "", None
        while top and frame and frame is not top and not (at and layer is not None):
            code = frame.f_code
            if not at and rank(code.co_filename):
                at = f" at {shown(code.co_filename)}:{frame.f_lineno}"
            if layer is None and code.co_name == "forward" and code.co_argcount:
                found = frame.f_locals.get(code.co_varnames[0])
                layer = found if isinstance(found, nn.Module) else None
            frame = frame.f_back
        return cls(at, layer)
