"""The fix that gives an optimizer a faster kernel."""

from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradclock.profiler.fixes.base import LEAST_SHARE, Fix, Observed, place


class FasterKernel(Fix):
    """Its name is the optimizer's argument: `fused` or `foreach`."""

    rivals = "optimizer"

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        part, optimizers = seen.evidence.optimizer, seen.observer.steps.optimizers
        if not part or seen.share("optimizer") < LEAST_SHARE:
            return
        places = " and ".join(dict.fromkeys(place("at", seen.maker(o)) for o in optimizers))
        for option in part.options:
            yield cls(
                name=option,
                code=f"{option}=True",
                where=f"among the optimizer's arguments {places}",
                advice=f"Give {part.name} {option}=True.",
                clue=seen.clue("optimizer"),
                by_gradient=False,
            )

    def at_start(self) -> None:
        def change(optimizer: Optimizer, *_: Any) -> None:
            if not optimizer.state:  # as before its first step
                for group in optimizer.param_groups:
                    group.update({"foreach": None, self.name: True})

        register_optimizer_step_pre_hook(change)
