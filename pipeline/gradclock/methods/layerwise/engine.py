"""Each sample's gradient from one plain forward pass, and one backward pass that is cut short.

Nothing in the model is replaced, and its graph is read anew on each call.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

from gradclock.methods.base import Method
from gradclock.methods.layerwise import graph
from gradclock.methods.layerwise.backward import Pass
from gradclock.methods.layerwise.chain import Chain, is_chain
from gradclock.methods.layerwise.flow import Node
from gradclock.methods.layerwise.losses import SampleLosses
from gradclock.methods.layerwise.normalisation import precise_group_norm
from gradclock.methods.layerwise.pool import Pool
from gradclock.methods.layerwise.probe import NOTHING, probe
from gradclock.methods.layerwise.recurrent import Unfused
from gradclock.methods.layerwise.rows import Rows, owners_by
from gradclock.methods.layerwise.samples import SampleGradients
from gradclock.methods.layerwise.shares import Dense, FactoredGradient, Grams, compacted, summed
from gradclock.methods.layerwise.taps import Taps
from gradclock.methods.ownership.tracker import Tracker
from gradclock.methods.problem import Call, Problem
from gradclock.torch_ext import batch
from gradclock.torch_ext.layouts import image_format
from gradclock.torch_ext.private import is_tracing


def _channels_last(tensor: Tensor) -> Tensor:
    """With strides that say so even of one channel, so that each convolution keeps the layout."""
    layout = image_format(tensor) if tensor.is_floating_point() else None
    return tensor.to(memory_format=layout) if layout and not tensor.requires_grad else tensor


@contextmanager
def _adapted(channels_last: bool, unfused: bool) -> Iterator[None]:
    with (
        precise_group_norm() if channels_last else nullcontext(),
        Unfused() if unfused else nullcontext(),
    ):
        yield


def _gradient_owners(op: graph.Op, outputs: dict[int, Rows]) -> list[Any]:
    return [owners_by(shape, outputs.get(i, NOTHING)) for i, shape in enumerate(op.shapes)]


class Layerwise(Method):
    follows_samples = True

    def __init__(self, problem: Problem, ghost: bool, adapted: bool) -> None:
        self.problem, self.goal, self.weights = problem, problem.per_sample, problem.trainable()
        self.dense = not (ghost or self.goal.has_losses)
        self.channels_last, unfused = _helps(problem) if adapted else (False, False)
        context = partial(_adapted, self.channels_last, unfused) if adapted else nullcontext
        self.losses, self.pool = SampleLosses(problem, context), Pool()
        self.probed: list[list[Rows | None]] = []  # in the latest call
        self.trims: dict[str, bool] = {}  # as in the last layer of a model that reads one token

    def held_bytes(self) -> int:
        return self.pool.held_bytes()

    def for_capture(self, inputs: Any, targets: Any) -> Call:
        twin = copy.copy(self)
        twin.losses = copy.copy(self.losses)
        twin.losses.captured = True
        return twin

    def _is_eager(self) -> bool:
        return not (self.losses.captured or is_tracing())

    def _trimmed(self, name: str, shares: list[FactoredGradient]) -> list[FactoredGradient]:
        if not self.trims.get(name, True):
            return shares
        trimmed = [share.trimmed() for share in shares]
        self.trims[name] = any(map(is_not, trimmed, shares))
        return trimmed

    def _shares(
        self,
        losses: Tensor,
        tracker: Tracker,
        settle: Callable[[str, list[FactoredGradient]], None],
    ) -> None:
        ops, size = graph.read(losses, self.weights), len(losses)
        if not ops:
            return
        if size == 1:
            found = torch.autograd.grad(losses, [*self.weights.values()], allow_unused=True)
            for name, g in zip(self.weights, found, strict=True):
                if g is not None:
                    settle(name, [Dense(g.to_dense()[None])])
            return
        eager = self._is_eager()
        recorded, probed = iter(() if eager else self.probed), []

        def prober(node: Node, outputs: dict[int, Rows]) -> list[Rows | None]:
            with torch.no_grad():
                probed.append(probe(node, outputs, size, next(recorded, None)))
            return probed[-1]

        taps = Taps(ops, losses.output_nr, size, prober)
        custom = [(op.node, _gradient_owners(op, outputs)) for op, outputs in taps.custom]
        with tracker.around_nodes(custom):
            Pass(taps, lambda name, s: settle(name, self._trimmed(name, s)), eager).run(losses)
        self.probed = probed

    def __call__(self, inputs: Any, targets: Any) -> Any:
        if self.channels_last:
            inputs, targets = batch.replaced(
                (inputs, targets), given := batch.distinct(inputs), map(_channels_last, given)
            )
        tracker = self.losses.tracker(batch.batch_size(inputs, targets))
        losses = self.losses(inputs, targets, tracker)
        size, rows, kept, squares, grams = len(losses), {}, {}, [], Grams(self._is_eager())

        def form(name: str, shares: list[FactoredGradient]) -> None:
            p = self.weights[name]
            out = self.pool.lease(name, size, p) if p.element_size() > 2 else None
            rows[name] = summed(shares, out).reshape(size, *p.shape).to(p)

        def measure(name: str, shares: list[FactoredGradient]) -> None:
            shares, square = compacted(shares, grams)
            squares.append(square)
            if self.goal.has_losses:
                kept[name] = shares

        self._shares(losses, tracker, form if self.dense else measure)
        if self.dense:
            weights = self.weights.items()
            return self.goal.of_rows(
                {n: rows[n] if n in rows else p.new_zeros(size, *p.shape) for n, p in weights}
            )
        return self.goal.of_samples(SampleGradients(self.weights, kept, losses, squares))


def _helps(problem: Problem) -> tuple[bool, bool]:
    """Whether images would be faster channels-last, and whether a recurrent kernel is fused."""
    images = [p for p in problem.model.parameters() if p.dim() > 3]
    recurrent = any(isinstance(m, nn.RNNBase) for m in problem.model.modules())
    return bool(images) and images[0].is_cpu, recurrent


def variants(problem: Problem, ghost: bool) -> list[tuple[str, Callable[[Problem], Call]]]:
    """The engines to try, fastest first. A model that calls `view` may refuse channels-last."""
    engines: list[Callable[[Problem], Call]] = [
        partial(Layerwise, ghost=ghost, adapted=adapted)
        for adapted in ((True, False) if any(_helps(problem)) else (False,))
    ]
    if is_chain(problem) and ghost == problem.per_sample.norms_suffice:
        engines.insert(0, Chain)
    return [("ghost" if ghost else "layerwise", engine) for engine in engines]
