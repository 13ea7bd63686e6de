"""Environment variables that a script cannot change."""

import os
from collections.abc import Mapping
from typing import Any


def pin(variables: Mapping[str, str]) -> None:
    """Set them, and keep these values when the script assigns others."""
    os.environ.update(variables)
    kind: Any = type(os.environ)
    assign = kind.__setitem__
    kind.__setitem__ = lambda table, name, value: assign(table, name, variables.get(name, value))
