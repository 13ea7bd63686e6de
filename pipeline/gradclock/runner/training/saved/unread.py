"""Comparing saved files of an unknown format, number by number."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradclock.runner.training.saved.contents import is_a_record
from gradclock.runner.training.saved.file_pairs import paired_paths, short_name
from gradclock.runner.training.state import Values

_NUMBER = re.compile(r"-?\d+\.?\d*(?:[eE][-+]?\d+)?")
_LARGEST_TEXT = 64 << 20  # bytes. A larger file is taken as binary, which is quicker.
_SAMPLED = 1 << 20  # numbers of each file
_MOST_FILES = 16  # the latest
_SMALL = 0.01  # a smaller number may be all rounding, unless most are so small


class Numbers(NamedTuple):
    """Those that are written in a text, or the bytes of another file as float32."""

    in_all: int
    sample: Values
    is_text: bool


def _numbers_in(file: Path) -> Numbers:
    size, text = file.stat().st_size, None
    found: Values
    with suppress(UnicodeDecodeError):
        text = file.read_text("utf-8") if size <= _LARGEST_TEXT else None
    if text is None or "\0" in text:
        found, is_text = np.memmap(file, np.float32, "r", shape=size // 4), False
    else:
        found, is_text = np.array(_NUMBER.findall(text), np.float64), True
    step = 1 + 2 * (len(found) // (2 * _SAMPLED))  # an odd one meets every column
    return Numbers(len(found), np.array(found[::step]), is_text)


def numbers_of(files: Mapping[Path, Path], least_bytes: int = 0) -> dict[Path, Numbers]:
    """Of the latest that are large enough. `files` gives the place where each lies."""
    found = dict[Path, Numbers]()
    for path, file in reversed([*files.items()]):
        with suppress(OSError):  # a thread may have removed it
            if len(found) < _MOST_FILES and file.stat().st_size >= max(4, least_bytes):
                found[path] = _numbers_in(file)
    return found


def _share_off(ours: Numbers, theirs: Numbers, tolerance: float) -> float:
    """A text may hold times beside its weights. In a binary file the two cannot be told apart."""
    if (ours.in_all, ours.is_text) != (theirs.in_all, theirs.is_text):
        return 1.0
    if not theirs.in_all:
        return 0.0
    with np.errstate(all="ignore"):
        small = min(_SMALL, float(np.median(abs(np.nan_to_num(theirs.sample)))))
        off = ~np.isclose(ours.sample, theirs.sample, tolerance, tolerance * small, equal_nan=True)
    return float(off.mean() if theirs.is_text else off.any())


def shares_off(
    ours: Mapping[Path, Path], theirs: Mapping[Path, Numbers], tolerance: float
) -> dict[str, float]:
    """For each of their files, by name. One without a namesake is held to the most like it.

    A log may have another length, as it may be written less often.
    """
    pairs = paired_paths(theirs, ours)
    paired = numbers_of({path: ours[path] for path in pairs.values()})
    free = {path: file for path, file in ours.items() if path not in paired}
    others = numbers_of(free) if len(pairs) < len(theirs) else {}
    found = {}
    for path, numbers in theirs.items():
        rivals = [paired[pairs[path]]] if pairs.get(path) in paired else [*others.values()]
        has_other_length = all(rival.in_all != numbers.in_all for rival in rivals)
        if numbers.is_text and is_a_record(path.name) and has_other_length:
            found[short_name(path, theirs)] = 0.0
        elif rivals:
            shares = (_share_off(rival, numbers, tolerance) for rival in rivals)
            found[short_name(path, theirs)] = min(shares)
    return found
