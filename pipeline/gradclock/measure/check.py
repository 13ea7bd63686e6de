"""Whether a case's result is what plain autograd gives. None of this is timed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

import numpy as np
import torch

from gradclock.errors import Wrong
from gradclock.measure.heartbeat import beat
from gradclock.measure.instance import Instance, is_writable
from gradclock.methods.discrepancy import (
    DOUBLE,
    ROUGH,
    SINGLE,
    Discrepancy,
    Tolerance,
    by_name,
    by_sample,
    discrepancy,
)
from gradclock.methods.problem import Gradients
from gradclock.methods.reverse import Backward
from gradclock.methods.training import Trainer
from gradclock.methods.verified import expected_rows, result_names
from gradclock.results.records import PER_SAMPLE
from gradclock.workloads import batch
from gradclock.workloads.loading import seed_all
from gradclock.workloads.randomness import Frozen, undisturbed

WITHOUT_FLOAT64 = Tolerance(3e-3, 1e-5)


@dataclass(frozen=True)
class Checked:
    rel_error: float
    tolerance: float
    note: str = ""


def _update(trainer: Any, instance: Instance, random: bool) -> list[Gradients]:
    """How one step or epoch changes the weights, from where they stand."""
    before = {name: p.detach().clone() for name, p in instance.problem.trainable().items()}
    trainer.rewind()
    seed_all(0)
    phases = trainer.phases()
    done: str | None = "optimizer"
    while done:  # the loader keeps its seeded randomness
        with Frozen() if random and done != "optimizer" else nullcontext():
            done = next(phases, None)
    update = {}
    for name, p in instance.problem.trainable().items():
        update[name] = p.detach() - before[name]
        p.detach().copy_(before[name])
    return [update]


def found(instance: Instance, random: bool) -> Iterable[Gradients]:
    """The method's result, a sample at a time."""
    problem = instance.problem
    seed_all(0)
    if instance.training:
        instance.activate()
        beat()
        return _update(instance.call, instance, random)
    result = instance.without_randomness(random)
    if problem.quantity in PER_SAMPLE:
        size = batch.batch_size(instance.work.inputs, instance.work.targets)
        return by_sample(by_name(result, result_names(problem)), size)
    return [by_name(result, list(problem.leaves()(instance.work.inputs)[1]))]


def expected(instance: Instance, random: bool) -> Iterator[Gradients]:
    """Plain autograd's result, a sample at a time."""
    problem, data = instance.problem, (instance.work.inputs, instance.work.targets)
    instance.activate()
    seed_all(0)
    beat()
    if instance.training:
        yield from _update(Trainer(problem), instance, random)
        return
    per_sample = problem.quantity in PER_SAMPLE
    rows = expected_rows(problem, *data) if per_sample else starmap(Backward(problem), [data])
    while True:
        with Frozen() if random else nullcontext():
            row = next(rows, None)
        if row is None:
            return
        yield row


def shake(instance: Instance, strength: float, seed: int) -> None:
    """Change the weights and the batch in place, keeping every sample a valid one."""
    generator = torch.Generator().manual_seed(seed)
    for p in instance.work.model.parameters():
        if p.is_floating_point() and is_writable(p):
            noise = torch.empty(p.shape[-1:], device="cpu").uniform_(-1, 1, generator=generator)
            p.detach().mul_(noise.mul_(strength).add_(1).to(p.device))
    if instance.training:  # its batches come from the loader
        return
    inputs, targets = instance.work.inputs, instance.work.targets
    size = batch.batch_size(inputs, targets)
    rows = batch.batched((inputs, targets), size)
    if all(map(is_writable, rows)):
        twins = [min(i | 1, size - 1) for i in range(size)]
        for tensor in rows:
            tensor.detach().copy_(tensor.detach()[twins])
    for tensor in batch.tensors(inputs):
        if tensor.is_floating_point() and is_writable(tensor) and (tensor != tensor.round()).any():
            tensor.detach().mul_(1 - strength)


class Checker:
    """Holds one plain copy of the workload, which takes the subject's values before each use."""

    def __init__(self, subject: Instance) -> None:
        self.subject = subject
        self.reference = self.plain_copy()
        self.random = self.reference.is_random()

    def copy(self, float64: bool = False, **changes: Any) -> Instance:
        entry = self.subject.entry
        return Instance(replace(entry, case=replace(entry.case, **changes)), float64)

    def plain_copy(self, float64: bool = False) -> Instance:
        return self.copy(float64, layout="as_built", precision="as_built")

    def copy_of(self, subject: Instance, float64: bool = False) -> Instance:
        return self.copy(float64, precision="as_built").adopt(subject).start()

    def against_autograd(self, subject: Instance) -> Discrepancy:
        plain = self.plain_copy(float64=True) if subject.float64 else self.reference
        reference = plain.adopt(subject)
        with undisturbed(subject.work.model):
            return discrepancy(found(subject, self.random), expected(reference, self.random))

    def first(self) -> Checked:
        subject = self.subject
        if subject.entry.case.precision == "as_built":
            return self._judge(subject, aged=False)
        twin = self.copy_of(subject)
        return replace(
            self._judge(twin, aged=False), rel_error=self.against_autograd(subject).whole
        )

    def again(self) -> Checked:
        """After timing, on changed weights and inputs, to find stale and piled-up results."""
        subject = self.subject
        shake(subject, self._safe_strength(), seed=0)
        try:
            if subject.entry.case.precision != "as_built":
                self._require_same_as_fresh(subject, Tolerance(3e-2, 1e-3))
                return Checked(0.0, 0.0)
            return self._judge(subject, aged=True)
        except Wrong as wrong:
            if not subject.training and (checked := self._judge_stateful()):
                return checked
            raise Wrong(
                f"it was right at first, but after timing, on changed weights and inputs, {wrong}. "
                "Look for a cached result, or for gradients that pile up"
            ) from None

    def _safe_strength(self) -> float:
        """The largest change under which the loss stays finite."""
        for strength in (0.2, 0.002):
            trial = self.reference.adopt(self.subject)
            shake(trial, strength, seed=0)
            try:
                if trial.problem.loss(trial.work.inputs, trial.work.targets).isfinite():
                    return strength
            except (ValueError, AssertionError, RuntimeError):
                continue  # the model validates its inputs
        return 0.0

    def _judge(self, subject: Instance, aged: bool) -> Checked:
        difference = self.against_autograd(subject)
        double = all(t.dtype == torch.float64 for t in subject.state() if t.is_floating_point())
        tolerance = DOUBLE if double else SINGLE
        if difference.within(tolerance):
            return Checked(difference.whole, tolerance.close)
        if double or difference.whole > ROUGH:
            raise Wrong(difference.worst(tolerance))
        if aged:
            self._require_same_as_fresh(subject, WITHOUT_FLOAT64)
        settled = attempt(lambda: self.against_autograd(self.copy_of(subject, float64=True)))
        if settled is None:
            return self._judge_on_several_batches(subject, difference)
        if not settled.within(DOUBLE):
            raise Wrong(f"{settled.worst(DOUBLE)}, even in float64")
        return Checked(difference.whole, DOUBLE.close, "A loose match, settled in float64.")

    def _judge_on_several_batches(self, subject: Instance, first: Discrepancy) -> Checked:
        """A ReLU falls the other way on some batches; a mistake shows on all of them."""
        types = {t.dtype for t in subject.state() if t.is_floating_point()}
        rounding = max(torch.finfo(dtype).eps for dtype in types)
        tolerance = WITHOUT_FLOAT64 if rounding < 1e-6 else Tolerance(4 * rounding, rounding)
        errors = [first.errors(tolerance)]
        for seed in (1, 2, 3):
            other = self.copy_of(subject)
            shake(other, min(0.02, self._safe_strength()), seed)
            errors.append(self.against_autograd(other).errors(tolerance))
        if np.min(errors, axis=0).max() > tolerance.close:
            raise Wrong(f"{first.worst(tolerance)}, and as far off on other batches")
        note = "A loose match that float64 could not settle, so it was checked on four batches."
        return Checked(first.whole, tolerance.close, note)

    def _require_same_as_fresh(self, subject: Instance, tolerance: Tolerance) -> None:
        """The same arithmetic has no excuse for a different result."""
        fresh = Instance(subject.entry).start().adopt(subject)
        with undisturbed(subject.work.model):
            difference = discrepancy(found(subject, self.random), found(fresh, self.random))
        if not difference.within(tolerance):
            raise Wrong(difference.worst(tolerance))

    def _judge_stateful(self) -> Checked | None:
        """Where a model has state that no copy can take on, autograd runs on the model itself."""
        subject, random = self.subject, self.random

        def once(instance: Instance, result: Callable[..., Iterable[Gradients]]) -> list[Gradients]:
            with undisturbed(instance.work.model):
                return list(result(instance, random))

        if subject.problem.quantity in PER_SAMPLE:
            return None
        reference = self.reference.adopt(subject)
        step = discrepancy(once(reference, expected), once(reference, expected))
        if step.within(SINGLE):
            return None
        tolerance = Tolerance(4 * float(step.errors(SINGLE).max()), SINGLE.negligible)
        difference = discrepancy(once(subject, found), once(subject, expected))
        if tolerance.close > ROUGH or not difference.within(tolerance):
            return None
        return Checked(
            difference.whole, tolerance.close, "The model's gradient changes with each call."
        )


def attempt(in_float64: Callable[[], Discrepancy]) -> Discrepancy | None:
    """None where the model or the method cannot run in float64, or has no room to."""
    try:
        return in_float64()
    except Wrong:
        raise
    except Exception:
        return None
