"""Gradients that no optimizer or caller reads."""

from collections.abc import Iterator

from gradclock.profiler.charges import Proof
from gradclock.profiler.evidence import Clue
from gradclock.profiler.ledger import Ledger, clue


def unread_gradients(book: Ledger) -> Iterator[Clue]:
    ops, goal, unread = book.ops, book.seen.goal, book.seen.trace.unread
    needed = {i: book.seconds[i] * (1 - ops[i].unused) for i in book.open if ops[i].unused}
    if not (needed and unread):
        return
    weights = sum(size for size, is_weight in unread if is_weight)
    cause = "unused"
    fix = "Run that part under torch.no_grad(), or freeze it with .requires_grad_(False)."
    if goal.of_inputs:
        cause = "unneeded_gradients"
        why = f"{weights:,} weights, and only the input's is wanted"
        fix = "Call model.requires_grad_(False), or use torch.autograd.grad(loss, inputs)."
    elif not weights:
        why = f"{sum(size for size, _ in unread):,} values that are not weights"
        fix = "Detach those tensors, or make them without requires_grad."
    elif goal.trains:
        why = f"{weights:,} weights that no optimizer holds"
        fix += " If they should learn, give them to the optimizer."
    else:
        why = f"{weights:,} weights that are not the model's"
        fix += " If they should learn, make them part of the model."
    site, charges = book.costliest(needed).site, book.charge("unused", needed)
    evidence = f"Backward computes the gradient of {why}."
    yield clue(site, charges, evidence, fix, cause=cause, proof=Proof.IF_TRIED)
