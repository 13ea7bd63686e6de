"""Group normalisation of channels-last images, whose kernel takes the variance from squares.

That loses digits where a group's mean is large beside its spread, as on a nearly white page.
"""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gradclock.torch_ext.layouts import image_format
from gradclock.torch_ext.patching import around
from gradclock.torch_ext.private import is_tracing, is_transformed, without_modes

_MOST_OFFSET = 4  # standard deviations


def _group_norm(plain: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    layout = image_format(x)
    is_usual = len(args) > 3 and x.numel() and not (is_tracing() or is_transformed(x))
    if not (is_usual and layout and x.is_contiguous(memory_format=layout)):
        return plain(x, *args, **kwargs)
    groups, weight, bias, eps = args[:4]
    sizes = len(x), x.shape[1], math.prod(x.shape[2:])
    for form in (layout, torch.contiguous_format):
        given = x.contiguous(memory_format=form)
        result, mean, scale = torch.native_group_norm(given, weight, bias, *sizes, groups, eps)
        with without_modes(), torch.no_grad():
            if (mean * scale).abs().max() <= _MOST_OFFSET:
                break
    return result.contiguous(memory_format=layout)


def precise_group_norm() -> AbstractContextManager[Any]:
    """Within it, such a normalisation is done again in the usual layout."""
    return around(torch, "group_norm", _group_norm)
