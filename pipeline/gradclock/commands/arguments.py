"""Sorting a command line into paths, Hydra overrides and flags."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from gradclock.errors import BadInput

_TEXT_SETTINGS = (
    "out",
    "name",
    "rev",
    "params",
    "dvc",
)  # taken as typed, since Hydra's grammar refuses many paths
_SHOW = ("-c", "--cfg")


@dataclass
class Arguments:
    words: list[str]
    paths: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    direct: dict[str, Any] = field(default_factory=dict)
    multirun: bool = False
    show_config: bool = False


def ours(words: Sequence[str]) -> Sequence[str]:
    """What follows `--` is a script's own."""
    return words[: words.index("--")] if "--" in words else words


def _refuse_interpreter(words: Sequence[str]) -> None:
    """Refuse a pasted `python train.py ...`, and show the command that is meant."""
    start = len(ours(words)) + 1
    has_script = any(word.endswith(".py") for word in ours(words))
    for i, word in enumerate(words[: start if has_script else start + 1]):
        script, *theirs = [*words[i + 1 :]] or [""]
        if re.fullmatch(r"python[\d.]*", os.path.basename(word)) and script.endswith(".py"):
            meant = ["gradclock", *ours(words[:i]), script]
            if theirs := [word for word in theirs if word != "--"]:
                meant += ["--", *theirs]
            raise BadInput(f"Name the script without {word}, as in: {shlex.join(meant)}")


def parse(words: Sequence[str]) -> Arguments:
    _refuse_interpreter(words)
    arguments = Arguments(list(words))
    if "--" in words:
        words, arguments.direct["argv"] = ours(words), list(words[words.index("--") + 1 :])
    for before, word in pairwise(words):
        key, equals, value = word.partition("=")
        is_path = os.path.exists(word) or os.path.isfile(word.rpartition(":")[0])
        if word in ("-m", "--multirun"):
            arguments.multirun = True
        elif key in _SHOW:
            arguments.show_config = True
        elif before in _SHOW and word in ("job", "hydra", "all"):
            continue
        elif word.startswith("-") and not is_path:
            name = key.lstrip("-").replace("-", "_")
            raise BadInput(
                f"Unknown flag {word}. Settings are written as {name}=VALUE; see --help."
                + (
                    " A script's own arguments go after --."
                    if any(p.endswith(".py") for p in arguments.paths)
                    else ""
                )
            )
        elif is_path or not equals or not re.fullmatch(r"[+~]*[\w./@-]+", key):
            arguments.paths.append(word)
        elif key.lstrip("+") in _TEXT_SETTINGS:
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            arguments.direct[key.lstrip("+")] = value[1:-1] if quoted else value
        else:
            arguments.overrides.append(word)
    return arguments
