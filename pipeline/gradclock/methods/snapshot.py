"""A model's state at one moment, to be put back after passes that were only trials."""

import random
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import is_
from typing import Any, Self
from weakref import WeakSet

import numpy as np
from torch import Tensor

from gradclock.methods.ownership import reads
from gradclock.methods.watch import Watch, has_memory, home, items_of, refill
from gradclock.torch_ext import batch, private

_SMALL = 1 << 16  # elements of a tensor that is quicker to copy than to guard


class _Large:
    """An array, list, dict or set that is too large for the watch, with a copy of what it holds."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.saved: Any = holder.copy() if isinstance(holder, np.ndarray) else items_of(holder)

    @staticmethod
    def can_change(holder: Any) -> bool:
        """An array that is mapped from a file may not fit in memory."""
        if type(holder) is np.ndarray:
            return holder.flags.writeable
        return isinstance(holder, dict | list | deque | set)

    def has_changed(self) -> bool:
        if isinstance(self.holder, np.ndarray):
            return self.holder.tobytes() != self.saved.tobytes()
        now = items_of(self.holder).values()
        return len(now) != len(self.saved) or not all(map(is_, now, self.saved.values()))

    def restore(self) -> None:
        if isinstance(self.holder, np.ndarray):
            self.holder[...] = self.saved
        elif self.has_changed():
            refill(self.holder, self.saved)


class State:
    """All that the watch reaches: attributes, containers, variables, arrays and tensors.

    It copies buffers and small tensors at once, and any other before a write within `guarding`.
    """

    def __init__(self, watch: Watch, buffers: Iterable[Tensor]) -> None:
        self.watch, own, self.is_written = watch, set(map(id, buffers)), False
        dense = (t for t in watch.tensors if has_memory(t) and not t.is_inference())
        self.tensors = [(t, private.write_count(t), t.data) for t in dense if batch.is_writable(t)]
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.uncopied = defaultdict[Any, list[Tensor]](list)  # by `home`
        for tensor, _, memory in self.tensors:
            if tensor.numel() <= _SMALL or id(tensor) in own:
                self.copies.append((memory, memory.clone()))
            else:
                self.uncopied[home(memory)].append(memory)
        self.large = list(map(_Large, filter(_Large.can_change, watch.hidden)))
        _STATES.add(self)

    def has_writes(self) -> bool:
        if self.is_written or any(large.has_changed() for large in self.large):
            return True
        return any(
            private.write_count(tensor) != count or home(tensor) != home(memory)
            for tensor, count, memory in self.tensors
        )

    def has_changed(self) -> bool:
        return self.has_writes() or self.watch.changed()

    def restore(self) -> None:
        """It counts as no write, so a graph that has saved one of these tensors stays valid."""
        self.watch.undo()
        for large in self.large:
            large.restore()
        for tensor, _, memory in self.tensors:
            if tensor.dtype == memory.dtype and not tensor.is_set_to(memory):
                tensor.data = memory
        for memory, value in self.copies:
            if memory.shape == value.shape:
                memory.copy_(value)


_STATES: WeakSet[State] = WeakSet()


def written_by(args: tuple, kwargs: dict) -> list[Any]:
    """The memory that an operator which works in place writes, as `home` gives it."""
    return [at for at in map(home, batch.tensors((args[:1], kwargs.get("out")))) if at]


def before_write(at: Any) -> None:
    """Have each state that holds this memory copy it."""
    for state in _STATES:
        state.is_written |= at in state.watch.homes
        state.copies += [(memory, memory.clone()) for memory in state.uncopied.pop(at, ())]


class CopyOnWrite(private.BesideCompiler):
    """It also sees a write through `.data` or `.numpy()`, which torch does not count."""

    def __enter__(self) -> Self:
        self.reads = reads.Reads()
        self.reads.report(reads.MEMORY, lambda tensor, _: before_write(home(tensor)))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.reads.undo()
        super().__exit__(*error)

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        if private.writes_an_argument(op):
            for at in written_by(args, kwargs):
                before_write(at)
        return op(*args, **kwargs)


def copying_on_write() -> AbstractContextManager[Any]:
    """`CopyOnWrite`, unless it is on already."""
    is_on = any(isinstance(mode, CopyOnWrite) for mode in private.active_modes())
    return nullcontext() if is_on else CopyOnWrite()


def guarding(state: State | None) -> AbstractContextManager[Any]:
    """Around the passes that this state is to undo."""
    return copying_on_write() if state and state.uncopied else nullcontext()


def generator_states(watch: Watch) -> list[tuple[Any, Any]]:
    """A setter, and what to give it: for Python's and NumPy's generators, and the model's own."""
    states: list[tuple[Any, Any]] = [(g.set_state, g.get_state()) for g in watch.torch_generators]
    states += (random.setstate, random.getstate()), (np.random.set_state, np.random.get_state())
    for generator in watch.generators:
        if isinstance(generator, random.Random):
            states.append((generator.setstate, generator.getstate()))
        elif isinstance(generator, np.random.RandomState):
            states.append((generator.set_state, generator.get_state()))
        else:
            bits = generator.bit_generator
            states.append((partial(setattr, bits, "state"), bits.state))
    return states
