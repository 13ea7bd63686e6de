"""Per-sample weight gradients of Conv1d, Conv2d and Conv3d."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gradclock.torch_private import is_tracing

_CACHE_BYTES = 1 << 20  # a few samples at a time stay in the processor's cache


def _padded(layer: Any, x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The input with any unusual padding applied, and the zeros still to add on each side."""
    if layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
        return x, layer.padding
    spans = [d * (k - 1) for d, k in zip(layer.dilation, layer.kernel_size, strict=True)]
    if isinstance(layer.padding, str):
        totals = spans if layer.padding == "same" else [0] * len(spans)
    else:
        totals = [2 * side for side in layer.padding]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    return F.pad(x, sides, mode), (0,) * len(spans)


def _as_groups(tensor: Tensor, channels_last: bool) -> Tensor:
    """(B, C, ...) as one sample of B x C channels."""
    if channels_last:
        return tensor.movedim((0, 1), (-2, -1)).flatten(-2).contiguous()[None].movedim(-1, 1)
    return tensor.flatten(0, 1)[None]


def _grouped(layer: Any, x: Tensor, g: Tensor, padding: tuple[int, ...], last: bool) -> Tensor:
    """One weight-gradient convolution, in which each sample is a group of its own."""
    size, shape = len(x), layer.weight.shape
    like = x.new_empty(1).expand(size * shape[0], *shape[1:])
    gradient = torch.ops.aten.convolution_backward(
        _as_groups(g, last), _as_groups(x, last), like, None, layer.stride, padding,
        layer.dilation, False, [0], size * layer.groups, (False, True, False),
    )[1]  # fmt: skip
    return gradient.unflatten(0, (size, shape[0]))


def _patches(layer: Any, x: Tensor, padding: tuple[int, ...]) -> Tensor:
    """Shape (B x groups, positions, a group's channels x kernel)."""
    rank = len(padding)
    if any(padding):
        x = F.pad(x, [side for side in reversed(padding) for _ in range(2)])
    for axis in range(rank):
        step = layer.dilation[axis]
        span = step * (layer.kernel_size[axis] - 1) + 1
        x = x.unfold(2 + axis, span, layer.stride[axis])[..., ::step]
    x = x.unflatten(1, (layer.groups, -1)).movedim(2, 2 + rank)
    return x.reshape(len(x) * layer.groups, -1, layer.weight[0].numel())


def _outputs(layer: Any, g: Tensor) -> Tensor:
    """Shape (B x groups, a group's output channels, positions)."""
    return g.reshape(len(g) * layer.groups, layer.out_channels // layer.groups, -1)


def weight(layer: Any, x: Tensor, g: Tensor, out: Tensor | None) -> Tensor:
    x, padding = _padded(layer, x)
    if not x.is_cpu:
        return _grouped(layer, x, g, padding, last=False)
    if x.dtype != torch.float32 or math.prod(layer.kernel_size) == 1:  # no fast grouped kernel
        product = _outputs(layer, g) @ _patches(layer, x, padding)
        return product.view(len(x), *layer.weight.shape)
    # oneDNN's channels-first kernel works in blocks of 16 channels, and is slow on other counts.
    rows, columns = layer.out_channels // layer.groups, layer.in_channels // layer.groups
    last = bool(rows % 16 or columns % 16) and len(padding) > 1
    if is_tracing():
        return _grouped(layer, x, g, padding, last)
    out = x.new_empty(len(x), *layer.weight.shape) if out is None else out
    step = max(4, _CACHE_BYTES // (x[0].nbytes + g[0].nbytes + layer.weight.nbytes))
    for xs, gs, outs in zip(x.split(step), g.split(step), out.split(step), strict=True):
        outs.copy_(_grouped(layer, xs, gs, padding, last))
    return out


def ghost(layer: Any, x: Tensor, g: Tensor) -> Tensor | None:
    positions = math.prod(g.shape[2:])
    rows, columns = layer.out_channels // layer.groups, layer.weight[0].numel()
    if 2 * positions * (rows + columns) >= rows * columns:
        return None
    patches, outputs = _patches(layer, *_padded(layer, x)), _outputs(layer, g)
    return (patches @ patches.mT).mul_(outputs.mT @ outputs).view(len(x), -1).sum(1)
