"""`{batch_size}`, `{device}` and `{args.NAME}` in a script's own arguments."""

import json
import re
from collections.abc import Iterable

from gradclock.results.axes import Case

_PLACEHOLDER = re.compile(r"\{(batch_size|device|args\.[\w-]+)\}")


def named_in(argv: Iterable[str] | None) -> set[str]:
    """The axes that the arguments have a placeholder for, such as `args.workers`."""
    return {name for word in argv or () for name in _PLACEHOLDER.findall(word)}


def filled(argv: Iterable[str] | None, case: Case) -> list[str]:
    """The arguments with the case's values. Any other braces stay as they were typed."""
    values = {"batch_size": case.batch_size, "device": case.device}
    values |= {f"args.{name}": value for name, value in json.loads(case.args or "{}").items()}
    return [_PLACEHOLDER.sub(lambda found: str(values[found[1]]), word) for word in argv or ()]
