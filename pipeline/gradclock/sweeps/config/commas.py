"""A comma on the command line: it may separate values, or belong to a number."""

import re

from gradclock.errors import BadInput
from gradclock.results.axes import AXES
from gradclock.sweeps.config.values import comma_readings, refuse_separators

_WHOLE = ("batch_size", "threads", "ranks", "workers", "seed")
_REAL = ("seconds", "timeout", "compile_timeout", "max_slowdown", "max_memory")
_PADDED = r"(?<![\w.])\d+(,\d{3})*,0\d+(,\d{3})*(?![\w.])"  # no value in a list starts with a 0


def refuse_misread(name: str, text: str) -> None:
    """Refuse a number that Hydra would cut in two, or round, even in a list or a sweep."""
    is_whole, is_argument = name in _WHOLE, name.startswith("args.")
    typed = ("+" if is_argument else "") + name
    if not (is_whole or is_argument or name in _REAL) or re.search("['\"(]", text):
        return
    if name in _REAL and re.fullmatch(r"0,\d+%?", text):
        refuse_separators(name, text, whole=False)
    for part in re.split(r"[][,]", text) if is_whole else ():
        refuse_separators(name, part, whole=True)
    if padded := re.search(_PADDED, text):
        if padded[0] == text.rstrip("%"):
            refuse_separators(typed, text, is_whole)
        raise BadInput(
            f"{typed}={text} cannot be used: a comma separates values, so {padded[0]} would be "
            "several. Write each number without one, as in 1024 or 0.05."
        )


def several_values(name: str, text: str, values: list[str], can_sweep: bool) -> BadInput:
    """What to type for `name=a,b` outside a sweep."""
    numeric = name in (*_WHOLE, *_REAL) or name.startswith("args.")
    numbers = comma_readings(text, name in _WHOLE) if numeric else []
    takes_a_list, name = (
        name in AXES or name.startswith("args."),
        re.sub(r"^args\.", "+args.", name),
    )
    listed = ",".join(values if len(values) <= 30 else [*values[:3], "..."])
    advice = (
        [f"For one number, write {' or '.join(f'{name}={n}' for n in numbers)}."] if numbers else []
    )
    if can_sweep and takes_a_list:
        advice.append(
            f"For several, write '{name}=[{listed}]' to measure them in turns, or add -m for a "
            "job each."
        )
        if name.startswith("+"):
            advice.append(f"To pass one list, write '{name}=[[{listed}]]'.")
    elif not numbers:
        advice.append("Give it one, or add -m for a job each." if can_sweep else "Give it one.")
    return BadInput(f"{name}={text} is read as several values. {' '.join(advice)}")
