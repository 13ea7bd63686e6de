"""What a script does with its weights once it has trained: it casts them, or loads them anew."""

from collections.abc import Iterable
from contextlib import ExitStack
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from gradclock.runner.training.moments import are_alike
from gradclock.runner.training.saves import Sample, sample_of
from gradclock.runner.training.state import State, Values, has_values, norm, values_of
from gradclock.torch_ext.patching import around
from gradclock.torch_ext.private import local_part


def is_cast(tensor: Tensor, values: Values, most: int | None, rounding: float) -> bool:
    """Whether it has these values, in a type that rounds more than any did in training."""
    own = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
    if own <= rounding or len(ours := values_of(tensor, most)) != len(values):
        return False
    return norm(ours, values) <= own * norm(values)


def is_in_a_spare(
    ours: Tensor, theirs: Values, own: list[Sample], other: list[Sample], tolerance: float
) -> bool:
    """Whether two sides' weights differ, and one side has the other's among its spares."""
    first, second = sample_of(ours), sample_of(torch.from_numpy(theirs))
    if are_alike(first, second, tolerance):
        return False
    sought = *product([first], other), *product([second], own)
    return any(are_alike(*both, tolerance) for both in sought)


class SpareModels:
    """Those beside the trained one, into which a script may put its best weights instead.

    Its hooks stay until `stack` closes.
    """

    def __init__(self, stack: ExitStack) -> None:
        self.filled: list[nn.Module] = []  # since it was last cleared
        for name in ("load_state_dict", "__setstate__"):
            stack.enter_context(around(nn.Module, name, self._fill))

    def _fill(self, plain: Any, module: nn.Module, *more: Any, **named: Any) -> Any:
        result = plain(module, *more, **named)
        self.filled.append(module)
        return result

    def samples(self, state: State, trained: Iterable[str]) -> list[Sample]:
        tensors = [t for name, t in state.tensors.items() if state.variables[name].is_registered]
        tensors += [local_part(weight) for module in self.filled for weight in module.parameters()]
        taken = {id(state.tensors.get(name)) for name in trained}
        spare = {id(t): t for t in tensors if id(t) not in taken and has_values(t)}
        return [sample_of(tensor) for tensor in spare.values() if tensor.is_floating_point()]
