"""Reading a file that a script has saved. The objects in a plain pickle are not built."""

import io
import json
import pickle
import re
import shutil
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml
from torch import Tensor

from gradclock.runner.training.saved import graphs
from gradclock.torch_ext import private

Key = tuple[str, ...]  # the way to a tensor. Its last part is its name in a state dict.
Plain = float | str | bytes  # a number, names or labels, or encoded data
_DEEPEST = 40  # containers within containers. Each level of a pickled model takes two.
_LONGEST = 20_000  # items that are read of one container
_MOST_SETTINGS = 32  # the numbers in a longer one are data, such as a generator's state
_LEAST_ENCODED = 256  # characters. A shorter text is a name or a path.
_LARGEST_JSON, _LARGEST_YAML = 64 << 20, 1 << 18  # bytes
_LABELS = torch.bool, torch.int16, torch.int32, torch.int64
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


class Checkpoint(NamedTuple):
    values: dict[Key, Tensor | Plain]
    operators: list[str]  # of an exported graph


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


def _load(file: Path, copy: Path) -> Any:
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
    for magic, load in loaders.items():
        if start.startswith(magic):
            return load(shutil.copyfile(file, copy))
    return None


def _opened(value: Any) -> Any:
    """A model's state dict, or another object's attributes."""
    if not isinstance(value, _Inert):
        return value
    if not (members := private.pickled_members(value.contents)):
        return value.contents
    tensors, children = members
    inner = ((name, _opened(child) or {}) for name, child in children.items())
    return tensors | {f"{name}.{key}": t for name, state in inner for key, t in state.items()}


def is_in_a_list(key: Key) -> bool:
    """As each of many predictions is, and no single setting."""
    return any(part.isdecimal() for part in key[:-1])


def _names(value: Any) -> list[str]:
    """Such as those of classes, from a list or from a table to or from their numbers."""
    if isinstance(value, dict) and all(type(item) is int for item in value.values()):
        is_numbering = len(value) > 1 and sorted(value.values()) == [*range(len(value))]
        value = sorted(value, key=value.__getitem__) if is_numbering else []
    elif isinstance(value, dict) and all(str(key).isdecimal() for key in value):
        value = [value[key] for key in sorted(value, key=int)]
    is_names = isinstance(value, list) and all(isinstance(item, str) for item in value)
    is_a_command = is_names and any(item.endswith(".py") for item in value)
    return value if is_names and not is_a_command else []


def _as_tensor(value: Any) -> Any:
    """If it is an array of measures or of quantized weights, or what `tolist()` gives."""
    if isinstance(value, np.ndarray) and (value.dtype.kind == "f" or value.dtype == np.int8):
        return torch.from_numpy(value)
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(value, list) and isinstance(first, int | float):
        with suppress(TypeError, ValueError):  # it is ragged, or mixed
            if (table := np.array(value, np.float64)).size > _MOST_SETTINGS:
                return torch.from_numpy(table)
    return value


def _labels(value: Any) -> str:
    """A digest of an array of whole numbers. Other types hold a generator's state."""
    if type(value) is Tensor and value.dtype in _LABELS and value.layout == torch.strided:
        value = value.numpy()
    is_whole = isinstance(value, np.ndarray) and value.dtype.kind in "iub"
    if not is_whole or value.dtype == np.uint32 or value.size < 2:
        return ""
    return f"{value.size}: {zlib.crc32(np.ascontiguousarray(value, np.int64).data)}"


def _leaves(value: Any, key: Key, seen: set[int]) -> Iterator[tuple[Key, Tensor | Plain]]:
    value = _as_tensor(value)
    is_label = isinstance(value, str) and is_in_a_list(key) and not value.endswith(".py")
    if names := _names(value):
        yield key, repr(names)
    elif labels := _labels(value):
        yield key, labels
    elif isinstance(value, str | bytes) and len(value) >= _LEAST_ENCODED:
        yield key, value.encode(errors="replace") if isinstance(value, str) else value
    elif isinstance(value, Tensor | int | float) or is_label:
        yield key, value
    elif id(value) not in seen and len(key) < _DEEPEST:
        seen.add(id(value))
        opened = _opened(value)
        if isinstance(value, _Inert) and private.pickled_members(value.contents):
            settings = value.contents.items()  # of a whole model, such as its mode
            yield from (((*key, k), v) for k, v in settings if isinstance(v, int | float))
        if isinstance(opened, list | tuple):
            opened = dict(enumerate(opened))
        if isinstance(opened, Mapping):
            has_settings = len(opened) <= _MOST_SETTINGS
            for name, item in islice(opened.items(), _LONGEST):
                if has_settings or not isinstance(item, int | float):
                    yield from _leaves(item, (*key, str(name)), seen)


def read(file: Path, copy: Path) -> Checkpoint:
    """Its tensors and its numbers. Nothing if it is damaged, or of another format.

    They are mapped from `copy`, as a thread that rewrote a mapped file would crash this process.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = _load(file, copy)
            values, operators = loaded if isinstance(loaded, graphs.Graph) else (loaded, [])
            return Checkpoint(dict(_leaves(values, (), set())), operators)
    except Exception:  # each library has its own, as for a file that a thread is still writing
        return Checkpoint({}, [])
    finally:
        copy.unlink(missing_ok=True)
