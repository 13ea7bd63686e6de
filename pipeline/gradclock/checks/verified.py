"""For the functions: methods that are held to plain autograd first, and again after any change."""

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from typing import Any

import torch

from gradclock import devices
from gradclock.checks.independence import refuse_mixing
from gradclock.checks.model import ModelVerifier
from gradclock.errors import Mixed, Unsupported
from gradclock.methods.base import Method, as_method
from gradclock.methods.loop import loop
from gradclock.methods.problem import Builder, Problem
from gradclock.methods.reasons import OURS, is_fault, why_not
from gradclock.methods.reverse import Autograd, Backward
from gradclock.methods.snapshot import guarding
from gradclock.methods.state import has_state
from gradclock.methods.watch import Sight, has_memory
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import write_count

_PLAIN = (loop, Backward, Autograd)  # these are the references
_WHOLE = ("layerwise", "ghost")


class VerifiedMethod(Method):
    """The first of several methods that agrees with plain autograd.

    It chooses again when the model or the loss changes, when the batch changes kind, after any
    exception, and for as long as no batch has given a check that could have failed.
    """

    def __init__(
        self,
        problem: Problem,
        offer: Callable[[], Sequence[tuple[str, Builder]]],
        follows: Callable[[Any], object] | None = None,
        foreign: bool = False,
    ) -> None:
        """`follows` gives whatever else of the inputs the offer depends on.

        A `foreign` method takes it on trust that samples stay apart, so each batch is followed.
        """
        self.follows, self.foreign = follows, foreign
        self.problem, self.offer, self.candidates = problem, offer, offer()
        self.watch = problem.watch()
        self.method = self.candidates[0][0]
        self.refusals: dict[str, str] = {}
        self._lasts = self._cuts = False
        self._call: Method | None = None
        self._index = 0
        self._kind: Any = None
        self._rows: list[bool] = []  # which tensors had a row for each of several samples
        self._several = False  # whether the method has passed on more than one sample
        self._guard: Problem | None = None  # to follow each batch before the method runs
        self._is_strict = False
        self._neutral: list[tuple[torch.Tensor, float]] = []

    def held_bytes(self) -> int:
        return self._call.held_bytes() if self._call else 0

    def notes(self) -> list[str]:
        own = self._call.notes() if self._call else []
        if len(dict(self.candidates)) == 1 and self.follows is None:
            return own
        faults = (reason for reason in self.refusals.values() if OURS in reason)
        return [f"auto chose {self.method}.", *faults, *own]

    def is_current(self) -> bool:
        return self._lasts and all(_stamp(t) == stamp for t, stamp in self._neutral)

    def covers(self, inputs: Any, targets: Any) -> bool:
        return self._several or batch.batch_size(inputs, targets) == 1

    def settled(self, inputs: Any, targets: Any) -> Method:
        self(inputs, targets)
        assert self._call is not None
        return self._call

    def _choose(
        self, start: int, inputs: Any, targets: Any, news: Set[Any] = frozenset()
    ) -> Method:
        problem, verifier = self.problem, ModelVerifier(self.problem, inputs, targets)
        for index, (name, build) in list(enumerate(self.candidates))[start:]:
            if build not in _PLAIN:
                verifier.prepare()
            try:
                call = as_method(build(problem))
                verifier.require_independent(call)
                lasts = build in _PLAIN or verifier.verify(build, call.verified_once, news)
            except Exception as error:
                self._pass_over(name, error)
            else:
                self.refusals.pop(name, None)
                self._index, self.method, self._cuts = index, name, call.cuts_batch
                self._lasts = lasts or not problem.dynamic
                self._keep_watch(call, verifier.stays_apart)
                return call
        raise Unsupported(self.refusals[self.candidates[-1][0]])

    def _keep_watch(self, call: Method, stays_apart: bool | None) -> None:
        """A method that sees each pass for itself needs no watch on what Python may read."""
        problem, sees = self.problem, call.follows_samples or isinstance(call, Backward | Autograd)
        self.watch = problem.watch(Sight.LAYERS if sees else Sight.OBJECTS).start()
        checks = problem.dynamic and not sees
        self._neutral = _neutral(self.watch.tensors) if checks else []
        by_parts = problem.goal.per_sample or call.cuts_batch
        # Under vmap, an error that one sample causes is caught for all of them.
        self._is_strict = self.foreign or (self.method.startswith("vmap") and self.watch.may_catch)
        needs_guard = checks and by_parts and (self._is_strict or not stays_apart)
        self._guard = replace(problem, cache={}) if needs_guard else None

    def _pass_over(self, name: str, error: Exception) -> None:
        """A fault of ours ends a named method. `auto` goes on, and keeps the fault in view."""
        no_other = name == self.candidates[-1][0]
        if isinstance(error, Mixed | MemoryError | torch.OutOfMemoryError) or (
            no_other and is_fault(error)
        ):
            raise error
        self.refusals[name] = why_not(error, self.problem.goal.baseline)

    def _has_rows(self, tensors: list[torch.Tensor], size: int) -> list[bool]:
        """A tensor that the samples once shared stays shared, even if its length is the batch's."""
        for index, tensor in enumerate(tensors if size > 1 else []):
            if tensor.shape[:1] not in ((size,), (1,)):
                self.problem.shared.add((index, tensor.dim()))
        return [
            batch.is_batched(t, size) and (i, t.dim()) not in self.problem.shared
            for i, t in enumerate(tensors)
        ]

    def __call__(self, inputs: Any, targets: Any) -> Any:
        call = self._call
        size, tensors = batch.batch_size(inputs, targets), batch.tensors((inputs, targets))
        rows, others = self._has_rows(tensors, size), batch.others((inputs, targets))
        self._rows = rows if size > 1 else self._rows  # one sample cannot show which have rows
        # A flag may open a branch.
        kinds = [(t.dim(), t.dtype) for t in tensors]
        kind = self._rows, kinds, list(map(_gist, others)), self.follows and self.follows(inputs)
        self._call = None  # an exception may leave it in any state
        if call is None or kind != self._kind or self.watch.changed() or not self.is_current():
            call, self._several = None, False
        fresh, before = call is None or not self.covers(inputs, targets), self._index
        if (self.problem.goal.per_sample or self._cuts) and size > 1:
            # Only an engine that is already running hands the inputs to the model uncut.
            cut = 0 if fresh or self.method not in _WHOLE else len(batch.tensors(inputs))
            _refuse_ambiguous(tensors[cut:], rows[cut:], size)
        if call is None or fresh:
            self.problem.cache.clear()
            self.candidates, self.refusals, self._kind = self.offer(), {}, kind
            call = self._choose(0, inputs, targets)
        call, result, checked = self._run(call, inputs, targets)
        if fresh or checked:  # what forward itself writes is no reason to choose again
            self.watch.excuse_changes()
            self._several = size > 1 or (self._several and self._index == before)
        self._call = call
        return result

    def _run(self, call: Method, inputs: Any, targets: Any) -> tuple[Method, Any, bool]:
        """The method that ran in the end, its result, and whether that took another check."""
        problem, tensors = self.problem, batch.tensors((inputs, targets))
        restores = problem.dynamic and (problem.goal.per_sample or call.follows_samples)
        always_changes = restores and has_state(problem, inputs)
        by_parts = restores and not call.follows_samples
        state = problem.state() if always_changes or by_parts else None
        cache, writes, checked = problem.cache, list(map(write_count, tensors)), None
        while True:
            known, index, failure = len(cache), self._index, None
            problem.earlier[:] = [state] if state else []
            try:
                if self._guard and batch.batch_size(inputs, targets) > 1:
                    refuse_mixing(self._guard, inputs, targets, self._is_strict)
                with guarding(state):
                    result = call(inputs, targets)
                if len(cache) == known or index == checked:
                    break
            except RuntimeError as error:
                if self.candidates[index][1] in _PLAIN:
                    raise
                failure = error
            # It failed, or met what no check has, such as another way through the model.
            news = dict(cache.popitem() for _ in range(len(cache) - known))
            if restores and problem.earlier and not state:
                state = problem.earlier[0]
            if failure:
                if state:
                    state.restore()
                self._pass_over(self.method, failure)
                with problem.restored():  # a batch that fails here too is the caller's error
                    Backward(problem)(*batch.cloned((inputs, targets)))
            call = self._choose(index + bool(failure), inputs, targets, news.keys())
            checked = index
            if self._index == index and call.follows_samples:  # it would do the same again
                cache |= news
                break
            if state:
                state.restore()
            elif restores:
                state = problem.state()
            if writes != list(map(write_count, tensors)):
                raise Unsupported(
                    "This pass has to be repeated, and the model has changed its input in place. "
                    "Have it change a copy, or use method=loop."
                )
        problem.earlier.clear()
        may_change = always_changes or self._guard or self.method == "loop"
        if state and not call.follows_samples and (may_change or state.has_changed()):
            # Leave the model as one plain pass would.
            state.restore()
            with devices.keeping_random_state(devices.holding(tensors)):
                problem.loss(*batch.cloned((inputs, targets)))
        return call, result, checked is not None


def _gist(value: Any) -> Any:
    return bool(value) if isinstance(value, int | float) else type(value)


def _stamp(tensor: torch.Tensor) -> float:
    """Changes with each write. A lone number is read, as a write through `.data` is not counted."""
    return (
        float(tensor) if tensor.numel() == 1 and tensor.is_floating_point() else write_count(tensor)
    )


def _neutral(tensors: list[torch.Tensor]) -> list[tuple[torch.Tensor, float]]:
    """Masks of all 0 or all 1, and factors near either, hide a part of the model until written."""

    def hides(t: torch.Tensor) -> bool:
        if t.numel() == 1 and t.is_floating_point():
            return min(abs(float(t)), abs(float(t) - 1)) < 0.01
        return not t.any() or bool((t == 1).all())

    plain = (t for t in tensors if has_memory(t) and not (t.requires_grad or t.is_inference()))
    return [(t, _stamp(t)) for t in plain if hides(t)]


def _refuse_ambiguous(tensors: list[torch.Tensor], rows: list[bool], size: int) -> None:
    for tensor, has_rows in zip(tensors, rows, strict=True):
        if batch.is_batched(tensor, size) and not has_rows:
            raise Unsupported(
                f"A tensor of shape {tuple(tensor.shape)} was shared by the samples so far, and "
                f"now seems to have a row for each of the {size}. Give it a first dimension of 1."
            )
