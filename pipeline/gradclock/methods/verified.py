"""Per-sample methods that prove themselves against the loop before they are trusted."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from gradclock.errors import Unsupported, Wrong
from gradclock.methods.discrepancy import (
    DOUBLE,
    ROUGH,
    SINGLE,
    Discrepancy,
    by_name,
    by_sample,
    discrepancy,
)
from gradclock.methods.independence import few_samples, in_float64, require_independent
from gradclock.methods.layerwise.engine import variants
from gradclock.methods.loop import each_sample, loop, norm
from gradclock.methods.problem import Call, Gradients, Problem, Watch
from gradclock.methods.reasons import why_not
from gradclock.methods.vmap import vmap
from gradclock.workloads import batch
from gradclock.workloads.randomness import Frozen, undisturbed

Builder = Callable[[Problem], Call]


def result_names(problem: Problem) -> list[str]:
    return ["norm"] if problem.quantity == "per_sample_norm" else list(problem.trainable())


def expected_rows(problem: Problem, inputs: Any, targets: Any) -> Iterator[Gradients]:
    """Each sample's gradient or norm, from plain autograd."""
    like = next(iter(problem.trainable().values()))
    for gradients in each_sample(problem, inputs, targets):
        wants_norm = problem.quantity == "per_sample_norm"
        yield {"norm": norm(gradients.values(), like)} if wants_norm else gradients


def _prove(problem: Problem, build: Builder, inputs: Any, targets: Any) -> None:
    def differ(problem: Problem, inputs: Any, targets: Any) -> Discrepancy:
        with undisturbed(problem.model):
            found = by_name(build(problem)(inputs, targets), result_names(problem))
        rows = by_sample(found, batch.batch_size(inputs, targets))
        return discrepancy(rows, expected_rows(problem, inputs, targets))

    with undisturbed(problem.model), Frozen():
        difference = differ(replace(problem, autocast=""), inputs, targets)
        if difference.within(SINGLE):
            return
        if difference.whole <= ROUGH and in_float64(problem, differ, inputs, targets).within(
            DOUBLE
        ):
            return
    raise Wrong(f"it disagrees with the loop: {difference.worst(SINGLE)}")


class Verified:
    """The first of several methods that agrees with the loop on a few samples.

    It chooses again when the model changes mode or layers, when the batch changes rank, and when
    the chosen method refuses a later batch.
    """

    def __init__(
        self, problem: Problem, offer: Callable[[], Sequence[tuple[str, Builder]]]
    ) -> None:
        self.problem, self.offer, self.candidates = problem, offer, offer()
        self.watch = Watch(problem.model)
        self.method = self.candidates[0][0]
        self.refusals: dict[str, str] = {}
        self._call: Call | None = None
        self._index = 0
        self._proved_on: Any = None

    def held_bytes(self) -> int:
        return getattr(self._call, "held_bytes", int)()

    def _choose(self, start: int, inputs: Any, targets: Any) -> Call:
        self._call = None
        if not self.problem.trainable():
            raise Unsupported("The model has no trainable parameter. Unfreeze one.")
        require_independent(self.problem, inputs, targets)
        few = few_samples(inputs, targets)
        count = batch.batch_size(*few)
        backwards = batch.take(few, list(reversed(range(count))), count)
        for index, (name, build) in list(enumerate(self.candidates))[start:]:
            try:
                if build is not loop:
                    _prove(self.problem, build, *few)
                    _prove(self.problem, build, *backwards)  # in case the model sorts its batch
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                self.refusals[name] = why_not(error, self.problem.quantity)
            else:
                self.refusals.pop(name, None)
                self._index, self.method, self._call = index, name, build(self.problem)
                return self._call
        raise Unsupported(self.refusals[self.candidates[-1][0]])

    def __call__(self, inputs: Any, targets: Any) -> Any:
        # One sample proves nothing about how samples are kept apart.
        kind = batch.batch_size(inputs, targets) > 1, [t.dim() for t in batch.tensors(inputs)]
        call = self._call
        if self.watch.changed() or call is None or kind != self._proved_on:
            self.candidates, self.refusals = self.offer(), {}
            call, self._proved_on = self._choose(0, inputs, targets), kind
        while True:
            try:
                return call(inputs, targets)
            except RuntimeError as error:
                last = self._index + 1 == len(self.candidates)
                if last or isinstance(error, torch.OutOfMemoryError):
                    raise
                self.refusals[self.method] = why_not(error, self.problem.quantity)
                call = self._choose(self._index + 1, inputs, targets)


def layerwise(problem: Problem, ghost: bool = False) -> Verified:
    return Verified(problem, lambda: variants(problem, ghost))


def auto(problem: Problem) -> Verified:
    ghost = problem.quantity == "per_sample_norm"
    return Verified(problem, lambda: [*variants(problem, ghost), ("vmap", vmap), ("loop", loop)])
