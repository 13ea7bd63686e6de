"""One edit to a source file, as plain data."""

from enum import Enum, auto
from typing import NamedTuple

IT = "__it__"  # in the text of a `WRAP`, the expression that was there


class Uneditable(Exception):
    """Its message says why a place cannot be edited safely."""


class How(Enum):
    BEFORE = auto()  # all up to `WRAP` take a statement
    AFTER = auto()
    INSTEAD = auto()
    WITHIN = auto()  # a `with` block
    JOIN = auto()  # the `with` block that the statement before it has come into
    DECORATE = auto()
    WRAP = auto()  # an expression
    ARGUMENT = auto()  # a call gets the keyword `name`


class Rewrite(NamedTuple):
    file: str
    span: tuple[int, ...]  # a statement's line and column, or those and an expression's end
    how: How
    text: str
    name: str = ""
