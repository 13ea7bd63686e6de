"""Whether a method is as random as the model: the check without randomness cannot tell."""

from collections.abc import Callable
from typing import Any

import torch

from gradclock.errors import Skipped, Wrong
from gradclock.measure.check import Checked, Checker, expected, found, unchecked
from gradclock.methods.discrepancy import ROUGH, discrepancy
from gradclock.workloads import batch
from gradclock.workloads.randomness import UNFROZEN, Frozen, undisturbed


def _seeded(checker: Checker) -> tuple[bool, bool]:
    """From one seed: whether the gradients agree, and whether as many numbers were drawn."""
    subject, sides = checker.subject, []
    pairs: list[tuple[Callable[..., Any], Any]] = [(found, subject), (expected, checker.reference)]
    checker.reference.adopt(subject)
    for result, instance in pairs:
        with undisturbed(instance.work.model):
            gradients = batch.map_tensors(torch.clone, list(result(instance, False)))
            state = torch.get_device_module(instance.device)
            sides.append((gradients, getattr(state, "get_rng_state", torch.get_rng_state)()))
    (ours, our_state), (theirs, their_state) = sides
    return discrepancy(ours, theirs).whole <= ROUGH, torch.equal(our_state, their_state)


def _drawn(checker: Checker) -> list[str]:
    subject = checker.subject
    with undisturbed(subject.work.model), Frozen() as frozen:
        subject.inner(subject.work.inputs, subject.work.targets)
    return sorted(frozen.draws - UNFROZEN)


def _incomparable(drawn: list[str], due: list[str]) -> Skipped:
    why = f"it draws {' and '.join(drawn)}, where the model draws {' and '.join(due)}"
    return unchecked(why, "Draw them as the model does")


def first_check(checker: Checker) -> tuple[Checked, str]:
    """Also a note. A shipped method runs the model itself; a hand-written one may not."""
    due = [kind for kind in checker.draws if kind not in UNFROZEN]
    is_own = bool(due) and not checker.subject.entry.method.target
    drawn = _drawn(checker) if is_own else due
    if due and not drawn:
        raise Wrong(f"it leaves out the model's {' and '.join(due)}")
    try:
        checked = checker.first()
    except Wrong:
        if drawn != due:
            raise _incomparable(drawn, due) from None
        if (free := UNFROZEN.intersection(checker.draws)) and checker.subject.entry.method.target:
            raise unchecked(f"the model draws {min(free)}", "Draw them with torch.rand") from None
        raise
    agrees, drew_alike = _seeded(checker) if is_own else (True, True)
    if not agrees and drawn == due and drew_alike:
        raise Wrong("with the same random draws its gradient is another. Look for a lost mask")
    if not agrees and drawn != due:
        raise _incomparable(drawn, due)
    if not agrees:
        return checked, "Its random draws are not the model's, so their use was not checked."
    return checked, "Checked without its randomness, and timed with it." * bool(due)
