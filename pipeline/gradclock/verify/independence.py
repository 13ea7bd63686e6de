"""Whether each sample has a gradient of its own: no sample may affect another."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gradclock import quantities
from gradclock.errors import Unsupported, summary
from gradclock.methods.layerwise import graph
from gradclock.methods.problem import Problem
from gradclock.methods.reverse import Backward
from gradclock.pickling import name_of
from gradclock.verify.mixing import mixed_share
from gradclock.workloads import batch
from gradclock.workloads.frames import defined_at
from gradclock.workloads.randomness import PYTHON_DRAWS, Frozen, python_states
from gradclock.workloads.samples import COUPLED, all_alike, few_samples, refuse_batch_norm

_SEQUENTIAL = nn.RNNBase, nn.MultiheadAttention
_BATCH_FIRST = (
    " The batch is cut into samples by its first dimension. If that is the sequence, put the batch "
    "first, and transpose inside the model."
)


def _culprit(problem: Problem, inputs: Any, targets: Any) -> str:
    """The first module whose output for one sample, but not its input, changes with the others."""
    size = batch.batch_size(inputs, targets)
    seen: list[tuple[nn.Module, list[Tensor], list[Tensor]]] = []

    def first_rows(tree: Any) -> list[Tensor]:
        return [t[0].detach().cpu().double() + 0 for t in batch.batched(tree, size)]

    def differ(before: list[Tensor], after: list[Tensor]) -> bool:
        pairs = zip(before, after, strict=False)
        return any(a.shape == b.shape and (a - b).norm() > 1e-4 * a.norm() for a, b in pairs)

    def record(module: nn.Module, given: Any, output: Any) -> None:
        seen.append((module, first_rows(given), first_rows(output)))

    handles = [module.register_forward_hook(record) for module in problem.model.modules()]
    try:
        problem.forward(batch.cloned(inputs))
        mixed, seen = seen, []
        problem.forward(batch.take(inputs, [0] * size, size))
    finally:
        for handle in handles:
            handle.remove()
    names = {module: name for name, module in problem.model.named_modules()}
    for (module, given, made), (_, given_alone, made_alone) in zip(mixed, seen, strict=False):
        if differ(made, made_alone) and not differ(given, given_alone):
            layer = f"Layer {names[module]!r}" if names[module] else "The model's forward"
            return f"{layer} ({type(module).__name__})"
    loss_fn = problem.work.loss_fn or problem.model
    if where := defined_at(loss_fn):
        return f"The loss ({name_of(loss_fn)} at {where})"
    return "The model or its loss"


def _refuse_rescaled_tables(problem: Problem, inputs: Any, targets: Any) -> None:
    """Under `max_norm` a lookup rewrites its rows, which another use shows to the other samples."""
    tables = {
        name: module.weight
        for name, module in problem.model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
    }
    ops = graph.read(problem.loss(*batch.cloned((inputs, targets))), tables) if tables else []
    for op in ops:
        for source, _ in filter(None, op.inputs):
            if source.name and not op.kind.startswith("Embedding"):
                raise Unsupported(
                    f"Layer {source.name!r} rewrites the rows that it looks up, and its weight has "
                    f"another use. That {COUPLED}. Untie the weight, or drop the layer's max_norm."
                )


def require_independent(problem: Problem, inputs: Any, targets: Any, whole: bool = False) -> bool:
    """Returns whether the batch could have shown that its samples affect each other."""
    refuse_batch_norm(problem.model)
    few = (inputs, targets) if whole else few_samples(inputs, targets)
    problem = replace(problem, goal=quantities.named("gradient"), autocast="")
    with problem.restored(), Frozen():
        before = python_states()
        try:
            unexplained = mixed_share(problem, *few)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if isinstance(error, Unsupported | torch.OutOfMemoryError):
                raise
            Backward(problem)(*batch.cloned((inputs, targets)))  # then the error is the caller's
            raise Unsupported(
                f"The batch cannot be cut into samples by its first dimension: the model runs on "
                f"the whole, but not on a part ({summary(error, 120)}). Give each input that "
                "differs between samples a row for each, and rearrange it inside the model."
            ) from None
        _refuse_rescaled_tables(problem, *few)
        if not unexplained > 1e-4:
            return not (math.isnan(unexplained) or all_alike(*few))
        try:  # a ReLU may have fallen the other way
            independent = problem.in_float64(mixed_share, *few) <= 1e-5
        except (RuntimeError, TypeError):
            independent = unexplained <= 2e-2
        if not independent and python_states() != before:
            raise Unsupported(
                f"The model draws {PYTHON_DRAWS}, so its samples cannot be checked one by one. "
                "Draw them with torch."
            )
        if not independent:
            layers = (m for m in problem.model.modules() if isinstance(m, _SEQUENTIAL))
            hint = _BATCH_FIRST * any(not layer.batch_first for layer in layers)
            raise Unsupported(
                f"{_culprit(problem, *few)} {COUPLED}. Make that work on each sample by itself, or "
                f"take the whole batch's gradient.{hint}"
            )
    return True
