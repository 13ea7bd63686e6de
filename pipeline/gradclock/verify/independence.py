"""Whether each sample has a gradient of its own: no sample may affect another."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradclock import quantities
from gradclock.errors import Unsupported, summary
from gradclock.methods.layerwise import graph
from gradclock.methods.layerwise.replay import ordered
from gradclock.methods.layerwise.scalars import Scalars, Step
from gradclock.methods.loop import each_sample
from gradclock.methods.problem import Gradients, Problem, substituted
from gradclock.methods.reverse import Backward
from gradclock.pickling import name_of
from gradclock.quantities.per_sample import filled
from gradclock.verify.difference import thinned
from gradclock.workloads import batch
from gradclock.workloads.frames import defined_at
from gradclock.workloads.randomness import PYTHON_DRAWS, Frozen, python_states
from gradclock.workloads.samples import COUPLED, all_alike, few_samples, refuse_batch_norm

_PRIME = 16381  # so that no weight's rows line up with it
_SEQUENTIAL = nn.RNNBase, nn.MultiheadAttention
_BATCH_FIRST = (
    " The batch is cut into samples by its first dimension. If that is the sequence, put the batch "
    "first, and transpose inside the model."
)


def in_float64(problem: Problem, function: Callable[..., Any], inputs: Any, targets: Any) -> Any:
    """`function(problem, inputs, targets)` on float64 copies, the model left untouched."""
    loss_fn = problem.work.loss_fn
    parts = {"model": problem.model} | ({"loss": loss_fn} if isinstance(loss_fn, nn.Module) else {})
    both = nn.ModuleDict(parts)
    wide = {name: batch.widen(t) for name, t in (*both.named_parameters(), *both.named_buffers())}
    data = batch.map_tensors(batch.widen, (inputs, targets))
    return substituted(both)(wide, lambda: function(replace(problem, autocast=""), *data))


def _joined(problem: Problem, gradients: Gradients) -> Tensor:
    whole = filled(gradients, problem.trainable()).values()
    pieces = [thinned(g, 1 << 17).cpu().double() for g in whole]
    return torch.cat(pieces).nan_to_num(0.0)  # an ignored sample's mean loss is 0/0


def _by_term(problem: Problem, inputs: Any, targets: Any) -> Iterator[Tensor]:
    """The gradient of each sum in each sample's own loss."""
    size, weights = batch.batch_size(inputs, targets), problem.trainable()
    for i in range(size):
        data = batch.cloned(batch.cut_out((inputs, targets), slice(i, i + 1), size))
        with problem.restored():
            with (noted := Scalars(1)):
                root = noted.step_of(problem.loss(*data))
            for step in ordered([root] if type(root) is Step else []):
                reduces = any(isinstance(t, Tensor) and t.dim() for t in step.leaves)
                if reduces and step.value.requires_grad:
                    found = torch.autograd.grad(
                        step.value.sum(), [*weights.values()], retain_graph=True, allow_unused=True
                    )
                    yield _joined(problem, dict(zip(weights, found, strict=True)))


def _folded(gradient: Tensor) -> Tensor:
    """A short vector to which every value adds, as a loss may have hundreds of terms."""
    return F.pad(gradient, (0, -len(gradient) % _PRIME)).view(-1, _PRIME).sum(0)


def _outside(together: Tensor, parts: list[Tensor]) -> float:
    """The share of a gradient that no weighted sum of the parts gives."""
    columns = F.normalize(torch.stack(parts, dim=1), dim=0, eps=1e-300)
    weights = torch.linalg.lstsq(columns, together[:, None], 1e-6, driver="gelsd").solution
    return float((together - (columns @ weights)[:, 0]).norm() / together.norm())


def _unexplained(problem: Problem, inputs: Any, targets: Any) -> float:
    """The share of the batch's gradient that the samples' own do not give. NaN if it has none."""
    with problem.restored():
        together = _joined(problem, Backward(problem)(*batch.cloned((inputs, targets))))
    alone = [_joined(problem, g) for g in each_sample(problem, inputs, targets)]
    if not together.any():
        return math.nan
    if (off := _outside(together, alone)) < 1e-5:
        return off
    # Terms that are averaged differently, as over tokens and over samples, mix nothing.
    parts = chain(alone, _by_term(problem, inputs, targets))
    return _outside(_folded(together), list(map(_folded, parts)))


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
            unexplained = _unexplained(problem, *few)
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
            independent = in_float64(problem, _unexplained, *few) <= 1e-5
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
