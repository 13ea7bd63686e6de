"""The failures that a user can act on, and the words for their messages."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import partial
from typing import Any

YOUR_FRAMES = "Your code, innermost last:"


class BadInput(ValueError):
    """A setting, file or factory that cannot be used. The message says what to do."""


class Unsupported(RuntimeError):
    """A method that cannot run this model. The message says why, and what to change."""


class Mixed(Unsupported):
    """Samples that affect each other, or cannot be cut apart. No other method would mend that."""


class Moved(Unsupported):
    """A private piece of torch that this version of torch no longer has."""


class Skipped(Exception):
    """A case that this machine lacks the means, or the time, to run."""


class Wrong(Exception):
    """A result that differs from plain autograd's."""

    opening = "Not autograd's result"


def unknown(setting: str, value: object, choices: Iterable[str]) -> BadInput:
    names = sorted(choices)
    message = f"Unknown {setting} {value!r}. Choices: {', '.join(names) or 'none'}."
    for close in get_close_matches(str(value), names, n=1):
        message += f" Did you mean {close}?"
    return BadInput(message)


def counted(count: int, noun: str) -> str:
    """As in "1 step" and "1,200 steps"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def without_controls(text: str) -> str:
    """A user's text must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def summary(error: BaseException, limit: int = 300) -> str:
    """The error's type and its first paragraph, on one line."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    text = text if len(text) <= limit else text[:limit] + "…"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def name_of(function: Any) -> str:
    """Of a function, a partial's function or an object's class."""
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)


def spelling(value: Any) -> str:
    return re.sub(r"[- ]", "_", str(value).strip().lower())


def choice(choices: Iterable[str]) -> Callable[[str, Any], str]:
    names = list(choices)

    def read(setting: str, value: Any) -> str:
        for name in (value, spelling(value)):
            if name in names:
                return str(name)
        raise unknown(setting, value, names)

    return read
