"""Putting code of ours in the place of torch's or Python's, for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def replaced(holder: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a class or a module. One that it only inherited is removed again."""
    own = dict(vars(holder))
    setattr(holder, name, value)
    try:
        yield
    finally:
        if name in own:
            setattr(holder, name, own[name])
        else:
            delattr(holder, name)


def around(holder: Any, name: str, handler: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Within the block, `handler` is called instead, with the plain function before the rest."""
    plain = getattr(holder, name)
    return replaced(holder, name, lambda *args, **named: handler(plain, *args, **named))
