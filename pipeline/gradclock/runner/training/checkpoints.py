"""Reading the tensors in a file that a script has saved, without running any code that it names."""

import io
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradclock.torch_ext import private

Key = tuple[str, ...]  # the way to a tensor. Its last part is its name in a state dict.
_DEEPEST = 40  # containers within containers. Each level of a pickled model takes two.
_LONGEST = 20_000  # items that are read of one container
_MOST_SETTINGS = 32  # the numbers in a longer one are data, such as a generator's state
_OLD_TORCH = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_PLAIN = {  # by package, what may be called to build containers and arrays
    "builtins": {"set"},
    "__builtin__": {"set"},
    "collections": {"OrderedDict"},
    "numpy": {"ndarray", "dtype", "_reconstruct", "_frombuffer"},
    "_codecs": {"encode"},
}


class _Inert:
    """Stands for any object in a pickle, and only keeps what it is given."""

    contents: dict[Any, Any]
    dump_patches = False  # which torch's old format reads from a module's class

    def __new__(cls, *given: Any, **_: Any) -> "_Inert":
        self = super().__new__(cls)
        self.contents = dict(enumerate(given))
        return self

    def __setstate__(self, state: Any) -> None:
        self.contents = state if isinstance(state, dict) else {"state": state}

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents[key] = value

    def append(self, value: Any) -> None:
        self.contents[len(self.contents)] = value


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == private.STORAGE_FROM_BYTES:
            return lambda data: _load_torch(io.BytesIO(data))
        if name in _PLAIN.get(module.partition(".")[0], ()):
            return super().find_class(module, name)
        return private.tensor_builder(module, name) or _Inert


class _InertPickle(ModuleType):
    """What `torch.load` takes in place of `pickle`."""

    Unpickler = _Unpickler

    def load(self, file: Any, **named: Any) -> Any:
        return _Unpickler(file, **named).load()


def _load_torch(file: Path | io.BytesIO, mmap: bool = False) -> Any:
    inert = _InertPickle("inert")
    return torch.load(file, "cpu", inert, weights_only=False, mmap=mmap)


def _load_zip(file: Path) -> Any:
    with zipfile.ZipFile(file) as archive:
        is_numpys = archive.namelist()[0].endswith(".npy")
    if not is_numpys:
        return _load_torch(file, mmap=True)
    with np.load(file) as arrays:
        return dict(arrays)


def _load_pickle(file: Path) -> Any:
    with file.open("rb") as stream:
        return _Unpickler(stream).load()


def _load_safetensors(file: Path) -> Any:
    from safetensors.torch import load_file

    return load_file(file)


def loader_of(file: Path) -> Any:
    """Going by its first bytes. None for a file that holds no tensors that we can read."""
    with file.open("rb") as stream:
        start = stream.read(len(_OLD_TORCH))
    if start[4:9] == b"\0\0\0\0{":  # the header's length, and its JSON
        return _load_safetensors
    loaders = {b"PK": _load_zip, _OLD_TORCH: _load_torch, b"\x93NUMPY": np.load}
    loaders[pickle.PROTO] = _load_pickle
    return next((load for magic, load in loaders.items() if start.startswith(magic)), None)


def _opened(value: Any) -> Any:
    """A model's state dict, or another object's attributes."""
    if isinstance(value, torch.jit.ScriptModule):  # a frozen one has only constants
        return value.state_dict() or value.code_with_constants[1].const_mapping
    if not isinstance(value, _Inert):
        return value
    if not (members := private.pickled_members(value.contents)):
        return value.contents
    tensors, children = members
    inner = ((name, _opened(child) or {}) for name, child in children.items())
    return tensors | {f"{name}.{key}": t for name, state in inner for key, t in state.items()}


def _leaves(value: Any, key: Key, seen: set[int]) -> Iterator[tuple[Key, Tensor | float]]:
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        value = torch.from_numpy(value)
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        value = zlib.crc32(repr(value).encode())  # such as the names of classes
    if isinstance(value, Tensor | int | float):
        yield key, value
    elif id(value) not in seen and len(key) < _DEEPEST:
        seen.add(id(value))
        opened = _opened(value)
        if isinstance(opened, list | tuple):
            opened = dict(enumerate(opened))
        if isinstance(opened, Mapping):
            has_settings = len(opened) <= _MOST_SETTINGS
            for name, item in islice(opened.items(), _LONGEST):
                if has_settings or not isinstance(item, int | float):
                    yield from _leaves(item, (*key, str(name)), seen)


def contents(load: Any, file: Path) -> dict[Key, Tensor | float]:
    """Its tensors and its numbers. Nothing if it is damaged."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return dict(_leaves(load(file), (), set()))
    except Exception:  # each library has its own, as for a file that a thread is still writing
        return {}
