"""Sorting a command line into paths, Hydra overrides and flags."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from gradclock.commands import launchers
from gradclock.commands.launchers import Launch
from gradclock.errors import BadInput

_TEXT_SETTINGS = (
    "out",
    "name",
    "rev",
    "params",
    "dvc",
)  # taken as typed, since Hydra's grammar refuses many paths
_SHOW = ("-c", "--cfg")
_PYTHON, _PYTHONS_OPTION = re.compile(r"python[\d.]*"), re.compile("-[uBm]")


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


def _without_interpreter(words: Sequence[str]) -> list[str]:
    """A pasted `python train.py ...` as the script, `--` and its own arguments."""
    before = ours(words)
    has_script = any(word.endswith(".py") for word in before)
    for i, word in enumerate(words[: len(before) + (0 if has_script else 2)]):
        if not _PYTHON.fullmatch(os.path.basename(word)):
            continue
        options = list(takewhile(_PYTHONS_OPTION.fullmatch, words[i + 1 :]))
        script, *theirs = [*words[i + 1 + len(options) :]] or [""]
        if script.startswith("-"):
            raise BadInput(
                f"{word} {script} cannot be followed. Name a script, or -m and a module."
            )
        if script.endswith(".py") or (script and options[-1:] == ["-m"]):
            settings, theirs = (
                (ours(theirs), theirs[len(ours(theirs)) + 1 :]) if "--" in theirs else ([], theirs)
            )
            if (
                os.path.dirname(word)
                and Path(word).absolute().parent != Path(sys.executable).parent
            ):
                raise BadInput(
                    f"{word} is another Python than gradclock's. Install gradclock there, and run "
                    f"{word} -m gradclock."
                )
            return [*ours(words[:i]), script, *settings, *["--"] * bool(theirs), *theirs]
    return list(words)


def _launcher_at(words: Sequence[str]) -> tuple[Callable[[Sequence[str]], Launch], int] | None:
    """If the words begin with one: what reads its flags, and the words that name it."""
    first = os.path.basename(words[0])
    if first == "torchrun":
        return launchers.torchrun, 1
    if [first, *words[1:2]] == ["accelerate", "launch"]:
        return launchers.accelerate, 2
    if _PYTHON.fullmatch(first) and list(words[1:3]) == ["-m", "torch.distributed.run"]:
        return launchers.torchrun, 3
    return None


def _without_launcher(words: Sequence[str]) -> list[str]:
    """A pasted `torchrun ...` as `ranks=` and `python ...`. It sets the launcher's variables."""
    for i in range(len(ours(words))):
        if found := _launcher_at(words[i:]):
            ranks, command, variables = found[0](words[i + found[1] :])
            if any(word.startswith("ranks=") for word in words[:i]):
                raise BadInput(f"Both ranks= and {words[i]} say how many ranks. Keep one.")
            os.environ.update(variables)
            return [*words[:i], f"ranks={ranks}", "python", *command]
    return list(words)


def parse(words: Sequence[str]) -> Arguments:
    arguments = Arguments(words := _without_interpreter(_without_launcher(words)))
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
