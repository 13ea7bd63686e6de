"""A backward pass for cuDNN's recurrent layers in eval mode, where they have none."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from gradclock.torch_ext import batch, private
from gradclock.torch_ext.patching import around


def is_on_cudnn(layer: nn.RNNBase) -> bool:
    weight = next(layer.parameters(), None)
    return weight is not None and torch.backends.cudnn.is_acceptable(weight)


def _in_train_mode(kernel: Any, *args: Any) -> Any:
    """Train mode without dropout gives the same result, and keeps what backward needs."""
    at = 5 if isinstance(args[3], bool) else 6  # of `dropout` and `train`: later if packed
    is_tracked = torch.is_grad_enabled() and any(t.requires_grad for t in batch.tensors(args))
    if is_tracked and not args[at + 1]:
        args = *args[:at], 0.0, True, *args[at + 2 :]
    return kernel(*args)


@contextmanager
def differentiable_in_eval() -> Iterator[None]:
    """For a forward pass. No layer is changed, and no other operator is slowed."""
    with ExitStack() as stack:
        for holder, name in private.recurrent_kernels():
            stack.enter_context(around(holder, name, _in_train_mode))
        yield
