"""Making a process see the copy of a revision in place of the repository's working tree."""

import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

_INSTALLED = {"site-packages", "dist-packages"}


def moved(name: str, root: str, copy: str) -> str:
    """The path's place in the copy. An environment that lies in the repository stays."""
    path = Path(os.path.realpath(name))
    is_installed = _INSTALLED & set(path.parts) or path.is_relative_to(Path(os.__file__).parent)
    if is_installed or not path.is_relative_to(root):
        return name
    return str(Path(copy, path.relative_to(root)))


class _Finder:
    """Whatever leads an import into the working tree, such as an editable install, is turned."""

    def __init__(self, root: str, copy: str) -> None:
        self.root, self.copy = root, copy

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or name.partition(".")[0] == "gradclock":
            return spec
        if not (spec.has_location and spec.origin) or spec.origin.startswith(self.copy):
            return spec
        if (there := moved(spec.origin, self.root, self.copy)) == spec.origin:
            return spec
        if not os.path.exists(there):
            raise ModuleNotFoundError(f"No module named {name!r} at that revision", name=name)
        return spec_from_file_location(name, there)


@cache
def enter(root: str, copy: str) -> None:
    """For the rest of this process. Relative paths then lead to that revision's files too."""
    os.makedirs(here := moved(os.getcwd(), root, copy), exist_ok=True)
    os.chdir(here)
    sys.path[:] = [moved(folder, root, copy) for folder in sys.path]
    sys.meta_path.insert(0, _Finder(root, copy))
