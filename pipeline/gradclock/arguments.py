"""Sorting a command line into paths, Hydra overrides and flags."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradclock.errors import BadInput

_TEXT_SETTINGS = ("out", "name")  # taken as typed, since Hydra's grammar refuses many paths


@dataclass
class Arguments:
    words: list[str]
    paths: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    direct: dict[str, Any] = field(default_factory=dict)
    multirun: bool = False
    show_config: bool = False


def parse(words: Sequence[str]) -> Arguments:
    arguments = Arguments(list(words))
    remaining = iter(words[1:])
    for word in remaining:
        key, equals, value = word.partition("=")
        is_path = os.path.exists(word) or os.path.isfile(word.rpartition(":")[0])
        if word in ("-m", "--multirun"):
            arguments.multirun = True
        elif word in ("-c", "--cfg"):
            arguments.show_config = bool(next(remaining, "job"))
        elif word.startswith("-") and not is_path:
            name = key.lstrip("-").replace("-", "_")
            raise BadInput(
                f"Unknown flag {word}. Settings are written as {name}=VALUE; see --help."
            )
        elif is_path or not equals or not re.fullmatch(r"[+~]*[\w./@-]+", key):
            arguments.paths.append(word)
        elif key.lstrip("+") in _TEXT_SETTINGS:
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            arguments.direct[key.lstrip("+")] = value[1:-1] if quoted else value
        else:
            arguments.overrides.append(word)
    return arguments
