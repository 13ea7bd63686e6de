"""Putting a function of ours around a method of torch's or of Python's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def around(holder: Any, name: str, handler: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Within the block, `handler` is called instead, with the plain function before the rest."""
    plain = getattr(holder, name)
    return mock.patch.object(holder, name, lambda *args, **named: handler(plain, *args, **named))
