"""Where the samples lie in an operator's inputs, given where they lie in its output.

An operator is an autograd node, and its kind is the node's name without `Backward`.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from gradclock.methods.layerwise.rows import Rows, Shape, along, locate
from gradclock.torch_ext.private import dimensions, saved_setting

Node = Any
Axes = Sequence[int | None] | None  # for each input; None for one that all the samples share

RESHAPES = {"View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias"}
RESHAPES |= {"Clone", "ToCopy"}
PERMUTES = {"T", "Transpose", "Permute"}
BATCH_NORMS = {"NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm"}
CELLS = {"ThnnFusedLstmCell", "ThnnFusedGruCell"}
OWN_FUNCTIONS = {".LstmBackward", ".GruBackward", ".HiddenProductBackward"}
BROADCASTS = {"Add", "Sub", "Rsub", "Mul", "Div", "Pow", "Where", "MaskedFill", "Copy", "Lerp"}
BROADCASTS |= {"Maximum", "Minimum", "Clamp", "ClampMin", "ClampMax", "Addcmul", "Addcdiv"}
BROADCASTS |= {"Atan2", "Xlogy", "Logaddexp", "Complex", "PreluKernel", "Expand", "Repeat"}
BROADCASTS |= {"MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy"}
BROADCASTS |= {"BinaryCrossEntropyWithLogits"}
_BY_VALUES = {"Index", "UnsafeIndex", "Take", "MaskedSelect", "PackPaddedSequence", "AsStrided"}


@cache
def kind_of(node_type: type) -> str:
    name = node_type.__name__
    return (
        re.sub(r"Backward(\d+|s)$", "", name) if node_type.__module__ == "builtins" else f".{name}"
    )


def permutation(node: Node, kind: str, rank: int) -> list[int]:
    """For each axis of the output, the input's."""
    if kind == "Permute":
        return dimensions(node, rank)
    order = list(range(rank))
    if kind == "T" or not rank:
        return order[::-1]
    a, b = dimensions(node, rank)
    order[a], order[b] = b, a
    return order


def _aligned(out: Shape, axis: int, shape: Shape) -> int | None:
    own = axis - len(out) + len(shape)
    return own if own >= 0 and shape[own] == out[axis] else None


def _product(node: Node, out: Shape, axis: int, shapes: list[Shape]) -> Axes:
    added = [_aligned(out, axis, shape) for shape in shapes[:-2]]
    if len(out) == 1:
        return *added, 0, None
    return *added, None if axis == len(out) - 1 else axis, None if axis == len(out) - 2 else axis


def _first_axis(node: Node, out: Shape, axis: int, shapes: list[Shape]) -> Axes:
    return None if axis else (0, None, None)


def _layer_norm(node: Node, out: Shape, axis: int, shapes: list[Shape]) -> Axes:
    kept = len(out) - len(saved_setting(node, "normalized_shape"))
    return (axis, None, None) if axis < kept else None


def _batch_norm(node: Node, out: Shape, axis: int, shapes: list[Shape]) -> Axes:
    if axis == 1:  # instance norm makes each sample's channels channels of their own
        return 1, 0, 0
    return None if saved_setting(node, "training") else (axis, None, None)


def _joined(node: Node, out: Shape, axis: int, shapes: list[Shape]) -> Axes:
    [dim] = dimensions(node, len(out))
    stacked = all(len(shape) < len(out) for shape in shapes)
    return None if dim == axis else [axis - (stacked and dim < axis)] * len(shapes)


def _attention(node: Node, out: Shape, axis: int, shapes: list[Shape]) -> Axes:
    return [_aligned(out, axis, shape) for shape in shapes] if axis < len(out) - 2 else None


def _cell(node: Node, out: Shape, axis: int, shapes: list[Shape]) -> Axes:
    return None if axis else (0, 0, 0, None, None)


def _recurrence(node: Node, out: Shape, axis: int, shapes: list[Shape]) -> Axes:
    return (1, 1, 1, None, None) if axis == 1 else None


def _one_input(node: Node, out: Shape, axis: int, shapes: list[Shape]) -> Axes:
    """Most operators: they leave alone each axis that they do not name."""
    [shape] = shapes
    named = dimensions(node, len(shape))
    kept = [i for i in range(len(shape)) if i not in named or len(shape) == len(out)]
    if len(kept) != len(out) or kept[axis] in named or shape[kept[axis]] != out[axis]:
        return None
    return [kept[axis]]


_FLOWS: dict[str, Callable[[Node, Shape, int, list[Shape]], Axes]] = {
    **dict.fromkeys(("Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Addmv"), _product),
    **dict.fromkeys(("Convolution", "NativeGroupNorm"), _first_axis),
    **dict.fromkeys(("NativeLayerNorm", "FusedRmsNorm"), _layer_norm),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    **dict.fromkeys(CELLS, _cell),
    **dict.fromkeys(("Cat", "Stack"), _joined),
    **dict.fromkeys(("NllLoss", "NllLoss2D"), lambda node, out, axis, _: [axis + (axis > 0)]),
    **dict.fromkeys((".LstmBackward", ".GruBackward"), _recurrence),
    ".HiddenProductBackward": lambda node, out, axis, _: (1, None, None) if axis == 1 else None,
    "Embedding": lambda node, out, axis, _: None if axis == len(out) - 1 else [None],
    "EmbeddingBag": lambda node, out, axis, shapes: None if axis or any(shapes[1:]) else [None] * 2,
}


def _is_reshape(node: Node, kind: str, out: Shape, shapes: list[Shape]) -> bool:
    """Changing a view in place leaves `CopySlices` on its base, and `AsStrided` on the view."""
    if kind == "AsStrided" and math.prod(out) == math.prod(shapes[0]):
        steps = saved_setting(node, "stride")
        return all(n == 1 or steps[i] == math.prod(out[i + 1 :]) for i, n in enumerate(out))
    return kind != "AsStrided" and shapes[0] == out and all(s == () for s in shapes[1:])


def flow(node: Node, kind: str, out: Shape, rows: Rows, shapes: list[Shape]) -> list[Any] | None:
    """For each input, its `Rows` or None if it is shared. None where only a probe can tell.

    An input that needs no gradient has the shape ().
    """
    if kind in RESHAPES or (kind in BROADCASTS and shapes.count(out) == len(shapes)):
        return [rows] * len(shapes)
    if kind in ("AsStrided", "Slice", "CopySlices") and _is_reshape(node, kind, out, shapes):
        return [rows] * len(shapes)
    if kind in ("Select", "Unbind") and len(set(rows.owners or ()) - {-1}) == 1:
        return None  # a loop over the samples
    place = locate(out, rows.inner, rows.number)
    if place is None:
        return [rows if s == out else None for s in shapes] if kind in BROADCASTS else None
    axis, fold = place
    axes: Axes = None
    if kind in BROADCASTS:
        axes = [_aligned(out, axis, shape) for shape in shapes]
    elif kind in PERMUTES:
        axes = [permutation(node, kind, len(out))[axis]]
    elif kind in _FLOWS:
        axes = _FLOWS[kind](node, out, axis, shapes)
    elif kind.startswith("ScaledDotProduct"):
        axes = _attention(node, out, axis, shapes)
    elif kind[0] == ".":  # someone's own function, which could swap two axes of one length
        axes = [axis] if shapes == [out] and out.count(out[axis]) == 1 else None
    elif len(shapes) == 1 and kind not in _BY_VALUES:
        axes = _one_input(node, out, axis, shapes)
    if axes is None:
        return None
    return [a if a is None else along(s, a, fold, rows) for s, a in zip(shapes, axes, strict=False)]
