"""Knowing that a pass would only repeat the one before, so that its graph can serve again."""

from typing import Any

import torch
from torch import Tensor

from gradclock import devices
from gradclock.errors import Unsupported
from gradclock.methods.guards import describe, refuse_objects
from gradclock.methods.problem import Problem
from gradclock.methods.watch import has_memory
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import write_count
from gradclock.torch_ext.randomness import python_states


class Snapshot:
    """All that a pass reads, taken before it. Values count, as writing `.data` leaves no mark."""

    def __init__(self, problem: Problem, inputs: Any, targets: Any) -> None:
        self.watch, self.batch = problem.watch().start(), describe(inputs, targets)
        self.tensors = [*batch.tensors((inputs, targets)), *self.watch.tensors]
        self.usable = _can_follow(self.tensors, (inputs, targets))
        kept = self.tensors * self.usable
        self.writes = list(map(write_count, kept))
        self.values = [t.detach().clone() for t in kept]

    def _draws(self) -> list[bytes]:
        states = (device.random_state() for device in devices.holding(self.tensors))
        own = (generator.get_state() for generator in self.watch.torch_generators)
        drawn = sorted(state.numpy().tobytes() for state in (*states, *own))
        return [*drawn, python_states(*self.watch.generators)]

    def open(self) -> None:
        self.draws = self._draws()

    def close(self) -> None:
        """After the pass. One that drew random numbers is never repeated."""
        self.usable &= self._draws() == self.draws

    def holds(self, inputs: Any, targets: Any) -> bool:
        if not self.usable or self.watch.changed() or describe(inputs, targets) != self.batch:
            return False
        given = zip(batch.tensors((inputs, targets)), self.tensors, self.values, strict=False)
        return (
            self.writes == list(map(write_count, self.tensors))
            and all(map(torch.equal, self.tensors, self.values))
            and all(new is old or _stands_for(new, value) for new, old, value in given)
        )


def _stands_for(new: Tensor, value: Tensor) -> bool:
    return not new.requires_grad and has_memory(new) and torch.equal(new, value)


def _can_follow(tensors: list[Tensor], data: Any) -> bool:
    try:
        refuse_objects(data)
    except Unsupported:
        return False
    return all(has_memory(t) and not t.is_inference() for t in tensors)
