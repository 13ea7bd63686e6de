"""Whether each sample has a gradient of its own: no sample may affect another."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from gradclock.errors import Mixed, Unsupported
from gradclock.methods.layerwise import graph
from gradclock.methods.layerwise.losses import SampleLosses
from gradclock.methods.ownership.alone import sample_rows
from gradclock.methods.ownership.backward import follow_backward
from gradclock.methods.ownership.refusals import refusing_uncut
from gradclock.methods.problem import Problem
from gradclock.methods.state import has_state
from gradclock.torch_ext import batch
from gradclock.torch_ext.samples import COUPLED, few_samples, refuse_batch_norm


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
                raise Mixed(
                    f"Layer {source.name!r} rewrites the rows that it looks up, and its weight has "
                    f"another use. That {COUPLED}. Untie the weight, or drop the layer's max_norm."
                )


def refuse_mixing(problem: Problem, inputs: Any, targets: Any, is_strict: bool = False) -> bool:
    """Follows the samples through the model and the loss. Returns whether no value steered them.

    `is_strict` is for a method that runs the samples together: it also refuses what stays in doubt.
    """
    losses = SampleLosses(problem, joined=not is_strict)
    tracker = losses.tracker(batch.batch_size(inputs, targets))
    with problem.restored():
        data = batch.cloned((inputs, targets))
        traced = losses.traced(problem, data[0], data[1], tracker)
        try:
            sample_rows(problem, losses.traced, traced, data)
            if is_strict and traced.has_own_backward():
                follow_backward(tracker, traced.result, list(problem.trainable().values()))
        except Mixed:
            raise
        except Unsupported:  # this pass hides the samples, but each can still be run by itself
            if is_strict:
                raise
            return False
    return not (traced.trace.doubts or tracker.indices)


def _whole(problem: Problem, inputs: Any, targets: Any) -> None:
    with problem.restored():
        problem.loss(*batch.cloned((inputs, targets)))


def require_cut(problem: Problem, inputs: Any, targets: Any) -> tuple[Any, Any]:
    """That the model runs on one sample, and has no layer that is known to mix. Returns a few."""
    refuse_batch_norm(problem.model)
    few = few_samples(inputs, targets)
    one = batch.cut_out(few, slice(1), batch.batch_size(*few))
    with refusing_uncut(partial(_whole, problem, inputs, targets)):
        has_state(problem, one[0])
        with problem.restored():
            _refuse_rescaled_tables(problem, *one)
    return few


def require_independent(problem: Problem, inputs: Any, targets: Any) -> bool:
    """On a few samples. Returns whether that speaks for other batches."""
    few = require_cut(problem, inputs, targets)
    problem = replace(problem, cache=dict(problem.cache))
    with refusing_uncut(partial(_whole, problem, inputs, targets)):
        return batch.batch_size(*few) > 1 and refuse_mixing(problem, *few)
