"""Records to CSV text and back."""

import csv
import io
import math
from collections.abc import Callable, Container, Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

from gradclock.errors import BadInput
from gradclock.results.records import WARM_UP

Record = TypeVar("Record")
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "'")  # a spreadsheet would run a cell that starts so
_RESTORE = "Restore the original file, or run the command again."


def columns(kind: type) -> dict[str, type]:
    return get_type_hints(kind)


def _cell(value: Any) -> Any:
    """A leading quote also marks the spaces after it as the text's own."""
    is_marked = isinstance(value, str) and value.startswith((*_FORMULA, " "))
    return "'" + value if is_marked else value


def to_csv(kind: type, records: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns(kind))
    writer.writerows(map(_cell, record) for record in records)
    return text.getvalue()


def read_text(path: Path) -> str:
    """A file's text, as we wrote it or as a Windows editor saved it again."""
    try:
        data = path.read_bytes()
        wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
        return (
            data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        )
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _parser(name: str, hint: Any) -> Callable[[str], Any]:
    kind, *optional = get_args(hint) or (hint,)

    def parse(cell: str) -> Any:
        if issubclass(kind, StrEnum):
            if cell not in list(kind):
                raise ValueError(
                    f"not one of {', '.join(filter(None, kind))}; the file may be cut short"
                )
            return kind(cell)
        if kind is str:
            return cell.removeprefix("'")
        if optional and not cell:
            return None
        try:
            value = kind(cell)
        except ValueError:
            comma = ": a spreadsheet wrote a decimal or thousands comma" if "," in cell else ""
            raise ValueError(f"not a {'whole ' if kind is int else ''}number{comma}") from None
        least = WARM_UP if name == "round" else 0
        if not math.isfinite(value) or value < least or (name == "seconds" and value == 0):
            raise ValueError("out of range")
        return value

    return parse


def _check_header(path: Path, header: Sequence[str], names: Iterable[str]) -> None:
    for mark, word in ((";", "semicolons"), ("\t", "tabs")):
        if len(header) == 1 and mark in header[0]:
            raise BadInput(
                f"{path} is separated by {word}: a spreadsheet rewrote it, and may have changed "
                f"its numbers. {_RESTORE}"
            )
    if missing := [name for name in names if name not in header]:
        raise BadInput(
            f"{path} has no column {missing[0]!r} in its first line: it was edited or cut short. "
            + _RESTORE
        )


def from_csv(kind: type[Record], path: Path, optional: Container[str] = ()) -> list[Record]:
    """The `optional` columns may be missing, and then have their defaults."""
    reader = csv.reader(io.StringIO(read_text(path)))
    try:
        stripped = ([cell.strip() for cell in cells] for cells in reader)
        lines = [(reader.line_num, cells) for cells in stripped if any(cells)]
    except csv.Error as error:
        raise BadInput(f"{path}, line {reader.line_num}: {error}. {_RESTORE}") from None
    header = lines[0][1] if lines else []
    wanted = {n: hint for n, hint in columns(kind).items() if n in header or n not in optional}
    _check_header(path, header, wanted)
    parsers = [(n, header.index(n), _parser(n, hint)) for n, hint in wanted.items()]
    records = []
    for number, cells in lines[1:]:
        if len(cells) != len(header):
            cause = "cut short" if len(cells) < len(header) else "rewritten with decimal commas"
            raise BadInput(
                f"{path}, line {number}: {len(cells)} cells for {len(header)} columns, so the "
                f"file was {cause}. {_RESTORE}"
            )
        values = {}
        for name, index, parse in parsers:
            try:
                values[name] = parse(cells[index])
            except ValueError as error:
                raise BadInput(
                    f"{path}, line {number}: {name} is {cells[index]!r}, {error}. {_RESTORE}"
                ) from None
        records.append(kind(**values))
    return records
