"""Whether a loader's workers draw the same random numbers as each other, or as in another epoch.

The check seeds each batch itself, which would hide that. So each worker first notes the states that
the script has left its generators in, in a file that the loop's process reads.
"""

import json
import random
import zlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

States = dict[str, int]  # a hash of each generator's


class Start(NamedTuple):
    """Of a loader's workers."""

    file: Path
    batches: int  # which tells it from the script's other loaders
    update: int


def states() -> States:
    _, key, position, *_ = np.random.get_state()
    return {
        "Python": hash(random.getstate()[1]),
        "NumPy": zlib.crc32(np.append(key, position).tobytes()),
        "torch": zlib.crc32(torch.get_rng_state().numpy().tobytes()),
    }


class _Worker:
    def __init__(self) -> None:
        self.first: States = {}  # of the generators that it has not drawn from
        self.seeded: States = {}  # for the latest batch


_worker = _Worker()


def before_seeding(start: Start) -> None:
    """In a worker: note the first state of each generator that its last batch drew from."""
    now, info = states(), get_worker_info()
    if not _worker.seeded:
        _worker.first = now
        return
    for name in [name for name in _worker.first if now[name] != _worker.seeded[name]]:
        assert info is not None
        stream = name, start.batches, _worker.first.pop(name)
        with start.file.open("a") as notes:
            notes.write(json.dumps([stream, start.update, info.id, info.num_workers]) + "\n")


def after_seeding() -> None:
    _worker.seeded = states()


def noted_in(file: Path) -> frozenset[str]:
    """Each way in which numbers repeat, in words."""
    found, earlier = set[str](), defaultdict[tuple, set[tuple[int, int]]](set)
    for line in file.read_text().split("\n")[:-1]:  # the last may be half written
        (name, *stream), update, worker, workers = json.loads(line)
        for other_update, other_worker in earlier[name, *stream]:
            if other_update != update:
                found.add(f"draw the same numbers from {name} in each epoch")
            elif other_worker != worker:
                found.add(f"all {workers} draw the same numbers from {name}")
        earlier[name, *stream].add((update, worker))
    return frozenset(found)


def difference(ours: frozenset[str], theirs: frozenset[str]) -> str:
    if only_ours := sorted(ours - theirs):
        return f"its loader's workers {only_ours[0]}, unlike the original's"
    if only_theirs := sorted(theirs - ours):
        return f"the original's workers {only_theirs[0]}, unlike its own"
    return ""
