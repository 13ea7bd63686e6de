"""The tensors in the files that a script has written."""

import math
import shutil
import sys
import threading
import time
from collections import ChainMap, Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradclock.runner import sandbox
from gradclock.runner.ranks.world import World
from gradclock.runner.training.saved import archives, checkpoints, names
from gradclock.runner.training.saved.columns import Key, Table
from gradclock.runner.training.state import Values, has_values, values_of

_SAMPLED = 64  # elements of each tensor
_PARTS = 256  # of each tensor in a file
_HUGE = 1e12  # the squares of larger numbers may overflow
_QUANTIZED = 0.01  # relative. Rounding may move a few of its whole numbers by one.
_COARSE_S = 0.05  # a file that is younger may change again and keep its time
_READ_WITH_ANOTHER = ".distcp", ".onnx.data"
_LARGEST_EARLY = 4 << 20  # bytes
_MOST_EARLY = 200  # files with one suffix
_QUIET_S, _MOST_WAITS = 0.3, 30


class Sample(NamedTuple):
    """Of one tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Values

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rounding(self) -> float:
        """Relative."""
        return torch.finfo(self.dtype).eps if self.dtype.is_floating_point else _QUANTIZED


class Saved(NamedTuple):
    """What one file holds."""

    tensors: dict[Key, Sample]
    norms: dict[Key, Values]  # of each tensor's parts, which cover what its sample leaves out
    table: Table  # its other values, such as a scheduler's state
    operators: list[str]  # of an exported graph


Files = dict[Path, Saved]
Changes = dict[Path, Saved | None]  # None for a file that is gone, or holds neither


def sample_of(tensor: Tensor) -> Sample:
    values = np.nan_to_num(values_of(tensor, _SAMPLED), posinf=1e30, neginf=-1e30)
    return Sample(tuple(tensor.shape), tensor.dtype, values.astype(np.float64))


def _norms(tensor: Tensor) -> Values:
    values = torch.from_numpy(values_of(tensor)).nan_to_num_().clamp_(-_HUGE, _HUGE)
    starts = np.arange(0, len(values), math.ceil(len(values) / _PARTS))
    return np.sqrt(np.add.reduceat(values.square_().numpy(), starts))


def samples_in(files: Iterable[Saved]) -> list[Sample]:
    return [sample for saved in files for sample in saved.tensors.values()]


def changed(files: Files, changes: Changes) -> Files:
    return {path: saved for path, saved in (files | changes).items() if saved}


def can_be_sampled(tensor: Tensor) -> bool:
    """Whole numbers of one byte are quantized weights. Others are counts or indices."""
    return (tensor.is_floating_point() or tensor.dtype == torch.int8) and has_values(tensor)


def _read(file: Path) -> Saved | None:
    tensors, table, operators = checkpoints.read(file, sandbox.own_folder() / "reading")
    samples = {key: sample_of(tensor) for key, tensor in tensors.items() if can_be_sampled(tensor)}
    norms = {key: _norms(tensors[key]) for key in samples}
    return Saved(samples, norms, table, operators) if samples or table else None


def _unpacked(path: Path, archive: Path) -> dict[Path, Path]:
    """Where each member now lies, by a path such as `model.zip:policy.pth`."""
    found = {}
    try:
        for name, stream in archives.members(archive):
            parts = Path(name.lstrip("/")).parts
            member = path.with_name(":".join([path.name, *parts]))
            found[member] = sandbox.own_folder() / f"member-{hash(member)}{member.suffix}"
            with found[member].open("wb") as copy:
                shutil.copyfileobj(stream, copy)
    except Exception:  # each format has its own, as for a file that a thread is still writing
        return {}
    return found


def _contents(path: Path, file: Path) -> dict[Path, Saved | Path]:
    """Of a file, or of each one in an archive: what it holds, or else where it lies."""
    if saved := _read(file):
        return {path: saved}
    if not names.is_an_output(path.name) or path.name.endswith(_READ_WITH_ANOTHER):
        return {}
    copies = _unpacked(path, file)
    found = dict(ChainMap(*(_contents(*member) for member in copies.items())))
    for copy in {*copies.values()} - {each for each in found.values() if isinstance(each, Path)}:
        copy.unlink()
    return found if copies else {path: file}


class Saves:
    """Ranks share their files, so the first reads for all."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.stamps: dict[Path, sandbox.Stamp] | None = None  # of the files that are known
        self.contents: dict[Path, dict[Path, Saved | Path]] = {}  # of those that were looked into
        self.data: set[Path] = set()  # those that are not
        self.source = b""  # the script's, which it may copy into a log
        self.has_saved = False

    def _written(self) -> dict[Path, sandbox.Stamp]:
        return {} if self.world.rank else sandbox.written()

    def begin(self) -> None:
        """The files so far are data if they are large or many. Others may hold its statistics."""
        written = self._written()
        of_its_kind = Counter(path.suffix for path in written)
        self.stamps = {
            path: stamp
            for path, stamp in written.items()
            if stamp.size > _LARGEST_EARLY or of_its_kind[path.suffix] > _MOST_EARLY
        }
        self.data = {path for path in self.stamps if names.is_an_output(path.name)}
        self.contents = {path: {path: sandbox.own_folder() / path} for path in self.data}
        with suppress(AttributeError, OSError):  # a notebook has no file
            self.source = Path(str(sys.modules["__main__"].__file__)).read_bytes()

    def wait_for_writers(self) -> None:
        """At the script's end, a thread or another rank may still be saving."""
        has_thread = sum(not thread.daemon for thread in threading.enumerate()) > 1
        has_thread |= any(names.is_a_tensorboard_log(path.name) for path in self._written())
        for _ in range(_MOST_WAITS if has_thread or self.world.size > 1 else 0):
            before = self._written()
            time.sleep(_QUIET_S)
            if self._written() == before:
                return

    def changes(self) -> Changes:
        """Since it was last asked."""
        if self.stamps is None:
            return {}
        written, now = self._written(), time.time()
        new = [path for path, stamp in written.items() if stamp != self.stamps.get(path)]
        outdated = {*new, *self.contents.keys() - written.keys()}
        found: Changes = {inner: None for path in outdated for inner in self.contents.pop(path, ())}
        self.data -= outdated
        for path in new:
            self.contents[path] = _contents(path, sandbox.own_folder() / path)
            found |= {p: each for p, each in self.contents[path].items() if isinstance(each, Saved)}
            if now - written[path].changed > _COARSE_S:
                self.stamps[path] = written[path]
        keys = (".".join(key) for saved in found.values() if saved for key in saved.tensors)
        self.has_saved |= not all(map(names.is_of_a_record, keys))
        return found

    def unread(self) -> dict[Path, Path]:
        """Where the files of unknown formats lie, the latest last."""
        parts = (part for contents in self.contents.values() for part in contents.items())
        return {path: file for path, file in parts if isinstance(file, Path)}
