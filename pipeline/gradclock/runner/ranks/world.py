"""How our code on one rank agrees with that on the others.

It goes through a key-value store, so it never disturbs the order of the script's own collectives.
"""

import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gradclock import host
from gradclock.errors import counted

Value = TypeVar("Value")
_POLL_S = 3e-4


def shared_cores(ranks: int, threads: int) -> str:
    """A warning if so many ranks on this machine have to share them."""
    cores = host.usable_cores()
    if ranks == 1 or ranks * threads <= cores:
        return ""
    return (
        f"{ranks} ranks of {counted(threads, 'thread')} each had to share "
        f"{counted(cores, 'core')}, so they also waited for those. Use fewer ranks or threads."
    )


class World:
    """It has one rank, and needs no store, until `connect` is called."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.store: Any = None
        self.has_ended = False  # this rank's loop. It then takes no part in any round.
        self._rounds = 0

    def connect(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size

    def post(self, key: str, value: object = None) -> None:
        if self.size > 1:
            self.store.set(key, pickle.dumps(value))

    def has(self, key: str) -> bool:
        return self.size > 1 and self.store.check([key])

    def read(self, key: str) -> Any:
        """Once some rank has posted it."""
        while not self.has(key):
            time.sleep(_POLL_S)
        return pickle.loads(self.store.get(key))

    def end(self) -> None:
        self.has_ended = True
        self.post(f"ended/{self.rank}")

    def gather(self, value: Value, meanwhile: Callable[[], bool] = lambda: False) -> list[Value]:
        """The values of the ranks whose loops go on, which must all call it.

        While it waits it calls `meanwhile`, which returns whether it had something to do.
        """
        if self.size == 1 or self.has_ended:
            return [value]
        self._rounds += 1
        self.post(f"round/{self._rounds}/{self.rank}", value)
        values = []
        for rank in range(self.size):
            key = f"round/{self._rounds}/{rank}"
            while not (self.has(key) or self.has(f"ended/{rank}") or self.has_ended):
                if not meanwhile():
                    time.sleep(_POLL_S)
            if self.has(key):
                values.append(self.read(key))
        return values

    def on_any(self, holds: object) -> bool:
        """Whether it holds on any rank."""
        return any(self.gather(bool(holds)))

    def settle(self, value: Value, decide: Callable[[list[Value]], Any]) -> Any:
        """Once, at the end. The first rank alone holds all the values, and all get its decision."""
        self.post(f"last/{self.rank}", value)
        if not self.rank:
            self.post("decision", decide([self.read(f"last/{r}") for r in range(self.size)]))
        return self.read("decision")

    def part(self) -> None:
        """The store may live in the first rank's process, so that one is the last to go on."""
        self.post(f"parted/{self.rank}")
        for rank in range(1, self.size) if not self.rank else ():
            self.read(f"parted/{rank}")
