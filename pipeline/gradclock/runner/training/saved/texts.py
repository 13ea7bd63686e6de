"""Reading a text of no known format as a table, whose columns are named by its own words."""

import csv
import re
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from gradclock.runner.training.saved.columns import (
    MOST_COLUMNS,
    ROW,
    Cell,
    Key,
    Table,
    without_noise,
    without_numbers,
)

_Token = re.Match[str]
_TOKEN = re.compile(
    r"""(?P<before>[\[("']*)
    (?: (?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)f?
        (?:\ ?(?P<unit>m?s|sec(?:ond)?s?|minutes?|[kmg]i?b|\w+/s(?:ec)?|s/\w+)\b)?
        (?![\w-]|\.\w)
      | (?P<word>(?!/\d)[^\s,;:=|()\[\]{}<>"']+)(?P<assigns>["']?\ *[:=])?
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_NO_HEADER = re.compile(r"[:=]|(?<![\w.])\d")  # it assigns, or has a number
_NAME = re.compile(r"\D{1,40}")
_STREAM = re.compile(rb"(?<!end)stream\r?\n(.*?)endstream", re.DOTALL)
_TINY = re.compile(r"(?<![\d.])-?0\.0\d+")  # of a point, as an offset that rounding moves far
_RANDOM_ID = re.compile(r"(?<=[\"#])\w+[0-9a-f]{10}(?=[\")])")  # as Matplotlib gives an SVG's parts
_WORDS_IN_A_NAME = 3
_COLUMNS_OF_A_NAME = 3  # further values after it share the last one
_LONGEST_WHOLE = 19  # digits. A longer one is a code.


def _cell(token: _Token) -> Cell:
    if not (number := token["number"]):
        return token["word"]
    if not number.lstrip("+-").isdecimal():
        return float(number)
    return int(number) if len(number) <= _LONGEST_WHOLE else number


def _key(token: _Token, words: list[str], distance: int, is_assigned: bool) -> Key:
    """By the `words` before it, and how far it is from them. The words of a list share one."""
    name = " ".join(filter(None, [*words, token["unit"]]))
    if is_assigned and not token["before"].strip("\"'"):
        return (name,)
    if token["word"] and token["before"]:
        return name, ROW
    return name, f"{ROW}{min(distance, _COLUMNS_OF_A_NAME if words else MOST_COLUMNS)}"


def _of_line(tokens: Iterator[_Token]) -> Iterator[tuple[Key, Cell]]:
    """In `loss: 0.3`, the word is only a name. In `loss 0.3`, it is a value too."""
    words, distance, is_assigned = list[str](), 0, False
    for token in tokens:
        if not token["assigns"]:
            yield _key(token, words, distance, is_assigned), _cell(token)
        word = token["word"] or ""
        if token["assigns"] or (_NAME.fullmatch(word) and not (token["before"] or is_assigned)):
            earlier = [] if distance else words[1 - _WORDS_IN_A_NAME :]
            words, distance = [*earlier, without_numbers(word)], 0
        else:
            distance += 1
        is_assigned = bool(token["assigns"])


def _of_field(field: str) -> Cell:
    token = _TOKEN.fullmatch(field.strip())
    return _cell(token) if token and token["number"] else field


def _of_columns(lines: list[str]) -> Table:
    """If it is a table such as a CSV file, whose first row has the columns' names."""
    between = next((each for each in ",;\t " if each in lines[0]), "")
    if not between or len(lines) == 1 or _NO_HEADER.search(lines[0]):
        return {}
    columns, *rows = csv.reader(lines, delimiter=between, skipinitialspace=True)
    has_number = any(not isinstance(_of_field(field), str) for row in rows[:1] for field in row)
    if not has_number or any(len(row) != len(columns) for row in rows):
        return {}
    table = defaultdict[Key, list[Cell]](list)
    for name, fields in zip(columns, zip(*rows, strict=True), strict=True):
        table[(name, ROW) if len(rows) > 1 else (name,)] += map(_of_field, filter(None, fields))
    return {key: cells for key, cells in table.items() if cells}


def table_of(text: str, file: str) -> Table:
    """A `file` with no suffix may be named for its only value, as a tracker's is."""
    lines = list(filter(None, map(str.rstrip, without_noise(text).splitlines())))
    if len(lines) == 1 and not Path(file).suffix and _TOKEN.fullmatch(lines[0]):
        return {(file,): [_of_field(lines[0])]}
    with suppress(csv.Error):  # a field may be too long for it
        if lines and (columns := _of_columns(lines)):
            return columns
    table = defaultdict[Key, list[Cell]](list)
    for key, cell in (each for line in lines for each in _of_line(_TOKEN.finditer(line))):
        table[key].append(cell)
    return dict(table)


def _of_database(file: Path) -> str:
    """A line for each row of an SQLite file, after its table's name."""
    with closing(sqlite3.connect(f"{file.as_uri()}?immutable=1", uri=True)) as database:
        rows = (line for line in database.iterdump() if line.startswith("INSERT INTO"))
        return "\n".join(re.sub("INSERT INTO|VALUES|[\"'()]", " ", row) for row in rows)


def _of_pdf(data: bytes) -> Iterator[str]:
    """What it draws. A picture or a font in it has only a checksum."""
    for stream in _STREAM.findall(data):
        with suppress(zlib.error):  # it need not be compressed
            stream = zlib.decompress(stream)
        is_text = stream.isascii() and b"\0" not in stream
        yield _TINY.sub("0.0", stream.decode()) if is_text else f"picture {zlib.crc32(stream)}"


def text_of(file: Path, source: bytes) -> str | None:
    """None if it is no text, database or PDF. The script's own `source` is left out."""
    data = file.read_bytes()
    with suppress(sqlite3.Error, UnicodeDecodeError):
        if data.startswith(b"SQLite format"):
            return _of_database(file)
        if data.startswith(b"%PDF"):
            return "\n".join(_of_pdf(data))
        if "\0" not in (text := data.replace(source, b"").decode()):
            return _RANDOM_ID.sub("", text) if "<svg" in text else text
    return None
