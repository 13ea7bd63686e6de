"""Telling the user's code from ours, torch's and other libraries'."""

import inspect
import os
import re
import sys
import sysconfig
import traceback
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from gradclock.errors import YOUR_FRAMES, BadInput, Unsupported, summary

Line = tuple[str, int]
HIDDEN, LIBRARY, USER = 0, 1, 2
PACKAGE = Path(__file__).parents[1]
# Inductor names a file by its hash, in a cache folder that may have any name.
_GENERATED = re.compile(r"^<frozen|^<eval_with_key|torchinductor|/(\w\w)/c\1\w{49}\.py$")


@cache
def rank(filename: str) -> int:
    """USER for the user's files and built-in models, LIBRARY for installed packages but torch."""
    path = Path(filename)
    if path.is_relative_to(PACKAGE):
        return USER if path.parent == PACKAGE / "sweeps" / "models" else HIDDEN
    if _GENERATED.search(filename) or path.is_relative_to(Path(torch.__file__).parent):
        return HIDDEN
    if {"site-packages", "dist-packages"} & set(path.parts):
        return LIBRARY
    return HIDDEN if path.is_relative_to(sysconfig.get_path("stdlib")) else USER


def rank_of(frame: FrameType) -> int:
    """The methods that Python writes for a dataclass or a named tuple are nobody's lines."""
    code = frame.f_code
    if code.co_filename == "<string>":
        home = frame.f_globals.get("__name__", "")
        if "__create_fn__" in code.co_qualname or home.startswith("namedtuple_"):
            return HIDDEN
    return rank(code.co_filename)


def shown(filename: str) -> str:
    """A path as a user would type it, and with nothing of this machine in it if it is ours."""
    path = Path(filename)
    if path.is_relative_to(PACKAGE):
        return str(path.relative_to(PACKAGE.parent))
    if "site-packages" in path.parts:
        return str(Path(*path.parts[path.parts.index("site-packages") + 1 :]))
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else filename


@cache
def _is_custom_forward(code: CodeType) -> bool:
    kinds: list[Any] = [torch.autograd.Function] if code.co_name == "forward" else []
    for kind in kinds:
        if getattr(inspect.unwrap(kind.forward), "__code__", None) is code:
            return True
        kinds += kind.__subclasses__()
    return False


def calling_line(outside_functions: bool = False, start: FrameType | None = None) -> Line | None:
    """The innermost line on the stack that is the user's, or failing that a library's.

    With `outside_functions`, a line in a custom autograd function gives way to its `apply` call.
    """
    frame: FrameType | None = start or sys._getframe(1)
    library = None
    while frame is not None:
        inside = outside_functions and _is_custom_forward(frame.f_code)
        kind = HIDDEN if inside else rank(frame.f_code.co_filename)
        if kind == USER:
            return frame.f_code.co_filename, frame.f_lineno
        if kind == LIBRARY and library is None:
            library = frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return library


def located(error: BaseException, otherwise: str = "") -> str:
    """The error on one line, after the user's file and line that raised it."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{shown(error.filename)}:{error.lineno}: SyntaxError: {error.msg}"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if rank(f.filename) == USER]
    where = f"{shown(frames[-1].filename)}:{frames[-1].lineno}" if frames else otherwise
    return f"{where}: {summary(error)}" if where else summary(error)


def origin(error: BaseException) -> BaseException:
    """The error that one of ours only puts into words."""
    while isinstance(error, BadInput | Unsupported) and error.__context__:
        error = error.__context__
    return error


def user_frames(error: BaseException) -> str:
    """The user's part of the traceback, if it is more than the line that `located` names."""
    frames = traceback.extract_tb(origin(error).__traceback__)
    lines = [
        f"  {shown(f.filename)}:{f.lineno}, in {f.name}\n    {f.line}".rstrip()
        for f in frames
        if rank(f.filename) == USER
    ]
    distinct = list(dict.fromkeys(reversed(lines)))[::-1]  # a recursion shows once
    return "\n".join([YOUR_FRAMES, *distinct]) if len(distinct) > 1 else ""


def first_line(function: object) -> Line | None:
    """Where a function, a partial's function or a `forward` is defined, if not in torch."""
    for attribute in ("func", "forward"):
        function = getattr(function, attribute, function)
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code and rank(code.co_filename) else None


def defined_at(function: object) -> str:
    line = first_line(function)
    return f"{shown(line[0])}:{line[1]}" if line else ""
