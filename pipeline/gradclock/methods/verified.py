"""Methods that are held to plain autograd before they are trusted, and again after any change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gradclock.errors import Unsupported
from gradclock.methods.layerwise.engine import variants
from gradclock.methods.loop import loop
from gradclock.methods.problem import Builder, Call, Problem
from gradclock.methods.proof import Proof
from gradclock.methods.reasons import is_fault, why_not
from gradclock.methods.reverse import Backward, autograd
from gradclock.methods.vmap import vmap
from gradclock.results.records import PER_SAMPLE
from gradclock.workloads import batch

_PLAIN = (loop, Backward, autograd)  # these are the references


class Verified:
    """The first of several methods that agrees with plain autograd.

    It chooses again when the model or the loss changes, when the batch changes kind, after any
    exception, and for as long as no batch has given a proof that could have failed.
    """

    def __init__(
        self, problem: Problem, offer: Callable[[], Sequence[tuple[str, Builder]]]
    ) -> None:
        self.problem, self.offer, self.candidates = problem, offer, offer()
        self.watch = problem.watch()
        self.method = self.candidates[0][0]
        self.refusals: dict[str, str] = {}
        self.proved = False
        self._call: Call | None = None
        self._index = 0
        self._kind: Any = None
        self._shared: set[tuple[int, torch.Size]] = set()  # tensors that had no row per sample
        self._pinned = False

    def held_bytes(self) -> int:
        return getattr(self._call, "held_bytes", int)()

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """While a call is recorded, the choice stands."""
        self._pinned = True
        try:
            yield
        finally:
            self._pinned = False

    def _choose(self, start: int, inputs: Any, targets: Any) -> Call:
        problem, proof = self.problem, Proof(self.problem, inputs, targets)
        for index, (name, build) in list(enumerate(self.candidates))[start:]:
            if build not in _PLAIN:
                proof.prepare()
            try:
                meant = build in _PLAIN or proof.hold(build)
                call = build(problem)
            except Exception as error:
                self._pass_over(name, error)
            else:
                self.refusals.pop(name, None)
                self._index, self.method = index, name
                lasts = meant and proof.independent and not hasattr(call, "proved_each_call")
                self.proved = lasts or not problem.varying
                self.watch.start()
                return call
        raise Unsupported(self.refusals[self.candidates[-1][0]])

    def _pass_over(self, name: str, error: Exception) -> None:
        """A fault of ours ends a named method. `auto` goes on, and keeps the fault in view."""
        no_other = name == self.candidates[-1][0]
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or (
            no_other and is_fault(error)
        ):
            raise error
        self.refusals[name] = why_not(error, self.problem.quantity)

    def _refuse_ambiguous(self, tensors: list[torch.Tensor], size: int) -> None:
        for index, tensor in enumerate(tensors if size > 1 else []):
            if not batch.is_batched(tensor, size):
                self._shared.add((index, tensor.shape))
            elif (index, tensor.shape) in self._shared:
                raise Unsupported(
                    f"A tensor of shape {tuple(tensor.shape)} was shared by the samples so far, "
                    f"and now seems to have a row for each of the {size}. Give it a first "
                    "dimension of 1."
                )

    def __call__(self, inputs: Any, targets: Any) -> Any:
        call = self._call
        if self._pinned and call:
            return call(inputs, targets)
        # One sample proves nothing about how samples are kept apart.
        size, tensors = batch.batch_size(inputs, targets), batch.tensors((inputs, targets))
        kind = size > 1, [(t.dim(), t.dtype, t.shape[:1] == (size,)) for t in tensors]
        self._call = None  # an exception may leave it in any state
        fresh = call is None or not self.proved or kind != self._kind or self.watch.changed()
        if call is None or fresh:
            if self.problem.quantity in PER_SAMPLE:
                self._refuse_ambiguous(tensors, size)
            self.problem.learnt.clear()
            self.candidates, self.refusals, self._kind = self.offer(), {}, kind
            call = self._choose(0, inputs, targets)
        while True:
            try:
                result = call(inputs, targets)
                break
            except RuntimeError as error:
                if self.candidates[self._index][1] in _PLAIN:
                    raise
                self._pass_over(self.method, error)
                with self.problem.restored():  # a batch that fails here too is the caller's error
                    Backward(self.problem)(*batch.cloned((inputs, targets)))
                call, fresh = self._choose(self._index + 1, inputs, targets), True
        if fresh:  # what forward itself writes is no reason to choose again
            self.watch.excused = {change.slot for change in self.watch.changes()}
        self._call = call
        return result


def layerwise(problem: Problem, ghost: bool = False) -> Verified:
    return Verified(problem, lambda: variants(problem, ghost))


def auto(problem: Problem) -> Verified:
    ghost = problem.quantity == "per_sample_norm"
    return Verified(problem, lambda: [*variants(problem, ghost), ("vmap", vmap), ("loop", loop)])
