"""Libraries whose native code opens files, and trackers that take a server as an argument."""

import inspect
import sys
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from types import ModuleType
from typing import Any

from gradclock.runner.sandbox.redirect import Function, Redirect, for_real, replace_everywhere

# By module: a function, the position and name of an argument, and what to make of its value.
Edits = dict[str, list[tuple[str, int, str, Function]]]


class _WithMode(partial):
    """An edit that also takes the mode, which is the argument after the path."""


def trackers(tracking: str) -> Edits:
    """Keep trackers from their servers, whatever address the script gives them."""
    return {
        "mlflow": [
            ("set_tracking_uri", 0, "uri", lambda _: tracking),
            ("set_registry_uri", 0, "uri", lambda _: tracking),
            ("MlflowClient.__init__", 1, "tracking_uri", lambda _: tracking),
        ],
        "wandb": [("init", 99, "mode", lambda _: "disabled")],
    }


def native_files(files: Redirect) -> Edits:
    """Give native code the redirected path of each file."""
    read, write = files.reading, partial(files.writing, keep=False)

    def database(given: Any) -> Any:
        path, _, options = str(given).removeprefix("file:").partition("?")
        if path in ("", ":memory:") or "mode=memory" in options:
            return given
        if "mode=ro" in options:
            return f"file:{read(path)}?{options}"
        return files.writing(path, keep=True)

    def by_mode(given: Any, mode: str) -> Any:
        if mode in ("r", "rb"):
            return read(given)
        return files.writing(given, keep=mode not in ("w", "wb"))

    return {
        "torch": [("save", 1, "f", write), ("load", 0, "f", read)],
        "torch.jit": [
            *((f"{kind}ScriptModule.save", 1, "f", write) for kind in ("", "Recursive")),
            ("load", 0, "f", read),
        ],
        "safetensors": [
            ("serialize_file", 1, "filename", write),
            ("safe_open", 0, "filename", read),
        ],
        "subprocess": [("Popen.__init__", 99, "cwd", read)],
        "sqlite3": [("connect", 0, "database", database)],
        "cv2": [("imwrite", 0, "filename", write), ("imread", 0, "filename", read)],
        "h5py": [("File.__init__", 1, "name", _WithMode(by_mode))],
        "pyarrow": [(name, 0, "path", _WithMode(by_mode)) for name in ("memory_map", "OSFile")],
        "pyarrow.parquet": [
            ("ParquetWriter.__init__", 1, "where", write),
            ("ParquetFile.__init__", 1, "source", read),
            ("ParquetDataset.__init__", 1, "path_or_paths", read),
        ],
    }


def _editing(plain: Function, position: int, name: str, edit: Function) -> Function:
    @wraps(plain, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        mode = (*args[position + 1 :], kwargs.get("mode", "r"))[0]
        change = partial(edit, mode=mode) if isinstance(edit, _WithMode) else edit
        with for_real():
            if name in kwargs:
                kwargs[name] = change(kwargs[name])
            elif position < len(args):
                args = (*args[:position], change(args[position]), *args[position + 1 :])
        return plain(*args, **kwargs)

    return call


def _patch(module: ModuleType, edits: Edits) -> None:
    for path, *edit in edits[module.__name__]:
        owner, _, name = path.rpartition(".")
        holder = attrgetter(owner)(module) if owner else module
        if plain := getattr(holder, name, None):
            setattr(holder, name, edited := _editing(plain, *edit))  # type: ignore[arg-type]
            if not inspect.isclass(holder):
                replace_everywhere({plain: edited})


class _OnImport:
    def __init__(self, edits: Edits) -> None:
        self.edits = edits

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self.edits else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_patch(module: ModuleType) -> None:
                load(module)
                _patch(module, self.edits)

            spec.loader.exec_module = load_and_patch
        return spec


def install(edits: Edits) -> None:
    """Patch these libraries now, or when they are imported."""
    for name in edits.keys() & sys.modules.keys():
        _patch(sys.modules[name], edits)
    sys.meta_path.insert(0, _OnImport(edits))
