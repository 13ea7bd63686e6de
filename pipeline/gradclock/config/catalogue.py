"""The methods and workloads that the files of `conf/method/` and `conf/workload/` name."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gradclock.config import folders, values
from gradclock.core.cases import MethodSpec, Source
from gradclock.errors import BadInput, unknown

_USUAL = "gradient", "input_gradient", "per_sample", "per_sample_norm"  # if a method names none
_TRAINING = {"step", "epoch"}  # these fetch their own batches, which no recording can repeat
SUFFIXES = "_compiled_graph", "_compiled", "_graph"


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


def _wrapped(method: MethodSpec, suffix: str) -> MethodSpec:
    return replace(
        method,
        name=method.name + suffix,
        compile="_compiled" in suffix,
        graph="_graph" in suffix,
        listed=suffix in method.listed_with,
        listed_with=(),
        usage="",
    )


def with_listed(method: MethodSpec) -> list[MethodSpec]:
    """The method, and those of its compiled and captured forms that a run takes unasked."""
    return [method, *(_wrapped(method, suffix) for suffix in method.listed_with)]


def find(name: str, among: Mapping[str, MethodSpec]) -> MethodSpec | None:
    """One of these methods, or with a suffix its compiled or captured form."""
    for spelt in (name, values.spelling(name)):
        if spelt in among:
            return among[spelt]
        for suffix in SUFFIXES:
            plain = among.get(spelt.removesuffix(suffix))
            if plain and not (plain.compiles or plain.graph or _TRAINING & {*plain.quantities}):
                return _wrapped(plain, suffix)
    return None


def methods() -> dict[str, MethodSpec]:
    """In order: a quantity's first method is its default. A file inherits from its `base`."""
    entries = _entries("method", [f.name for f in fields(MethodSpec) if f.name != "name"])
    found: list[MethodSpec] = []
    for name, entry in entries.items():
        inherited = entries.get(entry.get("base", ""), {})
        merged = {"base": name, **inherited, "usage": "", "listed_with": (), **entry}
        given = merged.get("quantities", _USUAL)
        merged["quantities"] = values.each("quantity", given, values.quantity)
        if listed := merged["listed_with"]:
            merged["listed_with"] = values.each("listed_with", listed, values.choice(SUFFIXES))
        method = MethodSpec(name, **merged)
        targets = {quantity: _anchored(target) for quantity, target in method.targets.items()}
        anchored = replace(method, target=_anchored(method.target), targets=targets)
        found += [m for m in with_listed(anchored) if m is anchored or m.name not in entries]
    found.sort(key=lambda m: (m.compiles or m.graph, m.order, m.name))
    return {method.name: method for method in found}


@dataclass(frozen=True)
class Listed:
    """A workload. If it has a `quantity`, that is its default, and what its own methods return."""

    source: Source
    quantity: str = ""


def _source(label: str, target: str) -> Source:
    location, _, attribute = target.rpartition(":")
    if not location.endswith(".py"):
        if re.fullmatch(r"[\w.]+", location) and attribute:
            return Source(label, location, attribute)
        raise BadInput(
            f"{target!r} names no factory. Write model.py:build or package.module:build."
        )
    path = Path(location).expanduser()
    if not path.is_file():
        raise BadInput(f"{target}: there is no file {location}. Check the path.")
    return Source(label, str(path.resolve()), attribute)


def _is_module(name: str) -> bool:
    """Judged by its first part, as finding the rest would run the user's code."""
    first = name.partition(".")[0]
    is_name = all(part.isidentifier() for part in name.split("."))
    return is_name and bool(PathFinder.find_spec(first, [os.getcwd(), *sys.path]))


def workload(setting: str, value: Any, argv: tuple[str, ...] = ()) -> Listed:
    if isinstance(value, Source):
        return Listed(value)
    text = str(value)
    if text.endswith(".py"):
        if not (path := Path(text).expanduser()).is_file():
            raise BadInput(f"There is no file {text}. Check the path.")
        return Listed(Source(text, str(path.resolve()), argv=argv))
    if ":" in text:
        return Listed(_source(text, text))
    entries = _entries("workload", ["target", "quantity"])
    if values.spelling(text) not in entries and text not in entries and _is_module(text):
        return Listed(Source(text, text, argv=argv))
    name = values.choice(entries)(setting, text)
    return Listed(_source(name, entries[name]["target"]), entries[name].get("quantity", ""))
