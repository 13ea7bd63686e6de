"""Finding quantities and devices. Each is one file, in the package or in a project's `conf/`."""

import ast
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Literal, TypeVar

from gradclock.errors import BadInput, summary

Kind = TypeVar("Kind")
Group = Literal["quantities", "devices"]


def local_conf() -> Path | None:
    """A `./conf` without `gradclock.yaml` is somebody else's."""
    return Path("conf").resolve() if Path("conf/gradclock.yaml").exists() else None


def files(group: Group) -> dict[str, Path]:
    """By name. A project cannot replace one of ours."""
    folders = filter(None, (local_conf(), Path(__file__).parent))
    return {p.stem: p for top in folders for p in sorted(top.glob(f"{group}/[a-z]*.py"))}


def load(group: Group, name: str, base: type[Kind]) -> type[Kind]:
    """The last subclass of `base` that the file defines."""
    path, module = files(group)[name], f"gradclock.{group}.{name}"
    if str(path.parent) not in (folders := import_module(f"gradclock.{group}").__path__):
        folders.append(str(path.parent))
    try:
        members = vars(import_module(module))
    except Exception as error:
        raise BadInput(
            f"Cannot import {path}. {summary(error)}. Mend that, and run again."
        ) from None
    for member in reversed(members.values()):
        if isinstance(member, type) and issubclass(member, base) and member.__module__ == module:
            return member
    raise BadInput(f"{path} defines no subclass of gradclock.{group}.{base.__name__}. Add one.")


def settings(*quantities: str) -> set[str]:
    """Their annotated fields, or all quantities', read from source so that a typo fails at once."""
    found: set[str] = set()
    for path in (p for name, p in files("quantities").items() if name in (quantities or [name])):
        with suppress(SyntaxError):  # `load` reports it
            for kind in (
                n for n in ast.parse(path.read_bytes()).body if isinstance(n, ast.ClassDef)
            ):
                annotated = (n for n in kind.body if isinstance(n, ast.AnnAssign))
                found.update(
                    ast.unparse(n.target) for n in annotated if "ClassVar" not in ast.unparse(n)
                )
    return found
