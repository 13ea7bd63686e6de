"""Noting, as a model runs, the steps that make single numbers such as its own loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gradclock.methods.layerwise.orders import MOVERS, orders_in
from gradclock.methods.layerwise.picked import SOURCES, Picked, spread
from gradclock.pickling import name_of
from gradclock.torch_private import flattened, write_count

_POOLING = {"sum", "mean", "nansum", "nanmean", "count_nonzero"}
_READS: set[Any] = {Tensor.item, Tensor.__int__, Tensor.__index__, Tensor.__float__}
_READS |= {Tensor.tolist, Tensor.numpy}
_WHOLE = {torch.sum, torch.mean, Tensor.sum, Tensor.mean}
_PLAIN_MEANS = {F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy}
_PLAIN_MEANS |= {F.binary_cross_entropy_with_logits}
_SPECIAL = {F.cross_entropy, F.ctc_loss, Tensor.__bool__, *_READS, *SOURCES, *MOVERS}
Terms = tuple[Tensor, Tensor | None]  # what a loss adds up, and under a mean how much each counts


def class_terms(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Terms | None:
    """For `cross_entropy`'s arguments."""
    if target.is_floating_point() or reduction == "none" or {size_average, reduce} != {None}:
        return None
    each = F.cross_entropy(input, target, weight, None, ignore_index, None, "none", label_smoothing)
    counts = target != ignore_index
    if weight is not None:
        counts = weight[target.long() * counts] * counts
    return each, counts if reduction == "mean" else None


def _terms(func: Any, args: tuple, kwargs: dict, picked: bool) -> Terms | None:
    """For a reduction that could not be repeated on equal parts of its arguments."""
    if func is F.cross_entropy and (terms := class_terms(*args, **kwargs)):
        return terms
    reduction = kwargs.get("reduction")
    unreduced: dict[str, Any] = kwargs | {"reduction": "none"}
    if func is F.ctc_loss and reduction in ("mean", "sum"):
        each = func(*args, **unreduced)
        if reduction == "mean":
            each = each / torch.as_tensor(args[3]).to(each).clamp(min=1)
    elif (
        picked
        and func in _PLAIN_MEANS
        and reduction in ("mean", "sum")
        and kwargs.get("weight") is None
    ):
        each = func(*args, **unreduced)
    elif picked and func in _WHOLE and len(args) == 1 and not kwargs:
        each, reduction = args[0], name_of(func)
    else:
        return None
    return each, torch.ones_like(each) if reduction == "mean" else None


@dataclass(eq=False)
class Step:
    function: Callable[..., Any]
    leaves: list[Any]  # the arguments, with a `Step` for each that an earlier one made
    rebuild: Callable[[list[Any]], Any]
    writes: list[int]
    value: Tensor
    pools: bool  # whether a sum over a whole tensor went into it


class Scalars(TorchFunctionMode):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.steps: dict[int, tuple[Tensor, Step]] = {}
        self.fed_back: list[Step] = []  # sums that went into a larger tensor again
        self.pooled = False
        self.read = False  # whether Python read values, such as a number of tokens
        self.branched = False
        self.picked = Picked(size)
        self.orders: list[Tensor] = []

    def step_of(self, value: Any) -> Any:
        """The step that made the value, or else the value."""
        _, step = self.steps.get(id(value), (None, None))
        return step if step and step.value.requires_grad == value.requires_grad else value

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs, picked = kwargs or {}, self.picked
        if func not in _SPECIAL and not picked.known:  # most calls, so they pay for nothing else
            result = func(*args, **kwargs)
        elif terms := _terms(func, args, kwargs, (mask := picked.mask_in(args)) is not None):
            if func is not F.ctc_loss:  # its targets may be run together
                picked.follow(func, args, kwargs, terms[0])
            each, counts = terms
            if mask is not None:
                each, counts = spread(each, mask), None if counts is None else spread(counts, mask)
            with self:
                return each.sum() if counts is None else each.sum() / counts.sum()
        else:
            result = func(*args, **kwargs)
            if picked.follow(func, args, kwargs, result):
                self.read |= isinstance(result, int | torch.Size)
            self.read |= func in _READS and not args[0].requires_grad
            self.branched |= func is Tensor.__bool__
            self.orders += orders_in(func, args, result, picked.size) if func in MOVERS else ()
        if isinstance(result, Tensor):
            if (rank := result.ndim) < 2 and (not rank or self._is_few(func, args, result)):
                self._note(func, args, kwargs, result)
            elif self.pooled:
                self.fed_back += [s for s in map(self.step_of, args) if type(s) is Step and s.pools]
        return result

    def _is_few(self, func: Any, args: tuple, result: Tensor) -> bool:
        """Whether the vector is only a few single numbers side by side, such as a loss's terms."""
        if func is torch.stack or id(result) in self.steps:
            return True
        if func is torch.zeros and len(result) == 1:
            return True
        return any(
            type(s) is Step and s.value.shape == result.shape for s in map(self.step_of, args)
        )

    def _note(self, func: Any, args: tuple, kwargs: dict, result: Tensor) -> None:
        leaves, rebuild = flattened((args, kwargs))
        leaves, name = list(map(self.step_of, leaves)), name_of(func)
        if id(result) in self.steps and name.endswith("_") and not name.endswith("__"):
            func, leaves[0] = vars(torch).get(name[:-1], func), self.steps[id(result)][1]
        writes = [write_count(t) for t in leaves if isinstance(t, Tensor)]
        pools = name in _POOLING or any(type(leaf) is Step and leaf.pools for leaf in leaves)
        self.pooled |= pools
        self.steps[id(result)] = result, Step(func, leaves, rebuild, writes, result.clone(), pools)
