"""A saved file's numbers and words as a table, and the names of its columns."""

import re

Key = tuple[str, ...]  # the way to a value in a file. A tensor's last part is its name in a model.
Cell = float | str  # or a whole number, or a flag
Table = dict[Key, list[Cell]]  # a single value is a column of one

ROW = "*"  # in a key, for the place in a list
COMPILED = "_orig_mod."
MOST_COLUMNS = 32  # further values in a row share the last one
_LONGEST_KEY = 60  # characters that are shown
_NUMBER = re.compile(r"\d+(?![a-z])")
_OF_THE_RUN = re.compile(
    r"(?<!\d)\d\d[:-]\d\d[:-]\d\d(\.\d+)?|\d{8}[_-]\d{6}"  # the time of day
    r"|(?<![\w./-])[\w./-]*\.py\b(:\d+)?( -.*)?"  # a script, with its line or its options
)


def without_noise(text: str) -> str:
    """Without what tells when and how a script was started."""
    return _OF_THE_RUN.sub("", text)


def without_numbers(name: str) -> str:
    return _NUMBER.sub("#", name)


def column_of(key: Key) -> Key:
    """The rows of a list share one, as do keys such as `image_1` and `image_2`."""
    key = tuple(part.replace(COMPILED, "") for part in key)
    row = next((at for at, part in enumerate(key) if part.isdecimal()), len(key))
    inner = (ROW if p.isdecimal() and int(p) >= MOST_COLUMNS else p for p in key[row + 1 :])
    return *map(without_numbers, key[:row]), *[ROW] * (row < len(key)), *inner


def plain_name(key: Key) -> str:
    return ".".join(part for part in key if part and not part.startswith(ROW)).replace(COMPILED, "")


def shown(key: Key) -> str:
    name = plain_name(key)
    return f"`…{name[-_LONGEST_KEY:]}`" if len(name) > _LONGEST_KEY else f"`{name}`"
