"""The methods and workloads that the files of `conf/method/` and `conf/workload/` name."""

import os
import re
import sys
from dataclasses import asdict, fields, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gradclock.errors import BadInput, choice, unknown
from gradclock.methods.catalogue import SHIPPED, SUFFIXES, MethodSpec, in_order
from gradclock.runner import notebooks
from gradclock.runner.cases import CODE_SUFFIXES, NOTEBOOK, Target, traces_in
from gradclock.runner.plan import Listed
from gradclock.sweeps.config import folders, values

_USUAL = "gradient", "input_gradient", "per_sample", "per_sample_norm"  # if a method names none


def _entries(group: str, keys: list[str]) -> dict[str, dict[str, Any]]:
    entries = {}
    for name, path in folders.files_of(group).items():
        entries[name] = folders.plain(folders.read(path))
        for key in entries[name].keys() - set(keys):
            raise BadInput(f"{path}: {unknown('key', key, keys)}")
        if not entries[name].keys() & {"target", "base"}:
            raise BadInput(f"{path} names no code. Add a line `target: module:function`.")
    return entries


def _anchored(target: str) -> str:
    file, _, function = target.rpartition(":")
    return f"{Path(file).resolve()}:{function}" if file.endswith(".py") else target


def methods() -> dict[str, MethodSpec]:
    """The shipped methods and the project's, in order. A file inherits from its `base`."""
    keys = [field.name for field in fields(MethodSpec) if field.name not in ("name", "shipped")]
    entries, found = _entries("method", keys), {method.name: method for method in SHIPPED}
    bases = {name: asdict(method) for name, method in found.items()} | entries
    for name, entry in entries.items():
        inherited = bases.get(entry.get("base", ""), {})
        merged = {"base": name, **inherited, "usage": "", "listed_with": (), **entry, "name": name}
        merged["quantities"] = values.each(
            "quantity", merged.get("quantities", _USUAL), values.quantity
        )
        if listed := merged["listed_with"]:
            merged["listed_with"] = values.each("listed_with", listed, choice(SUFFIXES))
        method = MethodSpec(**merged)
        targets = {quantity: _anchored(target) for quantity, target in method.targets.items()}
        found[name] = replace(method, target=_anchored(method.target), targets=targets)
    return in_order(found.values())


def _source(label: str, target: str) -> Target:
    location, _, attribute = target.rpartition(":")
    if not location.endswith(".py"):
        if re.fullmatch(r"[\w.]+", location) and attribute:
            return Target(label, location, attribute)
        raise BadInput(
            f"{target!r} names no factory. Write model.py:build or package.module:build."
        )
    path = Path(location).expanduser()
    if not path.is_file():
        raise BadInput(f"{target}: there is no file {location}. Check the path.")
    return Target(label, str(path.resolve()), attribute)


def _is_module(name: str) -> bool:
    """Judged by its first part, as finding the rest would run the user's code."""
    first = name.partition(".")[0]
    is_name = all(part.isidentifier() for part in name.split("."))
    return is_name and bool(PathFinder.find_spec(first, [os.getcwd(), *sys.path]))


def workload(setting: str, value: Any, argv: tuple[str, ...] = (), folder: str = "") -> Listed:
    """What a `workload=` names. A script gets its arguments, and the folder that it runs in."""
    if folder and not Path(folder).is_dir():
        raise BadInput(f"cwd={folder}: there is no such folder. Check the path.")
    folder = folder and os.path.abspath(folder)
    if isinstance(value, Target):
        return Listed(value)
    text = str(value)
    if text not in folders.files_of("workload") and (
        traces := traces_in(Path(folder, os.path.expanduser(text)))
    ):
        path = traces[0] if len(traces) == 1 else traces[0].parent
        return Listed(Target(text, str(path.resolve()), is_trace=True))
    is_trace = text.lower().endswith((".json", ".gz"))
    if is_trace or text.endswith(CODE_SUFFIXES):
        if not (path := Path(folder, os.path.expanduser(text))).is_file():
            raise BadInput(f"There is no file {text}. Check the path.")
        if is_trace:
            return Listed(Target(text, str(path.resolve()), is_trace=True))
        if path.suffix == NOTEBOOK:
            notebooks.source(path)  # a fault in it is told at once
        return Listed(Target(text, str(path.resolve()), argv=argv, folder=folder))
    if ":" in text:
        return Listed(_source(text, text))
    entries = _entries("workload", ["target", "quantity"])
    if values.spelling(text) not in entries and text not in entries and _is_module(text):
        return Listed(Target(text, text, argv=argv, folder=folder))
    name = values.choice(entries)(setting, text)
    return Listed(_source(name, entries[name]["target"]), entries[name].get("quantity", ""))
