"""Following the samples through a model's own backward code, in a pass made only for that."""

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradclock.methods.ownership.labels import Owners, nobody, on_axis
from gradclock.methods.ownership.tracker import Tracker
from gradclock.methods.reverse import refuse_hidden_uses
from gradclock.torch_ext.graphs import nodes_behind
from gradclock.torch_ext.private import outputs_of


def _by_rows(shape: list[int], size: int) -> Owners:
    has_rows = bool(shape) and shape[0] == size
    return on_axis(np.arange(size), 0, len(shape)) if has_rows else nobody(len(shape))


def follow_backward(tracker: Tracker, result: Tensor, leaves: list[Tensor]) -> None:
    """Raise `Unsupported` if that code mixes them, by their gradients or by what forward saved."""
    refuse_hidden_uses(result, otherwise="")
    nodes = [node for node in nodes_behind(result) if isinstance(node, BackwardCFunction)]
    size = tracker.trace.size
    owners = [[_by_rows(each.shape, size) for each in outputs_of(node)] for node in nodes]
    with tracker.around_nodes(list(zip(nodes, owners, strict=True))):
        torch.autograd.grad(result.sum(), leaves, retain_graph=True, allow_unused=True)
