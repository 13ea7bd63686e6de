"""Reading one setting's value as its author meant it, or saying what to type."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from gradclock import plugins
from gradclock.errors import BadInput, unknown

Value = TypeVar("Value")


def each(setting: str, value: Any, read: Callable[[str, Any], Value]) -> tuple[Value, ...]:
    """A value or a list of them, without repeats."""
    values = list(value) if isinstance(value, list | tuple | range) else [value]
    if not values:
        raise BadInput(f"{setting}=[] is empty. Give it a value, or leave it out.")
    return tuple(dict.fromkeys(read(setting, item) for item in values))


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


def comma_readings(text: str, whole: bool) -> list[str]:
    """The one number that text with commas may be: 1,024 may be 1024 or 1.024."""
    readings = []
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?%?", text):
        readings.append(text.replace(",", ""))
    if re.fullmatch(r"\d+,\d+(e-?\d+)?%?", text):
        readings.append(text.replace(",", "."))
    return [reading for reading in readings if not (whole and "." in reading)]


def refuse_separators(setting: str, value: Any, whole: bool) -> None:
    text = value.strip() if isinstance(value, str) else ""
    readings = comma_readings(text, whole)
    if whole and re.fullmatch(r"[1-9]\d{0,2}([. ']\d{3})+", text):
        readings = [re.sub(r"\D", "", text)]
    if readings:
        raise BadInput(
            f"{setting}={value} cannot be used: a number has no thousands separator, and its "
            f"decimal mark is a point. Write {' or '.join(f'{setting}={r}' for r in readings)}."
        )


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def whole(setting: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    refuse_separators(setting, value, whole=True)
    number = _number(value)
    if not (least <= number <= most and number.is_integer()):
        raise BadInput(
            f"{setting}={value} cannot be used. Choose a whole number from {least} to {most:,}."
        )
    return int(number)


def duration(setting: str, value: Any) -> float:
    refuse_separators(setting, value, whole=False)
    if not 0 < _number(value) < math.inf:
        raise BadInput(f"{setting}={value} cannot be used. Choose a number of seconds above 0.")
    return _number(value)


def fraction(setting: str, value: Any) -> float:
    refuse_separators(setting, value, whole=False)
    percent = isinstance(value, str) and value.endswith("%")
    number = _number(value[:-1]) / 100 if percent else _number(value)
    if not 0 <= number < (math.inf if percent else 1):
        raise BadInput(f"{setting}={value} cannot be used. Write a percentage, as in 5%, or 0.05.")
    return number


def switch(setting: str, value: Any) -> bool:
    words = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}
    return words[choice(words)(setting, str(value))]


def revisions(value: Any) -> tuple[str, ...]:
    """Text is taken as typed, since Hydra would refuse HEAD~1 and take 1234e56 for a number."""
    if value is None:
        return ()
    listed = value if isinstance(value, list | tuple) else str(value).strip("[] ").split(",")
    names = tuple(str(name).strip("'\" ") for name in listed)
    if len(names) not in (1, 2) or not all(names):
        raise BadInput(f"rev={value} cannot be used. Write rev=main, or 'rev=[old,new]'.")
    return names


def quantity(setting: str, value: Any) -> str:
    return choice(plugins.files("quantities"))(setting, value)


def device(setting: str, value: Any) -> str:
    name, kinds = re.sub(r"^gpu\b", "cuda", spelling(value)), plugins.files("devices")
    if name != "all" and (
        re.sub(r":(0|[1-9]\d*)$", "", name) not in kinds or name.startswith("cpu:")
    ):
        raise unknown(setting, value, (*kinds, "cuda:N", "all"))
    return name
