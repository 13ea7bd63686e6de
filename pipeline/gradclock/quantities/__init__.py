"""A file for each thing that can be computed, named as in `quantity=`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from functools import cache
from numbers import Real
from typing import Any, ClassVar, cast, get_type_hints

from torch import Tensor

from gradclock import plugins
from gradclock.errors import BadInput, Wrong
from gradclock.methods.base import Method
from gradclock.methods.problem import Goal, Gradients, Problem
from gradclock.methods.reverse import Backward

Quiet = Callable[[], AbstractContextManager[Any]]  # a context without the model's randomness


@dataclass(frozen=True)
class Quantity(Goal):
    """The defaults are those of the batch's gradient by the trainable weights.

    A subclass that is a dataclass has its fields as settings, as in `max_norm=1`.
    """

    yardstick: ClassVar = ""  # a quantity whose baseline is timed beside it
    waits: ClassVar[tuple[bool, ...]] = (True,)  # its phases are timed with each
    needs: ClassVar = "a trainable parameter", "Unfreeze one, or use quantity=input_gradient"
    compared_as: ClassVar = "gradient"  # what `compare` holds two workloads to
    explained_as: ClassVar = ""  # another quantity that `explain` follows in its place

    def not_compared(self) -> str:
        """What comparing two workloads by `compared_as` leaves out."""
        return (
            f"Only the batch's gradient was compared, not {self.name}."
            if self.name != self.compared_as
            else ""
        )

    def require_defined(self, problem: Problem, inputs: Any, targets: Any) -> list[str]:
        """Raise `Unsupported` where even the reference would be wrong. Returns any doubts."""
        return []

    def reference(self, problem: Problem, inputs: Any, targets: Any) -> Iterator[Gradients]:
        """The result by its definition, in rows that are compared one at a time."""
        yield Backward(problem)(inputs, targets)

    def rows(self, problem: Problem, result: Any, inputs: Any, targets: Any) -> Iterator[Gradients]:
        """A method's result as the same rows. Raises `Wrong` if it has another form."""
        return iter([by_name(result, list(problem.leaves()(inputs)[1]))])

    def expected(self, problem: Problem, quiet: Quiet) -> Iterator[Gradients]:
        """The reference, on the workload's own batch."""
        rows = self.reference(problem, *problem.data)
        while True:
            with quiet():
                row = next(rows, None)
            if row is None:
                return
            yield row

    def found(self, problem: Problem, method: Method, quiet: Quiet) -> Iterator[Gradients]:
        """A method's rows, on the workload's own batch."""
        with quiet():
            result = method(*problem.data)
        return self.rows(problem, result, *problem.data)

    def result_bytes(self, problem: Problem) -> int:
        """The result's size, where it may be too large to try."""
        return 0


def of(problem: Problem) -> Quantity:
    """The problem's goal, with what the checks need of it."""
    return cast(Quantity, problem.goal)


@cache
def kind(name: str) -> type[Quantity]:
    return plugins.load("quantities", name, Quantity)


def settings_of(name: str) -> list[str]:
    return [setting.name for setting in fields(kind(name))[1:]]


def named(name: str, settings: Mapping[str, object] | None = None) -> Quantity:
    """It takes those of the settings that are its own."""
    given = {k: v for k, v in (settings or {}).items() if k in settings_of(name)}
    for key, value in given.items():
        hint = get_type_hints(kind(name))[key]
        fits = not isinstance(hint, type) or isinstance(value, Real if hint is float else hint)
        if not fits or value != value:
            raise BadInput(
                f"{key}={value} cannot be used: quantity={name} takes one {hint.__name__}. "
                f"For several, write -m {key}=a,b."
            )
    return kind(name)(name, **given)


def by_name(result: Any, names: list[str]) -> Gradients:
    """A method's result, which may be a dict, a sequence in order, or a lone tensor."""
    if isinstance(result, Tensor):
        result = [result]
    if isinstance(result, Mapping):
        if strangers := [name for name in result if name not in names and result[name] is not None]:
            raise Wrong(f"it returned {strangers[0]!r}, which is not one of {', '.join(names[:6])}")
    elif isinstance(result, Iterable):
        result = list(result)
        if len(result) != len(names):
            raise Wrong(f"it returned {len(result)} tensors, not {len(names)}")
        result = dict(zip(names, result, strict=True))
    else:
        raise Wrong(f"it returned {result!r:.40}, not tensors in a list or a dict")
    for name, value in result.items():
        if value is not None and not isinstance(value, Tensor):
            raise Wrong(f"{name} is a {type(value).__name__}, not a tensor")
    return dict(result)
