"""Whether a dataset draws the same random numbers in several workers, epochs or ranks.

The check seeds each batch itself, which would hide that. So each worker first notes the states that
the script has left its generators in, in a file that the loop's process reads.
"""

import json
import tempfile
import zlib
from collections import defaultdict
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from random import getstate  # these two names stay plain while `Seeds` watches their modules
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import get_state
from torch.utils.data import get_worker_info

from gradclock.runner.training.messages import DatasetDraws, RandomStream

States = dict[str, int]  # a hash of each generator's


class Start(NamedTuple):
    """Of a loader's workers."""

    batches: int
    update: int


def states() -> States:
    _, key, position, *_ = get_state()
    return {
        "Python": hash(getstate()[1]),
        "NumPy": zlib.crc32(np.append(key, position).tobytes()),
        "torch": zlib.crc32(torch.default_generator.get_state().numpy().tobytes()),
    }


class _Worker:
    def __init__(self) -> None:
        self.first: States = {}  # of the generators that it has not drawn from
        self.seeded: States = {}  # for the latest batch


_worker = _Worker()


def before_seeding(start: Start, file: Path) -> None:
    """In a worker: note the first state of each generator that its last batch drew from."""
    now, info = states(), get_worker_info()
    if not _worker.seeded:
        _worker.first = now
        return
    for name in [name for name in _worker.first if now[name] != _worker.seeded[name]]:
        assert info is not None
        stream = RandomStream(name, start.batches, _worker.first.pop(name))
        with file.open("a") as notes:
            notes.write(json.dumps([stream, start.update, info.id, info.num_workers]) + "\n")


def after_seeding() -> None:
    _worker.seeded = states()


class Notes:
    """In the loop's process."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.has_workers = self.keeps_workers = False
        self.own: dict[str, RandomStream] = {}  # the first that it drew from itself, by generator

    @cached_property
    def file(self) -> Path:
        """Made for the first worker, as ranks that are forked must each have their own."""
        self.has_workers = True
        return Path(self.stack.enter_context(tempfile.NamedTemporaryFile()).name)

    def read(self) -> DatasetDraws:
        ways, earlier = set[str](), defaultdict[RandomStream, set[tuple[int, int]]](set)
        text = self.file.read_text() if self.has_workers else ""
        for line in text.split("\n")[:-1]:  # the last may be half written
            fields, update, worker, workers = json.loads(line)
            stream = RandomStream(*fields)
            for other_update, other_worker in earlier[stream]:
                if other_update != update:
                    ways.add(stream.repeating("in each epoch"))
                elif other_worker != worker:
                    ways.add(stream.repeating(f"in all {workers} workers"))
            earlier[stream].add((update, worker))
        streams = frozenset([*earlier, *self.own.values()])
        return DatasetDraws(frozenset(ways), streams, self.keeps_workers)
