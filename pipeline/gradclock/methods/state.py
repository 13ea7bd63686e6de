"""Finding out whether a forward pass changes its model, and which tensors it writes."""

from typing import Any

import torch
from torch import Tensor

from gradclock.methods.ownership.labels import home
from gradclock.methods.problem import Problem
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import OperatorMode, writes_an_argument


class _Writes(OperatorMode):
    """Copies each of these tensors before the first write to its memory, through `.data` too."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.memories = {at: (t, t.data) for t in tensors if (at := home(t))}
        self.copies: dict[Any, Tensor] = {}

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        if self.memories and writes_an_argument(op):
            for at in map(home, batch.tensors((args[:1], kwargs.get("out")))):
                if at in self.memories and at not in self.copies:
                    self.copies[at] = self.memories[at][1].clone()
        return op(*args, **kwargs)

    def undo(self) -> dict[int, bool]:
        """Returns the ids of those that changed, each with whether it was given other memory."""
        changed = {}
        for at, (tensor, memory) in self.memories.items():
            if at in self.copies and batch.is_writable(memory):
                memory.copy_(self.copies[at])
            if at in self.copies or home(tensor) != at:
                changed[id(tensor)] = home(tensor) != at
                tensor.data = memory
        return changed


def has_state(problem: Problem, inputs: Any) -> bool:
    """Whether a forward pass changes the model. The first call also fills `problem.written`."""
    if "state" not in problem.cache:
        with problem.restored(), torch.enable_grad():
            writes = _Writes([t for t in problem.current_watch().tensors if t.is_leaf])
            first = problem.state()
            try:
                with writes:
                    problem.forward(batch.cloned(inputs))
                    # An attribute that only the first pass sets is a cache.
                    watch = problem.watch().start()
                    problem.forward(batch.cloned(inputs))
                has_changed = first.has_writes() or watch.changed()
            finally:
                problem.written.update(written := writes.undo())
            problem.cache["state"] = has_changed or bool(written)
    return problem.cache["state"]
