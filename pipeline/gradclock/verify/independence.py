"""Whether each sample has a gradient of its own: no sample may affect another."""

from dataclasses import replace
from typing import Any

from torch import nn

from gradclock.errors import Mixed, Unsupported
from gradclock.methods.layerwise import graph
from gradclock.methods.layerwise.losses import SampleLosses
from gradclock.methods.ownership.alone import sample_rows
from gradclock.methods.ownership.refusals import refusing_uncut
from gradclock.methods.ownership.tracker import Tracker
from gradclock.methods.problem import Problem
from gradclock.workloads import batch
from gradclock.workloads.samples import COUPLED, few_samples, refuse_batch_norm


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


def refuse_mixing(problem: Problem, inputs: Any, targets: Any) -> bool:
    """Follows the samples through the model and the loss. Returns whether no value steered them."""
    tracker, losses = Tracker(batch.batch_size(inputs, targets)), SampleLosses(problem, joined=True)
    with problem.restored():
        data = batch.cloned((inputs, targets))
        traced = losses.traced(problem, data[0], data[1], tracker)
        try:
            sample_rows(problem, losses.traced, traced, data)
        except Mixed:
            raise
        except Unsupported:  # this pass hides the samples, but each can still be run by itself
            return False
    return not (traced.trace.doubts or tracker.indices)


def require_independent(problem: Problem, inputs: Any, targets: Any) -> bool:
    """On a few samples. Returns whether that speaks for other batches."""
    refuse_batch_norm(problem.model)
    problem = replace(problem, learnt=dict(problem.learnt))
    few = few_samples(inputs, targets)
    size = batch.batch_size(*few)

    def whole() -> None:
        with problem.restored():
            problem.loss(*batch.cloned((inputs, targets)))

    with refusing_uncut(whole):
        lasts = size > 1 and refuse_mixing(problem, *few)
        with problem.restored():
            _refuse_rescaled_tables(problem, *few)
            problem.loss(*batch.cloned(batch.cut_out(few, slice(1), size)))
    return lasts
