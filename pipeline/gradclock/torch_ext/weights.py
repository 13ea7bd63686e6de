"""The weights that an optimizer holds, and those that a backward pass reaches."""

from collections.abc import Iterable

import torch

from gradclock.torch_ext.graphs import nodes_behind


def held_by(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def leaves_of(results: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward pass from these would fill."""
    return [node.variable for node in nodes_behind(*results) if hasattr(node, "variable")]
