"""One call of an operator, as a rule sees it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradclock.methods.ownership.labels import Owners

BY_POSITION = "picks by position from the samples' values, laid end to end"


def map_operands(function: Callable[[Any], Any], value: Any) -> Any:
    """On an operator's argument, which may be a list."""
    return list(map(function, value)) if isinstance(value, list) else function(value)


class Call(dict[str, Any]):
    """The arguments by name, with its owners in place of each tensor."""

    def __init__(
        self,
        arguments: dict[str, Any],
        results: list[Tensor],
        owners_of: Callable[[Tensor], Owners],
        read: Callable[[Tensor], np.ndarray],
    ) -> None:
        self.results, self._read = results, read
        self.operands: list[tuple[Owners, Tensor]] = []
        self.took_values = False  # then another call of the same shapes may come out otherwise

        def operand(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            self.operands.append((owners_of(value).view(), value))
            return self.operands[-1][0]

        super().__init__({name: map_operands(operand, value) for name, value in arguments.items()})

    @property
    def owners(self) -> list[Owners]:
        return [owners for owners, _ in self.operands]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the first result."""
        return tuple(self.results[0].shape)

    def tensor(self, operand: Owners) -> Tensor:
        return next(tensor for owners, tensor in self.operands if owners is operand)

    def read(self, operand: Owners | Tensor) -> np.ndarray:
        """Of an operand or a result. Reading them waits for the device."""
        self.took_values = True
        return self._read(operand if isinstance(operand, Tensor) else self.tensor(operand))


class Owned(NamedTuple):
    """What a rule finds. A rule that finds only the first result's owners may return just those."""

    results: list[Owners]  # any further result belongs to nobody
    terms: Owners | None = None  # of what a reduction puts together
    doubt: str = ""  # how the call may carry something of one sample to another, unseen
    picked: int | None = None  # the length of a result that depends on values


Rule = Callable[[Call], Owned | Owners]
