"""A model's state at one moment, to be put back after passes that were only trials."""

import random
from collections.abc import Container, Iterable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradclock.methods.watch import Watch, has_memory
from gradclock.torch_ext.batch import is_writable
from gradclock.torch_ext.private import write_count

_SMALL = 1 << 16  # elements of a tensor that is saved in case a later pass writes to it


class State:
    """All that the watch reaches: attributes, containers, variables, arrays and tensors.

    Of large tensors it copies only the buffers, and those whose ids are in `written`.
    """

    def __init__(self, watch: Watch, buffers: Iterable[Tensor], written: Container[int]) -> None:
        self.watch, own = watch, set(map(id, buffers))

        def may_change(t: Tensor) -> bool:
            is_small = not (isinstance(t, nn.Parameter) or t.requires_grad) and t.numel() <= _SMALL
            return is_small or id(t) in own or id(t) in written

        dense = (t for t in watch.tensors if has_memory(t) and not t.is_inference())
        saved = (t for t in dense if may_change(t) and is_writable(t))
        self.tensors = [(t, write_count(t), t.data, t.detach().clone()) for t in saved]

    def has_writes(self) -> bool:
        return any(write_count(tensor) != count for tensor, count, *_ in self.tensors)

    def has_changed(self) -> bool:
        return self.has_writes() or self.watch.changed()

    def restore(self) -> None:
        """It counts as no write, so a graph that has saved one of these tensors stays valid."""
        self.watch.undo()
        for tensor, _, memory, value in self.tensors:
            if tensor.dtype == memory.dtype and not tensor.is_set_to(memory):
                tensor.data = memory
            if memory.shape == value.shape:
                memory.copy_(value)


def generator_states(watch: Watch) -> list[tuple[Any, Any]]:
    """For each generator of random numbers that the model holds: a setter, and what to give it."""
    states: list[tuple[Any, Any]] = [(g.set_state, g.get_state()) for g in watch.torch_generators]
    for generator in watch.generators:
        if isinstance(generator, random.Random):
            states.append((generator.setstate, generator.getstate()))
        elif isinstance(generator, np.random.RandomState):
            states.append((generator.set_state, generator.get_state()))
        else:
            bits = generator.bit_generator
            states.append((partial(setattr, bits, "state"), bits.state))
    return states
