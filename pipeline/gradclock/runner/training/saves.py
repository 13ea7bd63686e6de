"""The weights that a script has saved. Two that train alike may still keep another epoch's."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from gradclock.runner.training.state import Values, has_values, norm, values_of
from gradclock.torch_ext import batch
from gradclock.torch_ext.patching import around

_SAMPLED = 64  # elements of each tensor
_MOST_FILES = 8  # the latest


class Saved(NamedTuple):
    """What a file was last given."""

    updates: int  # that had been made
    weights: list[tuple[object, Values]]  # each one's shape and type, and a sample

    def differs(self, other: "Saved", tolerance: float) -> bool:
        """One may hold more than the other, such as the optimizer's state, and in any order."""
        fewer, more = sorted((self.weights, other.weights), key=len)
        for kind, values in fewer:
            errors = [norm(values, theirs) for their_kind, theirs in more if their_kind == kind]
            if errors and min(errors) > tolerance * norm(values):
                return True
        return False


class Saves:
    """Its hook stays until `stack` closes. `updates` gives their count so far."""

    def __init__(self, stack: ExitStack, updates: Callable[[], int]) -> None:
        self.updates = updates
        self.shapes: set[torch.Size] = set()  # of the trained weights
        self.files: dict[str, Saved] = {}  # by name, oldest first
        stack.enter_context(around(torch, "save", self._save))

    def _save(self, plain: Any, obj: Any, f: Any, *more: Any, **named: Any) -> Any:
        path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", "")
        tensors = obj.parameters() if isinstance(obj, nn.Module) else batch.tensors(obj)
        weights = [t for t in tensors if t.dim() > 1 and t.shape in self.shapes and has_values(t)]
        if (name := os.path.basename(str(path))) and weights:
            others = [item for item in self.files.items() if item[0] != name]
            self.files = dict(others[1 - _MOST_FILES :])
            samples: list[tuple[object, Values]] = [
                ((tuple(t.shape), str(t.dtype)), values_of(t, _SAMPLED)) for t in weights
            ]
            self.files[name] = Saved(self.updates(), samples)
        return plain(obj, f, *more, **named)

    def difference(self, original: Mapping[str, Saved], tolerance: float) -> tuple[str, bool]:
        """Of what was saved after the last update, and whether the original saved that file then.

        If it did not, the edit may mean to save later weights.
        """
        for name, ours in self.files.items():
            twins = [original[name]] if name in original else list(original.values())
            is_last = ours.updates == self.updates()
            if is_last and twins and all(ours.differs(each, tolerance) for each in twins):
                is_sure = name in original and original[name].updates == ours.updates
                return f"it saves other weights in {name} than the original does", is_sure
        return "", False
