"""Turning a private name that a version of torch has moved into a clear error."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
import torch.utils.checkpoint

from gradclock.errors import Moved, summary

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def moved(feature: str, error: Exception) -> Moved:
    return Moved(
        f"{feature} needs a private part of torch that torch {torch.__version__} has changed "
        f"({summary(error, 120)}). Upgrade gradclock, or install an earlier torch."
    )


def serves(feature: str) -> Callable[[Callable[Arguments, Value]], Callable[Arguments, Value]]:
    """Turn the function's own failure to find or call a name into `Moved`."""

    def decorate(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
        @wraps(function)
        def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, TypeError) as error:
                inner = error.__traceback__ and error.__traceback__.tb_next
                if inner and inner.tb_next:  # raised by what it called
                    raise
                raise moved(feature, error) from None

        return guarded

    return decorate
