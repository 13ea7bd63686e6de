"""A training step, from the loader to the optimizer. Its result is the change in the weights."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import ClassVar

from gradclock.methods.base import Method
from gradclock.methods.problem import Gradients, Problem
from gradclock.methods.training import Trainer
from gradclock.quantities import Quantity, Quiet
from gradclock.torch_ext.randomness import seed_all


class Step(Quantity):
    noun, baseline, trains = "update", "dataloader", True
    waits: ClassVar[tuple[bool, ...]] = (True, False)  # also with the usual, mistaken timer

    def not_compared(self) -> str:
        return "Their loaders and optimizers were not compared."

    def expected(self, problem: Problem, quiet: Quiet) -> Iterator[Gradients]:
        return self.found(problem, Trainer(problem), quiet)

    def found(self, problem: Problem, method: Method, quiet: Quiet) -> Iterator[Gradients]:
        """The weights are put back afterwards."""
        before = {name: p.detach().clone() for name, p in problem.trainable().items()}
        method.rewind()
        seed_all(0)
        phases = method.phases(*problem.data)
        done: str | None = "optimizer"
        while done:  # the loader keeps its seeded randomness
            with nullcontext() if done in ("optimizer", "data") else quiet():
                done = next(phases, None)
        update = {}
        for name, p in problem.trainable().items():
            update[name] = p.detach() - before[name]
            p.detach().copy_(before[name])
        return iter([update])
