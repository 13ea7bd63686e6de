"""Where an operator joins the batch to something that all the samples share: each sample's part.

A rule gets the operator, the number of the shared input and the output's gradient `g`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.layerwise.convolution import Convolved
from gradclock.methods.layerwise.flow import BATCH_NORMS, Node
from gradclock.methods.layerwise.rows import Shape, Split, grouped, owners_of
from gradclock.methods.layerwise.shares import (
    Dense,
    FactoredGradient,
    Lookup,
    Outer,
    can_read,
    wide,
)
from gradclock.torch_ext.private import saved_setting, saved_tensor


class ParameterUse(NamedTuple):
    node: Node
    kind: str
    number: int
    shape: Shape  # of the shared input
    split: Split

    def saved(self, name: str) -> Tensor:
        tensor = saved_tensor(self.node, name)
        if tensor.layout != torch.strided:
            raise Unsupported(f"A weight meets a sparse tensor in {self.kind}. Use method=loop.")
        return tensor

    def setting(self, name: str) -> int:
        return saved_setting(self.node, name)

    def summed(self, g: Tensor, shape: Shape | None = None) -> Dense:
        """`g` summed over each axis along which the shared input was spread, but the batch's."""
        shape, rows = self.shape if shape is None else shape, self.split(g)
        wanted = (1,) * (g.dim() - len(shape)) + shape
        axes = [i for i, n in enumerate(wanted, 1) if n != rows.shape[i]]
        if not axes:
            return Dense(rows)
        return Dense(rows.sum(axes, dtype=torch.promote_types(g.dtype, torch.float32)), fresh=True)


Rule = Callable[[ParameterUse, Tensor], FactoredGradient]


def _times(factor: float, g: Tensor) -> Tensor:
    return g if factor == 1 else g * factor


def _add(at: ParameterUse, g: Tensor) -> FactoredGradient:
    sign = -1 if at.kind == "Sub" else 1
    return at.summed(_times(sign * at.setting("alpha"), g) if at.number else g)


def _multiply(at: ParameterUse, g: Tensor) -> FactoredGradient:
    return at.summed(g * at.saved("self" if at.number else "other"))


def _divide(at: ParameterUse, g: Tensor) -> FactoredGradient:
    g = g / (other := at.saved("other"))
    return at.summed(-g * at.saved("self") / other if at.number else g)


def _prelu(at: ParameterUse, g: Tensor) -> FactoredGradient:
    return at.summed(at.saved("self").clamp(max=0).mul_(g))


def _repeat(at: ParameterUse, g: Tensor) -> FactoredGradient:
    rows, shape = at.split(g), (1,) * (g.dim() - len(at.shape)) + at.shape
    tiles = rows.reshape(
        len(rows), *(x for i, n in enumerate(shape, 1) for x in (rows.shape[i] // n, n))
    )
    return Dense(wide(tiles).sum(list(range(1, tiles.dim(), 2))), fresh=True)


_OPERANDS = {"Mm": ("self", "mat2"), "Addmm": ("", "mat1", "mat2"), "Bmm": ("self", "mat2")}
_OPERANDS |= {"Baddbmm": ("", "batch1", "batch2"), "Mv": ("self", "vec")}


def _product(at: ParameterUse, g: Tensor) -> FactoredGradient:
    names = _OPERANDS[at.kind]
    if len(names) == 3:
        g = _times(at.setting("alpha" if at.number else "beta"), g)
    if not names[at.number]:
        return at.summed(g)
    g = g[:, None] if g.dim() == 1 else g
    if at.number == len(names) - 1:
        left, right = at.split(at.saved(names[-2])), at.split(g)
    else:
        left, right = at.split(g).mT, at.split(at.saved(names[-1])).mT
    if g.dim() == 3 and len(g) > 1:
        return Dense(wide(left).mT @ wide(right), fresh=True)
    return Outer(left.flatten(1, -2), right.flatten(1, -2))


def _hidden_product(at: ParameterUse, g: Tensor) -> FactoredGradient:
    return Outer(at.split(g).flatten(1, 2), at.split(at.node.hidden).flatten(1, 2))


def _channels(at: ParameterUse, g: Tensor) -> Dense:
    return at.summed(g, (g.shape[1], *[1] * (g.dim() - 2)))


def _convolution(at: ParameterUse, g: Tensor) -> FactoredGradient:
    if at.number == 2:
        return _channels(at, g)
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    settings = {name: saved_setting(at.node, name) for name in names}
    for name in ("stride", "padding", "dilation", "output_padding"):  # one number may stand for all
        settings[name] = (list(settings[name]) * g.dim())[: g.dim() - 2]
    return Convolved(at.split(at.saved("input")), at.split(g), at.shape, **settings)


def _layer_norm(at: ParameterUse, g: Tensor) -> FactoredGradient:
    if at.number == 2:
        return at.summed(g)
    x = wide(at.saved("input"))
    if at.kind == "FusedRmsNorm":
        return at.summed((x * at.saved("result1")).mul_(g))
    return at.summed((x - at.saved("result1")).mul_(at.saved("result2")).mul_(g))


def _group_norm(at: ParameterUse, g: Tensor) -> FactoredGradient:
    if at.number == 2:
        return _channels(at, g)
    x, repeats = wide(at.saved("input")), g.shape[1] // at.setting("group")
    mean, scale = (
        at.saved(name).repeat_interleave(repeats, 1).view(*g.shape[:2], *[1] * (g.dim() - 2))
        for name in ("result1", "result2")
    )
    return _channels(at, (x - mean).mul_(scale).mul_(g))


def _frozen_batch_norm(at: ParameterUse, g: Tensor) -> FactoredGradient:
    if at.number == 2:
        return _channels(at, g)
    mean = at.saved("running_mean").view(-1, *[1] * (g.dim() - 2))
    eps = at.setting("eps" if at.kind == "NativeBatchNorm" else "epsilon")
    rows = _channels(at, (wide(at.saved("input")) - mean).mul_(g)).rows.flatten(1)
    return Dense(rows * (wide(at.saved("running_var")) + eps).rsqrt(), fresh=True)


def looked_up(node: Node, ids: Tensor, g: Tensor, words: int) -> Lookup:
    """From an embedding's `ids` (B, ...), and `g` (B, ..., width)."""
    ids, g = ids.reshape(len(g), -1).long(), g.reshape(len(g), -1, g.shape[-1])
    if 0 <= (padding := saved_setting(node, "padding_idx")) < words:
        g = g.masked_fill((ids == padding)[..., None], 0)
    if saved_setting(node, "scale_grad_by_freq"):
        g = g / (ids[..., None] == ids[:, None]).sum(2, keepdim=True)
    return Lookup(ids, g, words)


def _embedding(at: ParameterUse, g: Tensor) -> FactoredGradient:
    return looked_up(at.node, at.split(at.saved("indices")), at.split(g), at.shape[0])


def _bag(at: ParameterUse, g: Tensor) -> FactoredGradient:
    ids, offsets, split = at.saved("indices"), at.saved("offsets")[: len(g)], at.split
    bags = torch.bucketize(torch.arange(len(ids), device=ids.device), offsets, right=True) - 1
    if at.setting("mode") == 1:  # the mean
        counted = (ids != min(at.setting("padding_idx"), at.shape[0])).to(g)
        g = g / g.new_zeros(len(g)).index_add_(0, bags, counted).clamp(min=1)[:, None]
    g = g[bags]
    if (factors := saved_tensor(at.node, "per_sample_weights")) is not None:
        g = g * factors[:, None]
    if (
        split.rows.owners is None
        and can_read(ids)
        and len(ids)
        and bool((bags.bincount() * len(offsets) == len(ids)).all())
    ):
        ids, g = (split(t.unflatten(0, (len(offsets), -1))) for t in (ids, g))  # bags of one length
    else:
        of_bag = owners_of(split.rows, split.fold, len(offsets))
        ids, g = (
            grouped(t, 0, [of_bag[bag] for bag in bags.tolist()], split.size) for t in (ids, g)
        )
    return looked_up(at.node, ids, g, at.shape[0])


def _rows_of_table(at: ParameterUse, g: Tensor) -> FactoredGradient:
    ids = at.saved("index") if at.kind == "IndexSelect" else saved_setting(at.node, "indices")[0]
    ids, g = at.split(ids.long() % at.shape[0]).flatten(1), at.split(g)
    return Lookup(ids, g.reshape(*ids.shape, math.prod(at.shape[1:])), at.shape[0])


def reads_table(node: Node, kind: str, axis: int) -> bool:
    """Whether it is `table[ids]`, with the samples in `ids`."""
    if kind == "IndexSelect":
        return axis == saved_setting(node, "dim") == 0
    ids, *more = saved_setting(node, "indices") if kind == "Index" else [None]
    if ids is None or more:
        return False
    return ids.dtype in (torch.int32, torch.int64) and axis < ids.dim()


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Add", "Sub"), _add),
    **dict.fromkeys(_OPERANDS, _product),
    **dict.fromkeys(("NativeLayerNorm", "FusedRmsNorm"), _layer_norm),
    **dict.fromkeys(BATCH_NORMS, _frozen_batch_norm),
    **dict.fromkeys(("Index", "IndexSelect"), _rows_of_table),
    ".HiddenProductBackward": _hidden_product,
    "Mul": _multiply,
    "Div": _divide,
    "PreluKernel": _prelu,
    "Expand": ParameterUse.summed,
    "Repeat": _repeat,
    "Convolution": _convolution,
    "NativeGroupNorm": _group_norm,
    "Embedding": _embedding,
    "EmbeddingBag": _bag,
}


def rule_for(at: ParameterUse, out: Shape) -> Rule | None:
    match at.kind:
        case "Repeat":  # each sample must have whole copies
            own = at.split.axis - len(out) + len(at.shape)
            fits = own < 0 or at.split.fold % at.shape[own] == 0
        case "PreluKernel":
            fits = at.number == 1
        case "Div":  # the others round
            fits = type(at.node).__name__.endswith("0")
        case "EmbeddingBag":  # not its maximum
            fits = at.setting("mode") != 2 and not at.setting("scale_grad_by_freq")
        case _:
            fits = True
    return _RULES.get(at.kind) if fits else None
