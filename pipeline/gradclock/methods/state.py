"""What a forward pass changes in a model: buffers, and attributes such as a pruned weight."""

from typing import Any

import torch

from gradclock.methods.problem import Problem
from gradclock.torch_private import write_count
from gradclock.workloads import batch


class State:
    def __init__(self, problem: Problem) -> None:
        self.watch = problem.current_watch()
        buffers = (b for b in problem.model.buffers() if not b.is_inference())
        self.buffers = [(b, write_count(b), b.detach().clone()) for b in buffers]

    def has_writes(self) -> bool:
        return any(write_count(b) != n for b, n, _ in self.buffers)

    def has_changed(self) -> bool:
        return self.has_writes() or bool(self.watch.changes())

    def restore(self) -> None:
        self.watch.undo()
        for buffer, writes, value in self.buffers:
            if write_count(buffer) != writes and buffer.shape == value.shape:
                buffer.detach().copy_(value)


def has_state(problem: Problem, inputs: Any) -> bool:
    if "state" not in problem.learnt:
        with problem.restored(), torch.enable_grad():
            first = State(problem)
            problem.forward(batch.cloned(inputs))  # an attribute that only this one sets is a cache
            watch = problem.watch().start()
            problem.forward(batch.cloned(inputs))
            problem.learnt["state"] = first.has_writes() or bool(watch.changes())
    return problem.learnt["state"]
