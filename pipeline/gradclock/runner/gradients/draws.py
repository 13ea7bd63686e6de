"""Whether a method is as random as the model: the check without randomness cannot tell."""

import torch

from gradclock.checks.agreement import Agreement
from gradclock.checks.difference import difference_of
from gradclock.checks.rule import ROUGH
from gradclock.devices import undisturbed
from gradclock.errors import Skipped, Wrong
from gradclock.methods.problem import Gradients
from gradclock.runner.factories.built import BuiltCase
from gradclock.runner.gradients.runs import CaseVerifier, kept, unchecked
from gradclock.torch_ext.randomness import WITHOUT_A_CONSTANT, ConstantDraws


def _seeded(verifier: CaseVerifier) -> tuple[bool, bool]:
    """From one seed: whether the gradients agree, and whether as many numbers were drawn."""
    subject, states = verifier.subject, []

    def drawing(built: BuiltCase) -> list[Gradients]:
        rows = list(built.found(False) if built is subject else built.expected(False))
        states.append(built.device.random_state())
        return rows

    reference = verifier.reference.adopt(subject)
    difference = difference_of(kept(subject, drawing), kept(reference, drawing))
    return difference.whole <= ROUGH, torch.equal(*states)


def _drawn(verifier: CaseVerifier) -> list[str]:
    subject = verifier.subject
    with undisturbed(subject.work.model), ConstantDraws() as frozen:
        subject.inner(*subject.problem.data)
    return sorted(frozen.draws - WITHOUT_A_CONSTANT)


def _incomparable(drawn: list[str], due: list[str]) -> Skipped:
    why = f"it draws {' and '.join(drawn)}, where the model draws {' and '.join(due)}"
    return unchecked(why, "Draw them as the model does")


def verify_with_draws(verifier: CaseVerifier) -> Agreement:
    """The first check. A shipped method runs the model itself; a hand-written one may not."""
    due = [kind for kind in verifier.draws if kind not in WITHOUT_A_CONSTANT]
    is_own = bool(due) and verifier.subject.planned.method.is_own
    drawn = _drawn(verifier) if is_own else due
    if due and not drawn:
        raise Wrong(f"it leaves out the model's {' and '.join(due)}")
    try:
        agreement = verifier.first()
    except Wrong:
        if drawn != due:
            raise _incomparable(drawn, due) from None
        if (
            free := WITHOUT_A_CONSTANT.intersection(verifier.draws)
        ) and not verifier.subject.planned.method.is_own:
            raise unchecked(f"the model draws {min(free)}", "Draw them with torch.rand") from None
        raise
    agrees, drew_alike = _seeded(verifier) if is_own else (True, True)
    if not agrees and drawn == due and drew_alike:
        raise Wrong("with the same random draws its gradient is another. Look for a lost mask")
    if not agrees and drawn != due:
        raise _incomparable(drawn, due)
    if not agrees:
        agreement.notes.append(
            "Its random draws are not the model's, so their use was not checked."
        )
    elif due:
        agreement.notes.append("Checked without its randomness, and timed with it.")
    return agreement
