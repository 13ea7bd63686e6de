"""The tensors in the files that a script has written since it began to train."""

import hashlib
import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradclock.runner import sandbox
from gradclock.runner.ranks.world import World
from gradclock.runner.training.saved import checkpoints
from gradclock.runner.training.saved.checkpoints import Key
from gradclock.runner.training.state import Values, has_values, values_of

_SAMPLED = 64  # elements of each tensor
_COARSE_S = 0.05  # a file that is younger may change again and keep its time
_NO_MODEL = re.compile(r"tfevents|\.(log|png|jpe?g|gif|mp4|svg|pdf|pyc)$")
_READ_WITH_ANOTHER = ".distcp", ".onnx.data"
_QUIET_S, _MOST_WAITS = 0.3, 30


class Sample(NamedTuple):
    """Of one tensor."""

    size: int
    dtype: torch.dtype
    values: Values


class Saved(NamedTuple):
    """What one file holds."""

    tensors: dict[Key, Sample]
    numbers: dict[Key, float]  # such as a scheduler's state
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


def _read(folder: Path, path: Path) -> Saved | None:
    found, operators = checkpoints.read(folder / path, folder / "reading")
    tensors = {key: each for key, each in found.items() if isinstance(each, Tensor)}
    samples = {key: sample_of(tensor) for key, tensor in tensors.items() if can_be_sampled(tensor)}
    numbers = {key: each for key, each in found.items() if not isinstance(each, Tensor)}
    return Saved(samples, numbers, operators) if samples or numbers else None


class Saves:
    """Ranks share their files, so the first reads for all."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.stamps: dict[Path, sandbox.Stamp] | None = None  # of the files that are known
        self.held: set[Path] = set()  # those that could be read
        self.unread: set[Path] = set()
        self.has_saved = False

    def _written(self) -> dict[Path, sandbox.Stamp]:
        return {} if self.world.rank else sandbox.written()

    def begin(self) -> None:
        """What is there so far is data."""
        self.stamps = self._written()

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
        found: Changes = dict.fromkeys(self.held - written.keys())
        for path, stamp in written.items():
            if stamp != self.stamps.get(path):
                found[path] = _read(sandbox.own_folder(), path)
                if now - stamp.changed > _COARSE_S:
                    self.stamps[path] = stamp
        self.held = (self.held - found.keys()) | {path for path, saved in found.items() if saved}
        self.has_saved |= any(saved and saved.tensors for saved in found.values())
        self.unread = ((self.unread | found.keys()) & written.keys()) - self.held
        return found

    def digests(self, least_bytes: int = 0) -> dict[Path, bytes]:
        """Of the files that could not be read, and that may hold a model."""
        found = {}
        for path in self.unread:
            if _NO_MODEL.search(path.name) or path.name.endswith(_READ_WITH_ANOTHER):
                continue
            file = sandbox.own_folder() / path
            with suppress(OSError), file.open("rb") as stream:  # a thread may have removed it
                if file.stat().st_size >= least_bytes:
                    found[path] = hashlib.file_digest(stream, "sha256").digest()
        return found
