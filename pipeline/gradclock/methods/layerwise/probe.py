"""Finding by experiment where an operator sends each sample's gradient: sorts, masks, routing.

Its backward runs on a fixed pattern, and again with each sample scaled by a power of two. That
scaling is exact, so an element that belongs to one sample shows which.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradclock.methods.layerwise.flow import Node
from gradclock.methods.layerwise.rows import Rows, numbered
from gradclock.torch_ext.conditions import require
from gradclock.torch_ext.private import outputs_of, run_node

NOTHING = Rows(1, 1, (-1,))  # no gradient gets there
_BASE = 8  # each run tells one digit of the sample's number


def backward(node: Node, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The node's backward alone, as the engine would run it."""
    found = run_node(node, gradients)
    for i, ((parent, number), g) in enumerate(zip(node.next_functions, found, strict=True)):
        if parent is not None and g is not None:
            wanted = outputs_of(parent)[number]
            g = g.to_dense() if g.is_sparse else g
            g = g if wanted.dtype.is_complex else g.real
            found[i] = g.sum_to_size(wanted.shape).to(wanted.device, wanted.dtype)
    return found


def _scales(numbers: Tensor, size: int) -> Iterator[Tensor]:
    for place in (_BASE**i for i in range(size.bit_length()) if _BASE**i < size):
        yield (2 ** (numbers // place % _BASE)) / 16


def _runs(node: Node, outputs: dict[int, Rows], size: int) -> list[list[Tensor | None]]:
    plain, scales = [], []
    for i, output in enumerate(outputs_of(node)):
        shape, rows = tuple(output.shape), outputs.get(i, NOTHING)
        pattern = torch.arange(math.prod(shape), device=output.device).float().cos().add(2)
        numbers = numbered(shape, rows, output.device)
        plain.append((pattern.view(shape) * (numbers >= 0)).to(output.dtype))
        scales.append([scale.to(output.dtype) for scale in _scales(numbers, size)])
    scaled = [list(map(torch.mul, plain, digit)) for digit in zip(*scales, strict=True)]
    runs = [backward(node, given) for given in (plain, *scaled)]
    if isinstance(node, BackwardCFunction):  # if it clamps the gradient, no scale comes through
        faint = backward(node, [gradient / 1024 for gradient in plain])
        for i, (full, part) in enumerate(zip(runs[0], faint, strict=True)):
            if full is not None and part is not None:
                runs[0][i] = full.where((1024 * part - full).norm() <= full.norm() / 100, torch.nan)
    return runs


def _explains(rows: Rows, plain: Tensor, scaled: list[Tensor], size: int) -> Tensor:
    numbers = numbered(tuple(plain.shape), rows, plain.device)
    off = sum((s / k - plain).norm() for s, k in zip(scaled, _scales(numbers, size), strict=True))
    allowed = min(8 * torch.finfo(plain.dtype).eps, 1e-2) + 1e-6  # a GPU adds in any order
    return (off <= allowed * plain.norm()) & ~(plain * (numbers < 0)).any()


def _read(plain: Tensor, scaled: list[Tensor], size: int) -> Rows | None:
    if not plain.any():
        return NOTHING
    shape, lone = tuple(plain.shape), dict[float, Rows]()
    for axis, length in enumerate(shape):
        first, *others = (
            t.movedim(axis, 0).reshape(length, -1).abs().amax(1) for t in (plain, *scaled)
        )
        digits = [(16 * other.float() / first).log2().round() for other in others]
        numbers = torch.stack([digit * _BASE**i for i, digit in enumerate(digits)]).sum(0)
        owners = numbers.nan_to_num(-1, -1, -1).clamp(-1, size - 1).long().tolist()
        rows = Rows(math.prod(shape[axis + 1 :]), length, tuple(owners))
        if _explains(rows, plain, scaled, size):
            if len(set(owners) - {-1}) > 1:
                return rows
            # Any axis explains one sample's part. The best claims least that is not its own.
            lone.setdefault(owners.count(-1) / length, rows)
    return lone[max(lone)] if lone else None


def probe(
    node: Node, outputs: dict[int, Rows], size: int, recorded: list[Rows | None] | None
) -> list[Rows | None]:
    """As `flow`. A recording cannot read values, so each replay requires what was `recorded`."""
    found: list[Rows | None] = []
    for i, (plain, *scaled) in enumerate(zip(*_runs(node, outputs, size), strict=True)):
        others = [t for t in scaled if t is not None]
        if plain is None or node.next_functions[i][0] is None or not plain.numel():
            found.append(NOTHING)
        elif recorded is None:
            found.append(_read(plain, others, size))
        else:
            found.append(rows := recorded[i])
            if rows is not None:
                why = "This batch moves its samples in another way than the recorded one did."
                require(_explains(rows, plain, others, size), f"{why} Use an eager method.")
    return found
