"""Checking in float32, since a shorter type's rounding would hide a small mistake."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from gradclock.devices import Device
from gradclock.torch_ext import private, switches
from gradclock.torch_ext.graphs import nodes_behind
from gradclock.torch_ext.patching import around

FLOAT32 = torch.finfo(torch.float32).eps
_BATCH_NORM = "native_batch_norm", "native_batch_norm_backward"


def _in_the_usual_layout(kernel: Any, *args: Any) -> Any:
    """On a CPU, BatchNorm's long sums over `channels_last` round a thousand times as much."""
    *_, batch = filter(_is_batch, args)  # in backward, its gradient comes before it
    if type(batch) is not Tensor or not batch.is_cpu or not _is_channels_last(batch):
        return kernel(*args)
    result, *others = kernel(*(arg.contiguous() if _is_batch(arg) else arg for arg in args))
    if result is not None:
        result = torch.empty_like(batch).copy_(result)
    return result, *others


def _is_batch(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.ndim > 1


def _is_channels_last(batch: Tensor) -> bool:
    return batch.ndim > 3 and batch.movedim(1, -1).is_contiguous() and not batch.is_contiguous()


class Precision:
    """Turns TF32 off, and autocast too unless it must stay. `asked` is what the script wanted."""

    def __init__(self, stack: ExitStack, keeps_autocast: bool) -> None:
        self.keeps_autocast = keeps_autocast
        self.asked: set[str] = set()
        self.rounding = FLOAT32  # of the coarsest type that has run
        stack.enter_context(around(torch.autocast, "__enter__", self._enter_autocast))
        self.libraries = [private.wrap_kernel(name, _in_the_usual_layout) for name in _BATCH_NORM]
        if not keeps_autocast:
            # A GPU's fused attention draws its own dropout, where the plain one takes our stand-in.
            torch.backends.cuda.enable_mem_efficient_sdp(False)
            torch.backends.cuda.enable_cudnn_sdp(False)

    def _enter_autocast(self, plain: Any, context: torch.autocast) -> Any:
        is_enabled = private.autocast_switch(context, None if self.keeps_autocast else False)
        if is_enabled and torch.is_grad_enabled():
            self.asked.add(f"autocast to {context.fast_dtype}".replace("torch.", ""))
        return plain(context)

    def turn_tf32_off(self, device: Device) -> None:
        now = switches.precisions()
        full = switches.in_full(now, device.backends)
        if device.has_tf32:
            self.asked |= {f"TF32 in {name}" for name in now if now[name] != full[name]}
        if full != now:
            switches.set_precisions(full)

    def note_types(self, roots: Iterable[Tensor]) -> None:
        """Look at the type of every result that these were computed from."""
        for node in nodes_behind(*roots):
            for kind in {output.dtype for output in private.outputs_of(node)}:
                if kind.is_floating_point:
                    self.rounding = max(self.rounding, torch.finfo(kind).eps)
