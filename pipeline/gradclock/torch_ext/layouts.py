"""How a batch's values lie in memory. A layout changes strides, never values or shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradclock.errors import Unsupported
from gradclock.torch_ext import batch


def image_format(tensor: Tensor) -> torch.memory_format | None:
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())


def to_channels_last(tensor: Tensor) -> Tensor:
    layout = image_format(tensor)
    return tensor.contiguous(memory_format=layout) if layout else tensor


def weights_to_channels_last(model: nn.Module) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        if layout := image_format(tensor):
            tensor.data = tensor.data.to(memory_format=layout)


def is_scattered(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether a tensor has neither rows nor columns that lie in one piece, nor is channels-last."""
    steps = [step for size, step in zip(shape[-2:], stride[-2:], strict=True) if size > 1]
    channels_last = len(shape) in (4, 5) and stride[1] == 1
    return bool(steps) and min(steps) > 1 and not channels_last


def _permuted(tensor: Tensor) -> Tensor:
    """The last two dimensions that are longer than 1 swap their strides."""
    *_, a, b = (axis for axis, size in enumerate(tensor.shape) if size > 1)
    return tensor.transpose(a, b).contiguous().transpose(a, b)


def _strided(tensor: Tensor) -> Tensor:
    """Every second element of a buffer twice the size."""
    return tensor.new_zeros(*tensor.shape, 2)[..., 0].copy_(tensor)


def _is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) >= 2


# name -> (the tensors it applies to, what they are called, the conversion)
LAYOUTS: dict[str, tuple[Callable[[Tensor], Any], str, Callable[[Tensor], Tensor]]] = {
    "contiguous": (lambda t: True, "any shape", Tensor.contiguous),
    "permuted": (_is_matrix, "two dimensions longer than 1", _permuted),
    "strided": (lambda t: t.numel() > 1, "more than one element", _strided),
    "channels_last": (image_format, "4 or 5 dimensions", to_channels_last),
}


def require_applicable(layout: str, inputs: Any) -> None:
    if layout != "as_built":
        applies, needs, _ = LAYOUTS[layout]
        if not any(applies(t) for t in batch.tensors(inputs) if not t.is_sparse):
            raise Unsupported(f"{layout} needs an input with {needs}. Use another layout.")


def convert(layout: str, inputs: Any) -> Any:
    if layout == "as_built":
        return inputs
    applies, _, change = LAYOUTS[layout]
    return batch.map_tensors(
        lambda t: batch.as_leaf(change(t.detach()), t) if applies(t) and not t.is_sparse else t,
        inputs,
    )


def arranged(layout: str, inputs: Any, targets: Any) -> tuple[Any, Any]:
    """The batch with its inputs converted. A target that is also an input stays that input."""
    if layout == "as_built":
        return inputs, targets
    before = batch.distinct(inputs)
    return batch.replaced((inputs, targets), before, convert(layout, before))
