"""When torch was last seeded. A seed that is set again repeats draws that the check replaces."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradclock.torch_ext.patching import around


class Seed(NamedTuple):
    value: int
    updates: int  # before it was set

    def __str__(self) -> str:
        return (
            f"{self.value} as set after update {self.updates:,}"
            if self.updates
            else str(self.value)
        )


class Seeds:
    """A state that is saved and restored, as by `fork_rng`, takes its seed's age with it."""

    def __init__(self, stack: ExitStack, updates: Callable[[], int]) -> None:
        self.updates, self.set_at, self.saved = updates, 0, WeakIdKeyDictionary()
        for module in (torch, torch.random):
            stack.enter_context(around(module, "manual_seed", self._seed))
            stack.enter_context(around(module, "get_rng_state", self._save))
            stack.enter_context(around(module, "set_rng_state", self._restore))

    def current(self) -> Seed:
        return Seed(torch.initial_seed(), self.set_at)

    def _seed(self, plain: Any, seed: int) -> torch.Generator:
        self.set_at = self.updates()
        return plain(seed)

    def _save(self, plain: Any) -> Tensor:
        state = plain()
        self.saved[state] = self.set_at
        return state

    def _restore(self, plain: Any, new_state: Tensor) -> None:
        self.set_at = self.saved.get(new_state, self.set_at)
        plain(new_state)
