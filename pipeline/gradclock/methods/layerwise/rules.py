"""Each kind of layer's per-sample gradients, from its input `x` and its output's gradient `g`.

A rule returns shape (B, *parameter.shape), written into `out` where that is not None.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradclock.methods.layerwise import convolution

Gradient = Callable[[Any, Tensor, Tensor, Tensor | None], Tensor]


@dataclass(frozen=True)
class Rule:
    weight: Gradient
    bias: Gradient
    sample_rank: Callable[[Any], int]  # the dimensions that one sample's input has at least
    ghost: Callable[[Any, Tensor, Tensor], Tensor | None] = lambda layer, x, g: None
    """The squared norms of the weight's gradients, where that is cheaper than forming them."""


def _positions(tensor: Tensor, features: int = 1) -> Tensor:
    """Shape (B, positions, ...), keeping the last `features` dimensions."""
    return tensor.reshape(len(tensor), -1, *tensor.shape[tensor.dim() - features :])


def _linear_weight(layer: nn.Linear, x: Tensor, g: Tensor, out: Tensor | None) -> Tensor:
    if x.dim() == 2:
        return torch.mul(g.unsqueeze(2), x.unsqueeze(1), out=out)
    return torch.bmm(_positions(g).mT, _positions(x), out=out)


def _linear_bias(layer: nn.Linear, x: Tensor, g: Tensor, out: Tensor | None) -> Tensor:
    # A copy: autograd may hand the same `g` to another layer, or add to it in place.
    return g.clone() if g.dim() == 2 else _positions(g).sum(1)


def _linear_ghost(layer: nn.Linear, x: Tensor, g: Tensor) -> Tensor | None:
    if x.dim() == 2:
        return (torch.linalg.vector_norm(x, dim=1) * torch.linalg.vector_norm(g, dim=1)).square()
    x, g = _positions(x), _positions(g)
    if x.shape[1] * (x.shape[2] + g.shape[2]) >= x.shape[2] * g.shape[2]:
        return None
    return (x @ x.mT).mul_(g @ g.mT).sum((1, 2))


def _embedded(layer: nn.Embedding, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    x, g = x.reshape(len(x), -1).long(), _positions(g)
    if layer.padding_idx is not None:
        g = g * (x != layer.padding_idx).unsqueeze(2)
    if layer.scale_grad_by_freq:
        g = g / (x.unsqueeze(2) == x.unsqueeze(1)).sum(2, keepdim=True)
    return x, g


def _embedding_weight(layer: nn.Embedding, x: Tensor, g: Tensor, out: Tensor | None) -> Tensor:
    x, g = _embedded(layer, x, g)
    words, width = layer.weight.shape
    out = g.new_zeros(len(x), words, width) if out is None else out.zero_()
    rows = x + words * torch.arange(len(x), device=x.device).unsqueeze(1)
    out.view(-1, width).index_add_(0, rows.flatten(), g.flatten(0, 1))
    return out


def _embedding_ghost(layer: nn.Embedding, x: Tensor, g: Tensor) -> Tensor | None:
    if x[0].numel() >= layer.num_embeddings:
        return None
    x, g = _embedded(layer, x, g)
    return (g @ g.mT).mul_(x.unsqueeze(2) == x.unsqueeze(1)).sum((1, 2))


def _norm_bias(layer: Any, x: Tensor, g: Tensor, out: Tensor | None) -> Tensor:
    return _positions(g, len(layer.normalized_shape)).sum(1)


def _scale(normalise: Callable[..., Tensor]) -> Gradient:
    def weight(layer: Any, x: Tensor, g: Tensor, out: Tensor | None) -> Tensor:
        return _norm_bias(layer, x, normalise(x, layer.normalized_shape, eps=layer.eps) * g, out)

    return weight


def _channel_bias(layer: Any, x: Tensor, g: Tensor, out: Tensor | None) -> Tensor:
    return g.flatten(2).sum(2) if g.dim() > 2 else g.clone()


def _group_norm_weight(layer: nn.GroupNorm, x: Tensor, g: Tensor, out: Tensor | None) -> Tensor:
    return _channel_bias(layer, x, F.group_norm(x, layer.num_groups, eps=layer.eps) * g, out)


def _normalised_rank(layer: Any) -> int:
    return len(layer.normalized_shape)


_CONVOLUTION = Rule(
    convolution.weight, _channel_bias, lambda layer: 1 + len(layer.kernel_size), convolution.ghost
)

# By `forward`, so that a subclass has its parent's rule unless it computes something else.
RULES: dict[Any, Rule] = {
    nn.Linear.forward: Rule(_linear_weight, _linear_bias, lambda _: 1, _linear_ghost),
    nn.Conv1d.forward: _CONVOLUTION,
    nn.Conv2d.forward: _CONVOLUTION,
    nn.Conv3d.forward: _CONVOLUTION,
    nn.Embedding.forward: Rule(_embedding_weight, _linear_bias, lambda _: 0, _embedding_ghost),
    nn.LayerNorm.forward: Rule(_scale(F.layer_norm), _norm_bias, _normalised_rank),
    nn.RMSNorm.forward: Rule(_scale(F.rms_norm), _norm_bias, _normalised_rank),
    nn.GroupNorm.forward: Rule(_group_norm_weight, _channel_bias, lambda _: 1),
}
