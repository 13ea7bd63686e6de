"""The weights that a script saves. Two that train alike may still leave different files."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import nn

from gradclock.runner.training.state import Values, has_values, norm, values_of
from gradclock.torch_ext import batch
from gradclock.torch_ext.patching import around

_SAMPLED = 64  # elements of each tensor
_MOST_FILES = 8  # the latest
_UNNAMED = "a checkpoint"  # as Lightning saves to memory first
_COMPILED = "_orig_mod."


class Severity(Enum):
    """What a mismatch between two files does to the verdict."""

    DIFFERS = auto()
    UNSURE = auto()  # the edit may mean to save later weights
    REMARK = auto()


class Saved(NamedTuple):
    """What a file was last given."""

    updates: int  # that had been made
    weights: list[tuple[object, Values]]  # each one's shape and type, and a sample
    keys: frozenset[str]  # of its modules' state

    def differs(self, other: "Saved", tolerance: float) -> bool:
        """One may hold more than the other, such as the optimizer's state, and in any order."""
        fewer, more = sorted((self.weights, other.weights), key=len)
        for kind, values in fewer:
            errors = [norm(values, theirs) for their_kind, theirs in more if their_kind == kind]
            if errors and min(errors) > tolerance * norm(values):
                return True
        return False

    @property
    def plain_keys(self) -> set[str]:
        return {key.replace(_COMPILED, "") for key in self.keys}


def _keys(saved: object) -> set[str]:
    """Of each state dict within it."""
    if not isinstance(saved, Mapping):
        return set()
    own = {str(key) for key, value in saved.items() if isinstance(value, torch.Tensor)}
    is_state = any(key.endswith("weight") for key in own)
    return own if is_state else set().union(*map(_keys, saved.values()))


class Saves:
    """Its hook stays until `stack` closes. `updates` gives their count so far."""

    def __init__(self, stack: ExitStack, updates: Callable[[], int]) -> None:
        self.updates = updates
        self.shapes: set[torch.Size] = set()  # of the trained weights
        self.files: dict[str, Saved] = {}  # by name, oldest first
        stack.enter_context(around(torch, "save", self._save))

    def _save(self, plain: Any, obj: Any, f: Any, *more: Any, **named: Any) -> Any:
        path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", _UNNAMED)
        tensors = obj.parameters() if isinstance(obj, nn.Module) else batch.tensors(obj)
        weights: list[tuple[object, Values]] = [
            ((tuple(tensor.shape), str(tensor.dtype)), values_of(tensor, _SAMPLED))
            for tensor in tensors
            if tensor.dim() > 1 and tensor.shape in self.shapes and has_values(tensor)
        ]
        if weights:
            name = os.path.basename(str(path))
            others = [item for item in self.files.items() if item[0] != name]
            self.files = dict(others[1 - _MOST_FILES :])
            self.files[name] = Saved(self.updates(), weights, frozenset(_keys(obj)))
        return plain(obj, f, *more, **named)

    @property
    def latest(self) -> dict[str, Saved]:
        """The named files that it has saved since its last update."""
        named = (item for item in self.files.items() if item[0] != _UNNAMED)
        return {name: saved for name, saved in named if saved.updates == self.updates()}

    def mismatches(
        self, original: Mapping[str, Saved], tolerance: float, has_ended: bool
    ) -> Iterator[tuple[Severity, str]]:
        """Until it `has_ended`, only among the files that both have just saved."""
        for name, ours in (self.files if has_ended else self.latest).items():
            is_last, other = ours.updates == self.updates(), f"it saves other values in {name}"
            if not (theirs := original.get(name)):
                rivals = original.values() if has_ended and is_last else ()
                if rivals and all(ours.differs(each, tolerance) for each in rivals):
                    yield Severity.UNSURE, f"{other} than the original does in any file"
                continue
            if ours.keys and ours.plain_keys < theirs.plain_keys:
                missing = min(theirs.plain_keys - ours.plain_keys)
                yield Severity.DIFFERS, f"it saves {name} without `{missing}`"
            elif ours.keys != theirs.keys and ours.plain_keys == theirs.plain_keys:
                yield (
                    Severity.REMARK,
                    f"Only one side's keys in {name} have `{_COMPILED}`, so the other cannot "
                    "load it. `model.compile()` leaves the keys as they are",
                )
            if not ours.differs(theirs, tolerance):
                continue
            if ours.updates == theirs.updates and name != _UNNAMED:
                yield Severity.DIFFERS, f"{other} than the original does"
            elif is_last or "best" in name.lower():
                yield Severity.UNSURE, f"{other} than the original, which saves at other times"
            else:
                yield Severity.REMARK, f"It saves at other times, so {name} holds other weights"
