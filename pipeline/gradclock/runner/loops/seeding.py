"""Seeding the generators that a script or its libraries make without a seed."""

import os
import random
import sys
import zlib
from collections import Counter
from typing import Any

import numpy as np
import torch

from gradclock.torch_ext.frames import HIDDEN, USER, rank


class _Seeds:
    """A seed depends on the library that asks, so that one library does not move another's."""

    def __init__(self, seed: int) -> None:
        self.lineage, self.counts = [seed], Counter[str]()

    def take(self) -> int:
        frame: Any = sys._getframe(1)
        while frame.f_back and rank(frame.f_code.co_filename) == HIDDEN:
            frame = frame.f_back
        is_users = rank(frame.f_code.co_filename) == USER
        asker = "" if is_users else frame.f_globals.get("__name__", "")
        self.counts[asker] += 1
        return zlib.crc32(repr((self.lineage, asker, self.counts[asker])).encode())

    def count_fork(self) -> None:
        self.counts["fork"] += 1

    def enter_child(self) -> None:
        self.lineage.append(self.counts["fork"])
        random.seed(self.take())  # Python has just seeded it from the system


def seed_new_generators(seed: int) -> None:
    """For the rest of this process and its forks. What is meant for secrets stays random."""
    seeds, plain = _Seeds(seed), random.Random.seed

    def seed_python(generator: random.Random, a: Any = None, version: int = 2) -> None:
        caller = sys._getframe(2).f_globals.get("__name__")
        plain(generator, seeds.take() if a is None and caller != "tempfile" else a, version)

    def seed_torch() -> int:
        return torch.manual_seed(seeds.take()).initial_seed()

    vars(np.random.bit_generator)["randbits"] = lambda _: seeds.take()
    random.Random.seed = seed_python  # type: ignore[assignment]
    random.seed = lambda a=None, version=2: seed_python(random.random.__self__, a, version)  # type: ignore[attr-defined]
    torch.seed = torch.random.seed = seed_torch
    os.register_at_fork(before=seeds.count_fork, after_in_child=seeds.enter_child)
