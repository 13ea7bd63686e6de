"""The weights that an optimizer holds, and those that a backward pass reaches."""

from collections.abc import Iterable

import torch


def held_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def leaves_of(results: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward pass from these would fill."""
    leaves, waiting, seen = [], [result.grad_fn for result in results], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            waiting += [parent for parent, _ in node.next_functions]
    return leaves
