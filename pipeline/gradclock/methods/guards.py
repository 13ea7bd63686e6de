"""What a trace or a capture would bake in: values that Python held while it was recorded."""

import itertools
import sys
from collections.abc import Callable, Sized
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradclock.errors import Unsupported, name_of
from gradclock.methods.problem import Problem
from gradclock.methods.watch import PLAIN, Change, Sight, Watch
from gradclock.torch_ext import batch
from gradclock.torch_ext.private import is_transformed
from gradclock.torch_ext.randomness import PYTHON_DRAWS, python_states

_REMEDY = "which a recorded call cannot repeat. Keep that in tensors, or use an eager method."
_ONE = {"item", "__bool__", "__int__", "__float__", "__index__"}
_MANY = {"tolist", "numpy", "__array__"}


def _is_small(tensor: Tensor) -> bool:
    return not is_transformed(tensor) and tensor.numel() <= 4096


def _facts(t: Tensor) -> Any:
    return t.shape, t.stride(), t.dtype, t.device, t.requires_grad


def describe(inputs: Any, targets: Any) -> Any:
    """Everything about a batch that a trace or a capture bakes in."""
    if isinstance(inputs, Tensor) and isinstance(targets, Tensor):
        return _facts(inputs), _facts(targets), inputs is targets
    numbers = itertools.count()  # a tensor that is there twice shows its number twice
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return repr(batch.map_tensors(lambda t: (next(numbers), _facts(t)), (inputs, targets)))


def refuse_objects(tree: Any) -> None:
    """What an object of another class holds would be recorded as a constant."""
    if (items := batch.children(tree)) is not None:
        for item in items:
            refuse_objects(item)
    elif not isinstance(tree, Tensor | Enum | np.ndarray | np.generic | PLAIN):
        raise Unsupported(
            f"The batch holds a {type(tree).__name__}, whose contents a recorded call cannot "
            "follow. Pass tuples, dicts or dataclasses, or use an eager method."
        )


def refuse_hidden(watch: Watch) -> None:
    for value in watch.hidden:
        what = (
            f"of more than {watch.sight.value:,} items"
            if isinstance(value, Sized)
            else "that cannot be looked into"
        )
        raise Unsupported(
            f"The model or its loss reads a {type(value).__name__} {what}, so a recorded call "
            "would miss a change to it. Keep those values in a tensor, or use an eager method."
        )


class Recording(TorchFunctionMode):
    """Follows one call of the model, as it is recorded."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.watch = problem.watch(Sight.ALL).start()
        self.values = {id(t): t.detach().clone() for t in self.watch.tensors if _is_small(t)}
        self.draws = python_states(*self.watch.generators)
        self.used: set[int] = set()
        self.read: list[tuple[Tensor, Tensor]] = []  # state that Python read, and its value then
        self.written: list[Change] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        name = name_of(func)
        self.used.update(id(t) for t in batch.tensors((args, kwargs)))
        if name in _ONE | _MANY and id(args[0]) in self.values:
            self.read.append((args[0], self.values[id(args[0])]))
        elif name in _MANY:
            raise Unsupported(f"The model reads a tensor with {name}(), {_REMEDY}")
        return func(*args, **(kwargs or {}))

    def judge(self) -> None:
        """Afterwards: refuse a call that no recording can repeat."""
        if python_states(*self.watch.generators) != self.draws:
            raise Unsupported(f"The model draws {PYTHON_DRAWS}, {_REMEDY}")
        self.written = self.watch.changes()
        for change in self.written:
            # A tensor that forward only leaves behind, as weight_norm does, carries nothing over.
            if change.is_state or any(id(t) in self.used for t in batch.tensors(change.old)):
                what = change.slot[1] if isinstance(change.slot[1], str) else "a list"
                raise Unsupported(f"The model's forward changes {what} on each call, {_REMEDY}")
        if not self.guard()():
            raise Unsupported(f"The model's forward reads a tensor that it changes, {_REMEDY}")
        self.watch.undo()

    def guard(self) -> Callable[[], bool]:
        """Whether the tensors that Python read still hold the values that were baked in."""
        read = self.read
        return lambda: not read or all(torch.equal(now, then) for now, then in read)
