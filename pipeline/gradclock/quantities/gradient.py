"""The batch's gradient by the trainable weights: `{parameter name: Tensor}`."""

from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import nn

from gradclock.methods.kernels import PlainKernels, differentiates
from gradclock.methods.problem import Problem
from gradclock.methods.reverse import Backward
from gradclock.quantities import Quantity
from gradclock.torch_ext import batch
from gradclock.torch_ext.randomness import ConstantDraws
from gradclock.torch_ext.samples import BatchNorm


class Gradient(Quantity):
    def require_defined(self, problem: Problem, inputs: Any, targets: Any) -> list[str]:
        """A loss with second derivatives makes this the third, which some kernels get wrong."""
        has_norm = any(isinstance(m, nn.LayerNorm | BatchNorm) for m in problem.model.modules())
        if problem.dynamic or not (has_norm and differentiates(problem, inputs, targets)):
            return []
        sides = []
        for kernels in (nullcontext(), PlainKernels(norms=True)):
            with suppress(RuntimeError), problem.restored(), ConstantDraws(), kernels:
                found = Backward(problem)(*batch.cloned((inputs, targets))).values()
                sides.append(torch.cat([g.to_dense().flatten() for g in found if g is not None]))
        if (
            len(sides) < 2
            or not (off := float((sides[0] - sides[1]).norm() / sides[1].norm())) > 0.01
        ):
            return []
        return [
            f"Plain autograd is itself {off:.0%} off here: torch's LayerNorm and BatchNorm have no "
            "right third derivative. Write the layer out with mean and var."
        ]
