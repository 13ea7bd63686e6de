"""Conditions on a tensor's values, in code that may be traced or captured.

A recording cannot read a value, and an assertion that fails on a GPU ends the process. So a
recording returns its conditions beside its result, and the host tests them after each replay.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gradclock.errors import Unsupported

Conditions = dict[str, Tensor]  # by the message for its failure
_collecting: list[dict[str, list[Tensor]]] = []  # not by thread, as a GPU's backward has its own


def require(condition: Tensor, message: str) -> None:
    """Raise `Unsupported` if it is false. Within `with_conditions`, leave that to its caller."""
    if _collecting:
        _collecting[-1].setdefault(message, []).append(condition)
    elif not condition:
        raise Unsupported(message)


def with_conditions(call: Callable[..., Any], *args: Any) -> tuple[Any, Conditions]:
    """The call's result, and what it required, still untested."""
    _collecting.append({})
    try:
        result = call(*args)
    finally:
        found = _collecting.pop()
    return result, {message: reduce(torch.logical_and, each) for message, each in found.items()}


def tested(result: Any, conditions: Conditions) -> Any:
    """The result, once each of its conditions has been required."""
    for message, condition in conditions.items():
        require(condition, message)
    return result
