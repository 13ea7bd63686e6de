"""How each global generator was last seeded, which the check's own draws would otherwise hide."""

import random
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from gradclock.torch_ext.patching import around

_MOST_SAVED = 256  # states that have not been restored


class Seed(NamedTuple):
    value: str = ""
    updates: int = 0  # before it was set

    def __str__(self) -> str:
        return self.value + (f" as set after update {self.updates:,}" if self.updates else "")


class _Generator:
    """A state that is saved and restored, as by `fork_rng`, takes its seed with it."""

    def __init__(self, updates: Callable[[], int]) -> None:
        self.updates, self.seed = updates, Seed()
        self.saved = deque[tuple[object, Seed]](maxlen=_MOST_SAVED)

    def watch(self, stack: ExitStack, module: Any, seed: str, save: str, restore: str) -> None:
        stack.enter_context(around(module, seed, self._seed))
        stack.enter_context(around(module, save, self._save))
        stack.enter_context(around(module, restore, self._restore))

    def _seed(self, plain: Any, *args: Any, **named: Any) -> Any:
        self.seed = Seed(" ".join(map(str, [*args, *named.values()])), self.updates())
        return plain(*args, **named)

    def _save(self, plain: Any, *args: Any, **named: Any) -> Any:
        state = plain(*args, **named)
        self.saved.appendleft((state, self.seed))
        return state

    def _restore(self, plain: Any, *args: Any, **named: Any) -> None:
        plain(*args, **named)
        given, *_ = *args, *named.values()
        for index, (state, seed) in enumerate(self.saved):
            if state is given:
                self.seed = seed
                del self.saved[index]
                return


class Seeds:
    """Until `stack` closes. `updates` counts them so far."""

    def __init__(self, stack: ExitStack, updates: Callable[[], int]) -> None:
        self.updates = updates
        self._python, self._numpy, self._torch, self._cuda = (_Generator(updates) for _ in range(4))
        self._python.watch(stack, random, "seed", "getstate", "setstate")
        self._numpy.watch(stack, np.random, "seed", "get_state", "set_state")
        for module in (torch, torch.random):
            self._torch.watch(stack, module, "manual_seed", "get_rng_state", "set_rng_state")
        for suffix in ("", "_all"):
            names = (name + suffix for name in ("manual_seed", "get_rng_state", "set_rng_state"))
            self._cuda.watch(stack, torch.cuda, *names)

    def of_torch(self) -> Seed:
        return Seed(str(torch.initial_seed()), self._torch.seed.updates)

    def of_cuda(self) -> Seed:
        return Seed(str(torch.cuda.initial_seed()), self._cuda.seed.updates)

    def set_in_training(self) -> tuple[Seed | None, ...]:
        """Python's and NumPy's, or None for one that was last set before the first update."""
        return tuple(
            each.seed if each.seed.updates else None for each in (self._python, self._numpy)
        )
