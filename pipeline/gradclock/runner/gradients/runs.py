"""Whether a case's result is what plain autograd gives. None of this is timed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gradclock.checks.agreement import Agreement
from gradclock.checks.difference import Difference, Tolerance, difference_of
from gradclock.checks.rule import (
    DOUBLE,
    REDUCED,
    ROUGH,
    SINGLE,
    WITHOUT_FLOAT64,
    beyond_spread,
    is_mostly_spread,
    judge,
    rounding_of,
    strictest,
)
from gradclock.devices import undisturbed
from gradclock.errors import Skipped, Wrong
from gradclock.methods.problem import Gradients
from gradclock.methods.reverse import Backward
from gradclock.results.records import UNCHECKED
from gradclock.runner.factories.built import BuiltCase
from gradclock.runner.gradients.perturbation import PERTURBATIONS, Perturbation
from gradclock.torch_ext import batch
from gradclock.torch_ext.randomness import WITHOUT_A_CONSTANT, ConstantDraws
from gradclock.torch_ext.samples import all_alike


def is_informative(built: BuiltCase) -> bool:
    """Whether plain autograd gives this batch a gradient that is finite and not zero."""
    try:
        with undisturbed(built.work.model), ConstantDraws():
            gradients = Backward(built.problem)(*built.problem.data)
    except (ValueError, AssertionError, RuntimeError):
        return False  # the model validates its inputs
    return not difference_of([gradients], [gradients]).why_vacuous()


def unchecked(why: str, remedy: str) -> Skipped:
    return Skipped(f"{UNCHECKED}: {why}. {remedy}.")


def kept(built: BuiltCase, rows: Callable[[BuiltCase], Iterable[Gradients]]) -> list[Gradients]:
    """Copies that outlast a later call, which starts from the same buffers and seed."""
    with undisturbed(built.work.model):
        return batch.map_tensors(torch.clone, list(rows(built)))


class CaseVerifier:
    """Holds one plain copy of the workload, which takes the subject's values before each use."""

    def __init__(self, subject: BuiltCase) -> None:
        self.subject, self.reduced = subject, subject.planned.case.precision in ("tf32", "bf16")
        self.reference = self._plain_copy()
        self.draws = self.reference.draws()
        self.random = not WITHOUT_A_CONSTANT.issuperset(self.draws)

    def _plain_copy(self, float64: bool = False) -> BuiltCase:
        return BuiltCase(
            self.subject.planned.changed(layout="as_built", precision="as_built"), float64
        )

    def _copy_of(self, subject: BuiltCase, float64: bool = False) -> BuiltCase:
        planned = self.subject.planned.changed(precision="as_built")
        return BuiltCase(planned, float64).adopt(subject).start()

    def _against_autograd(self, subject: BuiltCase, tolerance: Tolerance | None) -> Difference:
        """Without a tolerance, the subject computes as it is timed."""
        plain = self._plain_copy(float64=True) if subject.float64 else self.reference
        plain.adopt(subject)
        with undisturbed(subject.work.model):
            found = subject.found(self.random, in_full=tolerance is not None)
            difference = difference_of(found, plain.expected(self.random))

        def plainly() -> Iterator[Gradients]:
            return plain.adopt(subject).expected(self.random)

        if tolerance is None:
            return difference
        return beyond_spread(difference, tolerance, lambda: difference_of(plainly(), plainly()))

    def first(self) -> Agreement:
        if not self.reduced:
            return self._judge(self.subject, aged=False)
        agreement = self._judge(self._copy_of(self.subject), aged=False)
        return replace(agreement, rel_error=self._against_autograd(self.subject, None).whole)

    def again(self) -> None:
        """After timing, on changed weights and inputs, to find stale and piled-up results."""
        subject = self.subject
        self._safe_perturbation().apply(subject)
        try:
            if self.reduced or subject.has_rounding_recorded:
                self._require_same_as_fresh(subject, REDUCED, in_full=False)
            if not self.reduced:
                self._judge(subject, aged=True)
        except Wrong as wrong:
            if not self._agrees_with_its_own_state():
                raise Wrong(
                    f"it was right at first, but after timing, on changed weights and inputs, "
                    f"{wrong}. Look for a cached result, or for gradients that pile up"
                ) from None

    def _safe_perturbation(self) -> Perturbation:
        """The largest change that leaves a gradient to check."""
        for perturbation in PERTURBATIONS:
            perturbation.apply(trial := self.reference.adopt(self.subject))
            if is_informative(trial):
                return perturbation
        raise unchecked(
            "after any change to the weights the gradient is zero or not finite",
            "Look for a value at the edge of its range",
        )

    def _judge(self, subject: BuiltCase, aged: bool) -> Agreement:
        def in_float64() -> Difference:
            return self._against_autograd(self._copy_of(subject, float64=True), DOUBLE)

        def elsewhere(tolerance: Tolerance) -> Iterator[Difference]:
            perturbation = self._safe_perturbation()
            for seed in (1, 2, 3):
                other = self._copy_of(subject)
                replace(perturbation, strength=min(0.02, perturbation.strength), seed=seed).apply(
                    other
                )
                yield self._against_autograd(other, tolerance)

        rounding = rounding_of(subject.state())
        first = self._against_autograd(subject, strictest(rounding))
        agreement = judge(first, rounding, in_float64, elsewhere, amplified=subject.goal.trains)
        if aged and not first.within(strictest(rounding)):  # its copies would not have gone stale
            self._require_same_as_fresh(subject, WITHOUT_FLOAT64)
        agreement.notes += self._limits(subject, first, aged)
        return agreement

    def _limits(self, subject: BuiltCase, difference: Difference, aged: bool) -> Iterator[str]:
        """Refuse a check that could not have failed, and name what a weaker one left out."""
        data, trains = subject.problem.data, subject.goal.trains
        what = subject.goal.noun
        if why_vacuous := difference.why_vacuous():
            why = f"plain autograd's {what} {why_vacuous}, so any result would pass"
            raise unchecked(why, "Check the batch" + (" and the learning rate" if trains else ""))
        if rows := np.flatnonzero(difference.undefined.any(1)).tolist():
            if not is_informative(self.reference.adopt(subject)):
                why = f"plain autograd's gradient is not finite for sample {rows[0]}"
                raise unchecked(why, "Check the batch")
            yield f"Not checked: {len(rows)} samples whose own gradient is not finite."
        if subject.goal.per_sample and not aged:
            if all_alike(*data):
                raise unchecked("the samples are all equal", "Give each its own values")
            if batch.batch_size(*data) == 1:
                yield "One sample cannot show that a method keeps samples apart."
        if is_mostly_spread(difference):
            raise unchecked(f"plain autograd's {what} differs from call to call", "Seed it")
        if difference.loose:
            names = ", ".join(difference.loose[:3]) + (
                " and others" if len(difference.loose) > 3 else ""
            )
            yield f"Plain autograd's own {what} varies for {names}, held to that spread."

    def _require_same_as_fresh(
        self, subject: BuiltCase, tolerance: Tolerance, in_full: bool = True
    ) -> None:
        """The same arithmetic has no excuse for a different result."""
        fresh = BuiltCase(subject.planned).start().adopt(subject)
        found = partial(BuiltCase.found, random=self.random, in_full=in_full)
        with undisturbed(subject.work.model):
            difference = difference_of(found(subject), found(fresh))
        difference = beyond_spread(
            difference,
            tolerance,
            lambda: difference_of(*(kept(fresh.adopt(subject), found) for _ in range(2))),
        )
        if not difference.within(tolerance):
            raise Wrong(difference.worst(tolerance))

    def _agrees_with_its_own_state(self) -> bool:
        """Where a model has state that no copy can take on, autograd runs on the model itself."""
        subject = self.subject
        if subject.goal.per_sample or subject.goal.trains:
            return False
        found, expected = (
            partial(f, random=self.random) for f in (BuiltCase.found, BuiltCase.expected)
        )
        reference = self.reference.adopt(subject)
        step = difference_of(kept(reference, expected), kept(reference, expected))
        tolerance = Tolerance(4 * float(step.errors(SINGLE).max()), SINGLE.negligible)
        if step.within(SINGLE) or tolerance.close > ROUGH:
            return False
        return difference_of(kept(subject, found), kept(subject, expected)).within(tolerance)
