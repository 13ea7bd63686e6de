"""Loading a file that a script has saved. The objects in a plain pickle are not built."""

import io
import json
import pickle
import re
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import yaml

from gradclock.runner.training.saved import graphs
from gradclock.torch_ext import private

_LARGEST_JSON, _LARGEST_YAML = 64 << 20, 1 << 18  # bytes
_OLD_TORCH = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_SAFETENSORS = re.compile(rb"....\0\0\0\0{", re.DOTALL)  # the header's length, and its JSON
_ONNX = re.compile(rb"\x08.\x12", re.DOTALL)  # its version, and the name of what made it
_PLAIN = {  # by package, what may be called to build containers and arrays
    "builtins": {"set"},
    "__builtin__": {"set"},
    "collections": {"OrderedDict"},
    "numpy": {"ndarray", "dtype", "_reconstruct", "_frombuffer"},
    "_codecs": {"encode"},
}


class Inert:
    """Stands for any object in a pickle, and only keeps what it is given."""

    contents: dict[Any, Any]
    dump_patches = False  # which torch's old format reads from a module's class

    def __new__(cls, *given: Any, **_: Any) -> "Inert":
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
        return private.tensor_builder(module, name) or Inert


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
        names = archive.namelist()
        extras = {Path(n).name: [hex(archive.getinfo(n).CRC)] for n in names if "/extra/" in n}
    if names[0].endswith(".npy"):
        with np.load(file) as arrays:
            return dict(arrays)
    if any(name.endswith("/archive_format") for name in names):
        return graphs.load_program(file)
    loaded = _load_torch(file, mmap=True)
    if not isinstance(loaded, torch.jit.ScriptModule):
        return loaded
    tensors, operators = graphs.of_script(loaded)
    return graphs.Graph({**tensors, **extras}, operators)


def _load_hdf5(file: Path) -> Any:
    import h5py

    def arrays(item: Any) -> Any:
        if isinstance(item, h5py.Group):
            return {name: arrays(inner) for name, inner in item.items()}
        return item[...]

    with h5py.File(file) as root:
        return arrays(root)


def _load_distributed(folder: Path, copy: Path) -> Any:
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(folder, copy)
    return _load_torch(copy, mmap=True)


def _load_pickle(file: Path) -> Any:
    with file.open("rb") as stream:
        return _Unpickler(stream).load()


def _load_safetensors(file: Path) -> Any:
    from safetensors.torch import load_file

    return load_file(file)


def load(file: Path, copy: Path) -> Any:
    """Going by its first bytes, but for YAML. Some formats need the files beside it."""
    with file.open("rb") as stream:
        start = stream.read(len(_OLD_TORCH))
    if file.name == ".metadata":
        return _load_distributed(file.parent, copy)
    if _SAFETENSORS.match(start):
        return _load_safetensors(shutil.copyfile(file, copy))
    if _ONNX.match(start):
        return graphs.load_onnx(file)
    if start.startswith((b"{", b"[")) and file.stat().st_size <= _LARGEST_JSON:
        return json.loads(file.read_bytes())
    if file.suffix in (".yaml", ".yml") and file.stat().st_size <= _LARGEST_YAML:
        return yaml.safe_load(file.read_bytes())
    loaders: dict[bytes, Callable[[Path], Any]] = {
        b"PK": _load_zip,
        _OLD_TORCH: _load_torch,
        b"\x93NUMPY": np.load,
        b"\x89HDF": _load_hdf5,
        pickle.PROTO: _load_pickle,
    }
    for magic, loader in loaders.items():
        if start.startswith(magic):
            return loader(shutil.copyfile(file, copy))
    return None
