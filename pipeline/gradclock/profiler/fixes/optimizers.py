"""The fix that gives an optimizer a faster kernel."""

from collections.abc import Iterator

import torch

from gradclock.profiler.fixes.base import LEAST_SHARE, Edits, Fix
from gradclock.profiler.fixes.observed import Observed
from gradclock.profiler.patches.source import keyword


def _with_option(seen: Observed, option: str) -> Edits:
    for optimizer in seen.observer.steps.optimizers:
        is_trainers = type(optimizer) is torch.optim.AdamW and option == "fused"
        if is_trainers and not seen.observer.makers.is_direct(optimizer):
            yield from seen.library_argument("TrainingArguments", "optim", '"adamw_torch_fused"')
            continue
        yield from seen.set_argument(optimizer, option, "True")
        if option == "fused" and keyword(seen.constructor(optimizer).node, "foreach"):
            yield from seen.set_argument(optimizer, "foreach", "None")


class FasterKernel(Fix):
    """Its name is the optimizer's argument: `fused` or `foreach`."""

    rivals = "optimizer"
    phase = "optimizer"

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        part, share = seen.evidence.optimizer, seen.share("optimizer")
        for rank, option in enumerate(part.options if part and share >= LEAST_SHARE else (), 1):
            yield cls(
                name=option,
                edits=_with_option(seen, option),
                advice=f"Give {part and part.name} {option}=True.",
                clue=seen.clue("optimizer"),
                saves=0.75 * share / rank,
                by_gradient=False,
            )
