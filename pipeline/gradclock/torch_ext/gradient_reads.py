"""Seeing who looks at a tensor's `.grad`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradclock.torch_ext.patching import replaced

_TORCHS_INSIDES = tuple(os.path.join(torch.__path__[0], name) for name in ("_", "fx"))


@contextmanager
def gradient_reads(note: Callable[[Tensor, Tensor], None]) -> Iterator[None]:
    """Tell of each tensor whose `.grad` is looked at, for more than to clear it."""
    plain: Any = torch.Tensor.grad

    def read(tensor: Tensor) -> Tensor | None:
        gradient, reader = plain.__get__(tensor), sys._getframe(1).f_code
        is_compiler = reader.co_filename.startswith(_TORCHS_INSIDES)
        if not (gradient is None or is_compiler or reader.co_name in ("zero_grad", "_apply")):
            note(tensor, gradient)
        return gradient

    with replaced(Tensor, "grad", property(read, plain.__set__, plain.__delete__)):
        yield
