"""Cutting a batch into samples."""

from typing import Any

import torch
from torch import Tensor, nn

from gradclock.errors import Unsupported
from gradclock.torch_ext import batch

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
COUPLED = "makes samples affect each other, so that no sample has a gradient of its own"


def size_of(inputs: Any, targets: Any) -> int:
    """The batch size, where inputs and targets agree on which dimension holds the samples."""
    size = batch.batch_size(inputs, targets)
    sliced = [t for t in batch.tensors(targets) if t.dim()]
    if not batch.batched(inputs, size) or (sliced and not batch.batched(sliced, size)):
        raise Unsupported(
            "The inputs and targets do not share a first dimension, so the batch cannot be cut "
            "into samples. Put the batch first, and transpose inside the model."
        )
    if any(t.layout != torch.strided for t in batch.batched((inputs, targets), size)):
        raise Unsupported(
            "A sparse tensor with a row for each sample cannot be cut into samples. Pass it dense."
        )
    for other in batch.others((inputs, targets)) if size > 1 else ():
        has_rows = isinstance(other, list) and len(other) == size
        if has_rows and isinstance(other[0], int | float):
            raise Unsupported(
                "The batch holds a list with an item for each sample, and only "
                "tensors can be cut into samples. Make it a tensor."
            )
    return size


def _marks(data: Any, size: int) -> dict[tuple[int, str], Tensor]:
    """Figures of each sample in which padding and classes show."""
    marks: dict[tuple[int, str], Tensor] = {}
    for i, t in enumerate(batch.tensors(data)):
        if batch.is_batched(t, size) and not (
            t.is_floating_point() or t.is_complex() or t.is_sparse
        ):
            rows = t.reshape(size, -1)
            marks |= {(i, "sums"): rows.sum(1), (i, "ignored"): (rows < 0).sum(1)}
    return marks


def _is_mask(tensor: Tensor) -> bool:
    is_whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_sparse)
    return is_whole and tensor.dim() > 1 and bool(((tensor == 0) | (tensor == 1)).all())


def few_samples(inputs: Any, targets: Any) -> tuple[Any, Any]:
    """A few that differ as the batch's do, their number unlike any other dimension's size."""
    size = size_of(inputs, targets)
    taken = {n for t in batch.tensors((inputs, targets)) for n in t.shape[t.shape[:1] == (size,) :]}
    count = min(size, next((n for n in (3, 4, 2) if n not in taken), 5))
    chosen = {0}
    for marks in map(Tensor.tolist, _marks((inputs, targets), size).values()):
        if all(marks[i] == marks[0] for i in chosen):
            chosen.add(next((i for i, mark in enumerate(marks) if mark != marks[0]), 0))
    for mask in (t for t in batch.batched(inputs, size) if _is_mask(t)):
        chosen.add(int(mask.flatten(1).sum(1).argmax()))  # it may be the only one with no padding
    for index in (size - 1, size // 2, *range(size)):
        chosen |= {index} if len(chosen) < count else set()
    while count < len(chosen) < size and len(chosen) in taken:
        chosen.add(min(set(range(size)) - chosen))
    return batch.cut_out((inputs, targets), sorted(chosen), size)


def all_alike(inputs: Any, targets: Any) -> bool:
    """Whether the batch is one sample, several times over."""
    size = batch.batch_size(inputs, targets)
    rows = [t for t in batch.batched((inputs, targets), size) if t.layout == torch.strided]
    return size > 1 and bool(rows) and all((t == t[:1]).all() for t in rows)


def refuse_batch_norm(model: nn.Module, why: str = COUPLED) -> None:
    for name, module in model.named_modules():
        if isinstance(module, BatchNorm) and (module.training or module.running_mean is None):
            remedy = "Use GroupNorm" + ("" if module.running_mean is None else ", or call eval()")
            raise Unsupported(f"Layer {name!r} ({type(module).__name__}) {why}. {remedy}.")
