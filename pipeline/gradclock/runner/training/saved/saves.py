"""The tensors in the files that a script has written."""

import shutil
import threading
import time
from collections import ChainMap
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradclock.runner import sandbox
from gradclock.runner.ranks.world import World
from gradclock.runner.training.saved import archives, checkpoints, names
from gradclock.runner.training.saved.checkpoints import Key, Plain
from gradclock.runner.training.state import Values, has_values, values_of

_SAMPLED = 64  # elements of each tensor
_COARSE_S = 0.05  # a file that is younger may change again and keep its time
_READ_WITH_ANOTHER = ".distcp", ".onnx.data"
_LARGEST_EARLY = 4 << 20  # bytes
_MOST_EARLY = 200  # files
_QUIET_S, _MOST_WAITS = 0.3, 30


class Sample(NamedTuple):
    """Of one tensor."""

    size: int
    dtype: torch.dtype
    values: Values


class Saved(NamedTuple):
    """What one file holds."""

    tensors: dict[Key, Sample]
    numbers: dict[Key, Plain]  # such as a scheduler's state
    operators: list[str]  # of an exported graph


Files = dict[Path, Saved]
Changes = dict[Path, Saved | None]  # None for a file that is gone, or holds neither


def sample_of(tensor: Tensor) -> Sample:
    values = np.nan_to_num(values_of(tensor, _SAMPLED), posinf=1e30, neginf=-1e30)
    return Sample(tensor.numel(), tensor.dtype, values.astype(np.float64))


def samples_in(files: Iterable[Saved]) -> list[Sample]:
    return [sample for saved in files for sample in saved.tensors.values()]


def changed(files: Files, changes: Changes) -> Files:
    return {path: saved for path, saved in (files | changes).items() if saved}


def can_be_sampled(tensor: Tensor) -> bool:
    """Whole numbers of one byte are quantized weights. Others are counts or indices."""
    return (tensor.is_floating_point() or tensor.dtype == torch.int8) and has_values(tensor)


def _read(file: Path) -> Saved | None:
    found, operators = checkpoints.read(file, sandbox.own_folder() / "reading")
    tensors = {key: each for key, each in found.items() if isinstance(each, Tensor)}
    samples = {key: sample_of(tensor) for key, tensor in tensors.items() if can_be_sampled(tensor)}
    plain = {key: each for key, each in found.items() if not isinstance(each, Tensor)}
    return Saved(samples, plain, operators) if samples or plain else None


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
    if not names.may_hold_a_model(path.name) or path.name.endswith(_READ_WITH_ANOTHER):
        return {}
    members = [_contents(*member) for member in _unpacked(path, file).items()]
    return dict(ChainMap(*members)) if members else {path: file}


class Saves:
    """Ranks share their files, so the first reads for all."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.stamps: dict[Path, sandbox.Stamp] | None = None  # of the files that are known
        self.contents: dict[Path, dict[Path, Saved | Path]] = {}  # of those that were looked into
        self.has_saved = False

    def _written(self) -> dict[Path, sandbox.Stamp]:
        return {} if self.world.rank else sandbox.written()

    def begin(self) -> None:
        """The files so far are data if they are large or many. Others may hold its statistics."""
        written = self._written()
        largest = _LARGEST_EARLY if len(written) <= _MOST_EARLY else -1
        self.stamps = {path: stamp for path, stamp in written.items() if stamp.size > largest}

    def wait_for_writers(self) -> None:
        """At the script's end, a thread or another rank may still be saving."""
        has_thread = sum(not thread.daemon for thread in threading.enumerate()) > 1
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
        for path in new:
            self.contents[path] = _contents(path, sandbox.own_folder() / path)
            found |= {p: each for p, each in self.contents[path].items() if isinstance(each, Saved)}
            if now - written[path].changed > _COARSE_S:
                self.stamps[path] = written[path]
        keys = (key for saved in found.values() if saved for key in saved.tensors)
        self.has_saved |= not all(names.tells_of_training(".".join(key)) for key in keys)
        return found

    def unread(self) -> dict[Path, Path]:
        """Where the files of unknown formats lie, the latest last."""
        parts = (part for contents in self.contents.values() for part in contents.items())
        return {path: file for path, file in parts if isinstance(file, Path)}
