"""Fast kernels often have a first, reverse-mode derivative and no other. These have them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from gradclock.methods import cells
from gradclock.methods.problem import Problem
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import is_transformed, weight_norm

_ATTENTION = {F.scaled_dot_product_attention, F.multi_head_attention_forward}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_CELLS: dict[Any, Callable[..., Any]] = {
    torch.lstm: cells.lstm,
    torch.gru: cells.gru,
    torch.lstm_cell: cells.lstm_cell,
    torch.gru_cell: cells.gru_cell,
}
_BACKWARD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
Table = dict[Any, tuple[str, Callable[..., Tensor]]]


@contextmanager
def _without_libraries() -> Iterator[None]:
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    before = cudnn.enabled, mkldnn.enabled
    cudnn.enabled = mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        cudnn.enabled, mkldnn.enabled = before


def _standardised(x: Tensor, axes: list[int], eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    centred = wide - wide.mean(axes, keepdim=True)
    return (centred * ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()).to(x.dtype)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    spread = (..., *[None] * trailing)
    x = x if weight is None else x * weight[spread].to(x.dtype)
    return x if bias is None else x + bias[spread].to(x.dtype)


def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Tensor:
    return _affine(_standardised(x, list(range(-len(shape), 0)), eps), weight, bias)


def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    plain = _standardised(x.reshape(len(x), groups, -1), [-1], eps).reshape(x.shape)
    return _affine(plain, weight, bias, x.dim() - 2)


def _by_channel(native: Any, x: Tensor, *args: Any, **named: Any) -> Tensor:
    """Batch and instance norm. The kernel still runs where it keeps running statistics."""
    if not named.get("training", named.get("use_input_stats")):
        return native(x, *args, **named)
    if any(t is not None for t in (*args, named.get("running_mean"))):
        native(x.detach(), *args, **named | {"weight": None, "bias": None})
    axes = ([0] if native is F.batch_norm else []) + list(range(2, x.dim()))
    return _affine(
        _standardised(x, axes, named["eps"]), named["weight"], named["bias"], x.dim() - 2
    )


def _mse_loss(x: Tensor, target: Tensor, reduction: str, **others: Any) -> Tensor:
    if any(value is not None for value in others.values()):
        return F.mse_loss(x, target, reduction=reduction, **others)
    squares = (x - target).square()
    return (
        squares if reduction == "none" else squares.sum() if reduction == "sum" else squares.mean()
    )


def _embedding(ids: Tensor, weight: Tensor, **named: Any) -> Tensor:
    """Forward mode overlooks `padding_idx`, and a sparse gradient has no derivative."""
    rows = F.embedding(ids, weight, **named | {"sparse": False})
    if (padding := named["padding_idx"]) is None or _primal(weight) is weight:
        return rows
    return torch.where((ids == padding % len(weight))[..., None], rows.detach(), rows)


def _weight_norm(direction: Tensor, length: Tensor, axis: int = 0) -> Tensor:
    """Its kernel's second derivative takes the norm for a constant."""
    return direction * (length / torch.norm_except_dim(direction, 2, axis))


def _by_fixed_weights(layer: Any, *args: Any, **named: Any) -> Tensor:
    """Forward mode would add the weights' zero tangents, which costs more than a small layer."""
    if len(args) < 3 or any(_primal(t) is not t for t in batch.tensors((args[1:], named))):
        return layer(*args, **named)
    x, tangent = forward_ad.unpack_dual(args[0])
    result = layer(x, *args[1:], **named)
    if tangent is None:
        return result
    return forward_ad.make_dual(result, layer(tangent, args[1], None, *args[3:], **named))


# Differentiated in turn, their kernels' derivatives may take the mean and variance for constants.
# That silently spoils reverse over forward, and any third derivative.
_NORMS: Table = {
    F.layer_norm: ("normalisation", _layer_norm),
    F.group_norm: ("normalisation", _group_norm),
    F.batch_norm: ("normalisation", partial(_by_channel, F.batch_norm)),
    F.instance_norm: ("normalisation", partial(_by_channel, F.instance_norm)),
}
_FIXED_WEIGHTS: Table = {
    layer: ("", partial(_by_fixed_weights, layer))
    for layer in (F.linear, F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d)
}
_ALWAYS: Table = {F.embedding: ("", _embedding), weight_norm(): ("weight norm", _weight_norm)}
_FOR_TANGENTS: Table = {F.mse_loss: ("", _mse_loss)}  # its gradient fails in forward mode


class PlainKernels(TorchFunctionMode):
    """While it is active, torch also stays off its transformer layers' inference path."""

    def __init__(
        self, norms: bool = False, tangents: bool = False, fixed_weights: bool = False
    ) -> None:
        """With `tangents`, `no_grad` stops forward mode as it stops reverse mode."""
        super().__init__()
        self.table = _ALWAYS | (_NORMS if norms else {}) | (_FOR_TANGENTS if tangents else {})
        self.table |= _FIXED_WEIGHTS if fixed_weights else {}
        self.tangents = tangents
        self.replaced: dict[str, None] = {}
        self.saw_derivatives = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.saw_derivatives |= func in _BACKWARD or (func in _NORMS and _is_followed(args[0]))
        if self.tangents and not torch.is_grad_enabled():
            return batch.map_tensors(_primal, func(*args, **kwargs))
        if func in self.table:
            name, func = self.table[func]
            self.replaced[name] = None
        elif func in _ATTENTION or (func in _BACKWARD and "attention" in self.replaced):
            self.replaced["attention"] = None
            with sdpa_kernel(SDPBackend.MATH):  # in backward, a checkpoint may repeat it
                return func(*args, **kwargs)
        elif func in _CELLS and not kwargs and any(map(_is_followed, batch.tensors(args))):
            self.replaced["recurrent layers"] = None
            return _CELLS[func](*args)
        elif func in _RECURRENT:
            self.replaced["recurrent layers"] = None
            with _without_libraries():
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def notes(self) -> list[str]:
        what = " and ".join(filter(None, self.replaced))
        said = f"It ran {what} as plain operators, as the fast kernels lack what it needs."
        return [said] if what else []


def differentiates(problem: Problem, inputs: Any, targets: Any) -> bool:
    """Whether the loss takes derivatives of its own, as a physics-informed one does."""
    with problem.restored(), PlainKernels() as kernels:
        problem.loss(*batch.cloned((inputs, targets)))
    return kernels.saw_derivatives


def _is_followed(tensor: Tensor) -> bool:
    """By `torch.func`, or by forward mode."""
    return is_transformed(tensor) or _primal(tensor) is not tensor


def _primal(tensor: Tensor) -> Tensor:
    has_tangent = forward_ad.unpack_dual(tensor).tangent is not None
    return tensor.detach() if has_tangent else tensor
