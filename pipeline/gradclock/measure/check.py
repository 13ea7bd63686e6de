"""Whether a case's result is what plain autograd gives. None of this is timed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gradclock.errors import Skipped, Wrong
from gradclock.measure.heartbeat import beat
from gradclock.measure.instance import Instance
from gradclock.measure.shaking import SHAKES, Shake
from gradclock.methods.discrepancy import DOUBLE, ROUGH, SINGLE, Discrepancy, Tolerance, discrepancy
from gradclock.methods.independence import all_alike
from gradclock.methods.problem import Gradients
from gradclock.methods.proof import expected_rows, found_rows
from gradclock.methods.reverse import Backward
from gradclock.methods.training import Trainer
from gradclock.results.records import PER_SAMPLE, UNCHECKED
from gradclock.workloads import batch
from gradclock.workloads.loading import seed_all
from gradclock.workloads.randomness import UNFROZEN, Frozen, undisturbed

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
    return found_rows(problem, result, instance.work.inputs, instance.work.targets)


def expected(instance: Instance, random: bool, seed: int = 0) -> Iterator[Gradients]:
    """Plain autograd's result, a sample at a time."""
    problem, data = instance.problem, (instance.work.inputs, instance.work.targets)
    instance.activate()
    seed_all(seed)
    beat()
    if instance.training:
        yield from _update(Trainer(problem), instance, random)
        return
    rows = expected_rows(problem, *data)
    while True:
        with Frozen() if random else nullcontext():
            row = next(rows, None)
        if row is None:
            return
        yield row


def is_informative(instance: Instance) -> bool:
    """Whether plain autograd gives this batch a gradient that is finite and not zero."""
    try:
        with undisturbed(instance.work.model), Frozen():
            gradients = Backward(instance.problem)(instance.work.inputs, instance.work.targets)
    except (ValueError, AssertionError, RuntimeError):
        return False  # the model validates its inputs
    return not discrepancy([gradients], [gradients]).blindness()


def _beyond_spread(
    difference: Discrepancy, tolerance: Tolerance, twice: Callable[[], Discrepancy]
) -> Discrepancy:
    """Excuse a tensor that is within four times of how far the reference differs from itself."""
    spread, excused = np.zeros_like(difference.norms[0]), difference
    for attempt in range(6):
        if excused.within(tolerance) or (attempt == 2 and not spread.any()):
            break
        spread = np.maximum(spread, twice().norms[0])
        excused = difference.excusing(4 * spread, tolerance)
    return excused


def unchecked(why: str, remedy: str) -> Skipped:
    return Skipped(f"{UNCHECKED}: {why}. {remedy}.")


class Checker:
    """Holds one plain copy of the workload, which takes the subject's values before each use."""

    def __init__(self, subject: Instance) -> None:
        self.subject = subject
        self.reference = self.plain_copy()
        self.draws = self.reference.draws()
        self.random = not UNFROZEN.issuperset(self.draws)

    def copy(self, float64: bool = False, **changes: Any) -> Instance:
        entry = self.subject.entry
        return Instance(replace(entry, case=replace(entry.case, **changes)), float64)

    def plain_copy(self, float64: bool = False) -> Instance:
        return self.copy(float64, layout="as_built", precision="as_built")

    def copy_of(self, subject: Instance, float64: bool = False) -> Instance:
        return self.copy(float64, precision="as_built").adopt(subject).start()

    def against_autograd(
        self, subject: Instance, tolerance: Tolerance | None = None
    ) -> Discrepancy:
        plain = self.plain_copy(float64=True) if subject.float64 else self.reference
        reference = plain.adopt(subject)

        def plainly() -> Iterator[Gradients]:
            return expected(reference.adopt(subject), self.random)

        with undisturbed(subject.work.model):
            difference = discrepancy(found(subject, self.random), expected(reference, self.random))
        if tolerance is None:
            return difference
        return _beyond_spread(difference, tolerance, lambda: discrepancy(plainly(), plainly()))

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
        self._safe_shake().apply(subject)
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

    def _safe_shake(self) -> Shake:
        """The largest change that leaves a gradient to check."""
        for shake in SHAKES:
            shake.apply(trial := self.reference.adopt(self.subject))
            if is_informative(trial):
                return shake
        raise unchecked(
            "after any change to the weights the gradient is zero or not finite",
            "Look for a value at the edge of its range",
        )

    def _evidence(self, subject: Instance, difference: Discrepancy, aged: bool) -> str:
        """Refuse a check that could not have failed, and name what a weaker one left out."""
        data, notes = (subject.work.inputs, subject.work.targets), []
        what = "update" if subject.training else "gradient"
        if blindness := difference.blindness():
            remedy = "Check the batch" + " and the learning rate" * subject.training
            raise unchecked(
                f"plain autograd's {what} {blindness}, so any result would pass", remedy
            )
        if rows := np.flatnonzero(difference.undefined.any(1)).tolist():
            if not is_informative(self.reference.adopt(subject)):
                why = f"plain autograd's gradient is not finite for sample {rows[0]}"
                raise unchecked(why, "Check the batch")
            notes.append(f"Not checked: {len(rows)} samples whose own gradient is not finite.")
        if subject.problem.quantity in PER_SAMPLE and not aged:
            if all_alike(*data):
                raise unchecked("the samples are all equal", "Give each its own values")
            if batch.batch_size(*data) == 1:
                notes.append("One sample cannot show that a method keeps samples apart.")
        if difference.loose:
            if difference.loose_share() > 0.5:
                raise unchecked(f"plain autograd's {what} differs from call to call", "Seed it")
            names = ", ".join(difference.loose[:3]) + " and others" * (len(difference.loose) > 3)
            notes.append(f"Plain autograd's own {what} varies for {names}, held to that spread.")
        return " ".join(notes)

    def _judge(self, subject: Instance, aged: bool) -> Checked:
        double = all(t.dtype == torch.float64 for t in subject.state() if t.is_floating_point())
        tolerance = DOUBLE if double else SINGLE
        difference = self.against_autograd(subject, tolerance)
        if difference.within(tolerance):
            checked = Checked(difference.whole, tolerance.close)
        else:
            checked = self._look_again(subject, difference, tolerance, aged)
        note = self._evidence(subject, difference, aged)
        return replace(checked, note=f"{checked.note} {note}".strip())

    def _look_again(
        self, subject: Instance, difference: Discrepancy, tolerance: Tolerance, aged: bool
    ) -> Checked:
        # An optimizer such as Adam blows up the rounding in a gradient that should be zero.
        if tolerance is DOUBLE or (difference.whole > ROUGH and not subject.training):
            raise Wrong(difference.worst(tolerance))
        if aged:
            self._require_same_as_fresh(subject, WITHOUT_FLOAT64)
        settled = attempt(lambda: self.against_autograd(self.copy_of(subject, True), DOUBLE))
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
        shake = self._safe_shake()
        for seed in (1, 2, 3):
            other = self.copy_of(subject)
            replace(shake, strength=min(0.02, shake.strength), seed=seed).apply(other)
            if not (difference := self.against_autograd(other, tolerance)).blindness():
                errors.append(difference.errors(tolerance))
        if np.min(errors, axis=0).max() > tolerance.close:
            raise Wrong(f"{first.worst(tolerance)}, and as far off on other batches")
        note = "A loose match that float64 could not settle, so it was checked on four batches."
        return Checked(first.whole, tolerance.close, note)

    def _require_same_as_fresh(self, subject: Instance, tolerance: Tolerance) -> None:
        """The same arithmetic has no excuse for a different result."""
        fresh = Instance(subject.entry).start().adopt(subject)

        def afresh() -> Iterable[Gradients]:
            return batch.map_tensors(torch.clone, list(found(fresh.adopt(subject), self.random)))

        with undisturbed(subject.work.model):
            difference = discrepancy(found(subject, self.random), found(fresh, self.random))
        difference = _beyond_spread(difference, tolerance, lambda: discrepancy(afresh(), afresh()))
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
