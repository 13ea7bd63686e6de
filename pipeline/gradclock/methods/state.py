"""Forward passes that change their model."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.problem import Problem
from gradclock.methods.snapshot import copying_on_write
from gradclock.torch_ext import batch
from gradclock.torch_ext.patching import replaced
from gradclock.torch_ext.private import is_transformed

READS_SIZES = "reads sizes"  # in `problem.cache`, beside "state"


def has_state(problem: Problem, inputs: Any) -> bool:
    """Whether a forward pass changes the model."""
    if "state" not in problem.cache:
        with problem.restored(), torch.enable_grad():
            first = problem.state()
            with copying_on_write():
                problem.forward(batch.cloned(inputs))
                # An attribute that only the first pass sets is a cache.
                watch = problem.watch().start()
                problem.forward(batch.cloned(inputs))
            problem.cache["state"] = first.has_writes() or watch.changed()
            problem.cache[READS_SIZES] = watch.reads_sizes
    return problem.cache["state"]


def refusing_data_assignment() -> AbstractContextManager[None]:
    """Around `torch.func`: a tensor that is given the memory of its stand-in ends the process."""
    plain: Any = Tensor.data

    def guarded(tensor: Tensor, value: Tensor) -> None:
        if is_transformed(value):
            raise Unsupported("Under vmap, forward cannot assign to .data. Use method=loop.")
        plain.__set__(tensor, value)

    return replaced(Tensor, "data", property(plain.__get__, guarded))
