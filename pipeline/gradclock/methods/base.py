"""What every way of computing a quantity can be asked."""

from collections.abc import Callable, Iterator
from typing import Any

from gradclock.methods.problem import Call


class Method:
    """Call it with `(inputs, targets)`. Only `__call__` has no default."""

    has_phases = False
    cuts_batch = False  # whether it runs the model on parts of the batch
    follows_samples = False  # whether each call sees for itself that they stay apart
    verified_once = True  # false if agreeing with autograd on one batch says little of the next

    def __call__(self, inputs: Any, targets: Any) -> Any:
        raise NotImplementedError

    def phases(self, inputs: Any, targets: Any) -> Iterator[str]:
        """With `has_phases`: make a call, and yield each phase's name as it ends."""
        raise NotImplementedError

    def part(self, inputs: Any, targets: Any) -> tuple[Callable[[], Any], int] | None:
        """For a method that may take hours: a piece of a call, and how many such it takes."""
        return None

    def reset(self) -> None:
        """Undo what calls changed in the model."""

    def rewind(self) -> None:
        """Start again from the first batch, with a new optimizer."""

    def calls_ahead(self) -> int:
        """For how many calls other processes prepare the data while it waits."""
        return 0

    def held_bytes(self) -> int:
        """The memory that it keeps between calls."""
        return 0

    def samples(self) -> int | None:
        """How many the latest call took, if not the batch that it was given."""
        return None

    def notes(self) -> list[str]:
        return []

    def is_current(self) -> bool:
        """Whether what it learnt of the model still holds, so that a recording of it does."""
        return True

    def covers(self, inputs: Any, targets: Any) -> bool:
        """Whether the batches that it was checked on speak for this one."""
        return True

    def settled(self, inputs: Any, targets: Any) -> "Method":
        """Get ready for this batch, and return what a recording should run: it has no checks."""
        self(inputs, targets)
        return self

    def for_capture(self, inputs: Any, targets: Any) -> Call:
        """The same, made fit to run on a stream of its own."""
        return self


class _Function(Method):
    def __init__(self, function: Call) -> None:
        self.function = function

    def __call__(self, inputs: Any, targets: Any) -> Any:
        return self.function(inputs, targets)


def as_method(call: Call) -> Method:
    """A plain function is a method too."""
    return call if isinstance(call, Method) else _Function(call)
