"""Per-sample gradients as `torch.func.vmap(grad)`."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradclock.methods.problem import Call, Problem
from gradclock.methods.reverse import Functional
from gradclock.methods.state import refusing_data_assignment
from gradclock.torch_ext import batch


def vmap(problem: Problem, chunk_size: int | None = None, math_attention: bool = False) -> Call:
    """With `chunk_size`, only that many samples' activations are held at a time.

    `math_attention` writes attention out, as vmap runs some fused kernels once for each sample.
    """
    loss, goal, weights = Functional(problem), problem.per_sample, problem.trainable()

    def call(inputs: Any, targets: Any) -> Any:
        point, _ = loss.arguments(inputs)
        size = batch.batch_size(inputs, targets)

        def gradient(rows: list[Tensor]) -> Any:
            sample = batch.sample_of((inputs, targets), rows, size)
            found, value = torch.func.grad_and_value(loss)(point, {}, *sample)
            return goal.of_sample(found), value

        mapped = torch.vmap(gradient, randomness="different", chunk_size=chunk_size)
        kernels = sdpa_kernel(SDPBackend.MATH) if math_attention else nullcontext()
        with torch.no_grad(), kernels, refusing_data_assignment():
            return goal.with_losses(weights, *mapped(batch.batched((inputs, targets), size)))

    return call
