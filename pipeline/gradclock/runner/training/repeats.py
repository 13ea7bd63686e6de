"""Whether a dataset draws the same random numbers in several workers, epochs or ranks.

The check seeds each batch itself, which would hide that. So each worker first notes the states that
the script has left its generators in, in a file that the loop's process reads.
"""

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from random import getstate  # these two names stay plain while `Seeds` watches their modules
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import get_state
from torch.utils.data import get_worker_info

States = dict[str, int]  # a hash of each generator's


class Stream(NamedTuple):
    """Of random numbers that a dataset has drawn from."""

    generator: str
    batches: int  # of its loader, which tells that from the script's others
    state: int  # the first


class Start(NamedTuple):
    """Of a loader's workers."""

    file: Path
    batches: int
    update: int


class Repeats(NamedTuple):
    ways: frozenset[str] = frozenset()  # in words
    streams: frozenset[Stream] = frozenset()

    @staticmethod
    def of_ranks(each: Sequence["Repeats"]) -> "Repeats":
        counts = Counter(stream for repeats in each for stream in repeats.streams)
        ways = {_way(s, "on several ranks") for s, count in counts.items() if count > 1}
        return Repeats(frozenset(ways.union(*(r.ways for r in each))), frozenset(counts))

    def difference(self, original: "Repeats") -> str:
        if only_ours := sorted(self.ways - original.ways):
            return f"its dataset {only_ours[0]}, unlike the original's"
        if only_theirs := sorted(original.ways - self.ways):
            return f"the original's dataset {only_theirs[0]}, unlike its own"
        return ""

    def falls_otherwise(self, original: "Repeats") -> bool:
        """Whether, outside the check, the same seed would give the two other numbers."""
        return bool(self.streams and original.streams) and self.streams.isdisjoint(original.streams)


def _way(stream: Stream, where: str) -> str:
    return f"draws the same numbers from {stream.generator} {where}"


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


def before_seeding(start: Start) -> None:
    """In a worker: note the first state of each generator that its last batch drew from."""
    now, info = states(), get_worker_info()
    if not _worker.seeded:
        _worker.first = now
        return
    for name in [name for name in _worker.first if now[name] != _worker.seeded[name]]:
        assert info is not None
        stream = Stream(name, start.batches, _worker.first.pop(name))
        with start.file.open("a") as notes:
            notes.write(json.dumps([stream, start.update, info.id, info.num_workers]) + "\n")


def after_seeding() -> None:
    _worker.seeded = states()


class Notes:
    """In the loop's process."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.own: dict[str, Stream] = {}  # the first that it drew from itself, by generator

    def read(self) -> Repeats:
        ways, earlier = set[str](), defaultdict[Stream, set[tuple[int, int]]](set)
        for line in self.file.read_text().split("\n")[:-1]:  # the last may be half written
            fields, update, worker, workers = json.loads(line)
            stream = Stream(*fields)
            for other_update, other_worker in earlier[stream]:
                if other_update != update:
                    ways.add(_way(stream, "in each epoch"))
                elif other_worker != worker:
                    ways.add(_way(stream, f"in all {workers} workers"))
            earlier[stream].add((update, worker))
        return Repeats(frozenset(ways), frozenset([*earlier, *self.own.values()]))
