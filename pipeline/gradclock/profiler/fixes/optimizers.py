"""The fix that gives an optimizer a faster kernel."""

from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from gradclock.profiler.fixes.base import LEAST_SHARE, Fix, Observed, place
from gradclock.torch_ext import private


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
        """Each optimizer is built as if it had been given the argument."""
        plain = Optimizer.__init__

        def build(optimizer: Optimizer, params: Any, defaults: dict[str, Any]) -> None:
            if self.name in defaults:
                defaults = defaults | {"foreach": None, self.name: True}
                if self.name == "fused":
                    private.unscale_in_kernel(optimizer)
            plain(optimizer, params, defaults)

        Optimizer.__init__ = build  # type: ignore[method-assign, assignment]
