"""How a batch's values lie in memory. A layout changes strides, never values or shapes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.workloads import batch
from gradclock.workloads.fixes import image_format, to_channels_last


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
