"""Per-sample weight gradients of a convolution of any rank, grouped or transposed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gradclock.methods.layerwise.shares import Dense, FactoredGradient, Grams, Outer, scaled, wide
from gradclock.torch_ext.private import is_tracing

_CACHE_BYTES = 1 << 20  # a few samples at a time stay in the processor's cache


def _as_groups(tensor: Tensor, channels_last: bool) -> Tensor:
    """(B, N, C, ...) as N images of B x C channels."""
    if channels_last:
        return tensor.movedim((0, 2), (-2, -1)).flatten(-2).contiguous().movedim(-1, 1)
    return tensor.transpose(0, 1).flatten(1, 2)


@dataclass
class Convolved(FactoredGradient):
    """`x` and the output's gradient `g`, each of shape (B, a sample's images, channels, ...)."""

    x: Tensor
    g: Tensor
    shape: tuple[int, ...]  # the weight's
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def _weight_gradient(self, x: Tensor, g: Tensor, copies: int) -> Tensor:
        like = x.new_empty(1).expand(copies * self.shape[0], *self.shape[1:])
        return torch.ops.aten.convolution_backward(
            g, x, like, None, self.stride, self.padding, self.dilation, self.transposed,
            self.output_padding, copies * self.groups, (False, True, False),
        )[1]  # fmt: skip

    def _grouped(self, x: Tensor, g: Tensor, last: bool) -> Tensor:
        """One convolution, in which each sample is a group of its own."""
        found = self._weight_gradient(_as_groups(x, last), _as_groups(g, last), len(x))
        return found.unflatten(0, (len(x), -1))

    def _product(self, in_order: bool) -> Outer:
        """As matrices, for each group of each sample. Channels-last patches are quicker to copy."""
        image, spots = (self.g, self.x) if self.transposed else (self.x, self.g)
        image, spots = (t.unflatten(2, (self.groups, -1)).transpose(1, 2) for t in (image, spots))
        image, spots, rank = image.movedim(3, -1), spots.movedim(3, -1), len(self.padding)
        if any(self.padding):
            image = F.pad(image, [0, 0, *(side for side in self.padding[::-1] for _ in range(2))])
        for axis, width in enumerate(self.shape[2:]):
            step = self.dilation[axis]
            image = image.unfold(3 + axis, step * (width - 1) + 1, self.stride[axis])[..., ::step]
            image = image.narrow(3 + axis, 0, spots.shape[3 + axis])
        image, count = image if in_order else image.movedim(3 + rank, -1), len(image) * self.groups
        return Outer(
            spots.reshape(count, -1, spots.shape[-1]),
            image.reshape(count, -1, math.prod(self.shape[1:])),
        )

    def dense(self, out: Tensor | None = None) -> Tensor:
        x, g, kernel = wide(self.x), wide(self.g), math.prod(self.shape[2:])
        if not x.is_cpu:
            return self._grouped(x, g, last=False)
        if x.dtype != torch.float32 or kernel == 1 or self._has_few_spots():  # no faster grouped
            return self._product(in_order=True).dense(out).view(len(x), *self.shape)
        # oneDNN's channels-first kernel works in blocks of 16 channels, and is slow on others.
        last = bool(self.shape[0] // self.groups % 16 or self.shape[1] % 16) and len(self.shape) > 3
        if is_tracing():
            return self._grouped(x, g, last)
        out = x.new_empty(len(x), *self.shape) if out is None else out.view(len(x), *self.shape)
        step = max(4, _CACHE_BYTES // (x[0].nbytes + g[0].nbytes + out[0].nbytes))
        for xs, gs, outs in zip(x.split(step), g.split(step), out.split(step), strict=True):
            outs.copy_(self._grouped(xs, gs, last))
        return out

    def weighted(self, weights: Tensor) -> Tensor:
        return self._weight_gradient(
            wide(self.x).flatten(0, 1), scaled(self.g, weights).flatten(0, 1), 1
        )

    def squares(self, grams: Grams | None = None) -> Tensor:
        return self._product(in_order=False).squares(grams).view(len(self.x), -1).sum(1)

    def _has_few_spots(self) -> bool:
        """Whether a sample's patches are smaller than its gradient."""
        spots = self.x if self.transposed else self.g
        rows, columns = self.shape[0] // self.groups, math.prod(self.shape[1:])
        return spots[0].numel() // spots.shape[2] * (rows + columns) < rows * columns

    def compact(self) -> FactoredGradient:
        return self if self._has_few_spots() else Dense(self.dense())
