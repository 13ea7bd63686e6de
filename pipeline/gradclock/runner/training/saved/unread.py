"""Comparing saved files of an unknown format: a text word by word, and others as numbers."""

import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradclock.runner.training.messages import Unlike
from gradclock.runner.training.saved import names
from gradclock.runner.training.saved.file_pairs import paired_paths, short_name
from gradclock.runner.training.state import Values

_WORD = re.compile(r"(-?\d+\.?\d*(?:[eE][-+]?\d+)?)|([^\W\d]+)")  # a number, or letters
_CLOCK = re.compile(r"\d\d[:-]\d\d[:-]\d\d")
_HEAD = 1000  # characters, which tell a log
_LARGEST_TEXT = 16 << 20  # bytes. A larger file is taken as binary, which is quicker.
_SAMPLED = 1 << 20  # numbers of each file
_MOST_FILES, _MOST_BYTES = 200, 128 << 20  # after which earlier files are left out
_SMALL = 0.01  # a smaller number may be all rounding, unless most are so small


class Numbers(NamedTuple):
    """One for each word of a text, or the bytes of another file as float32."""

    in_all: int
    sample: Values
    size: int  # in bytes
    is_text: bool
    is_log: bool  # or the run's settings


def _step(count: int) -> int:
    """Between the sampled numbers. An odd one meets every column."""
    return 1 + 2 * (count // (2 * _SAMPLED))


def _of_text(text: str, size: int, is_log: bool) -> Numbers:
    words, head = _WORD.findall(_CLOCK.sub("", text)), text[:_HEAD]
    sampled = words[:: _step(len(words))]
    sample = [float(number or zlib.crc32(letters.encode())) for number, letters in sampled]
    is_log |= names.tells_of_the_run(head)
    return Numbers(len(words), np.array(sample), size, True, is_log)


def _numbers_in(file: Path, name: str) -> Numbers:
    size, is_log = file.stat().st_size, names.is_a_log(name) or names.is_of_settings(name)
    with suppress(UnicodeDecodeError):
        if size <= _LARGEST_TEXT and "\0" not in (text := file.read_text("utf-8")):
            return _of_text(text, size, is_log)
    found = np.memmap(file, np.uint8, "r")[: size - size % 4].view(np.float32)
    return Numbers(len(found), np.array(found[:: _step(len(found))]), size, False, is_log)


def numbers_of(files: Mapping[Path, Path]) -> dict[Path, Numbers]:
    """Of the latest. `files` gives the place where each lies."""
    found, nbytes = dict[Path, Numbers](), 0
    for path, file in [*reversed([*files.items()])][:_MOST_FILES]:
        with suppress(OSError):  # a thread may have removed it
            if nbytes < _MOST_BYTES:
                found[path] = _numbers_in(file, path.name)
                nbytes += found[path].size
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


def compare(
    ours: Mapping[Path, Path], theirs: Mapping[Path, Numbers], tolerance: float, trained: int
) -> dict[str, Unlike]:
    """Each of their files that we have too. One without a namesake is held to the most like it.

    A log counts only if it could hold the `trained` numbers. One that is named as a log may
    have another length.
    """
    pairs = paired_paths(theirs, ours)
    paired = numbers_of({path: ours[path] for path in pairs.values()})
    free = {path: file for path, file in ours.items() if path not in paired}
    others = numbers_of(free) if len(pairs) < len(theirs) else {}
    found = {}
    for path, numbers in theirs.items():
        rivals = [paired[pairs[path]]] if pairs.get(path) in paired else [*others.values()]
        is_large, name = numbers.size >= trained, short_name(path, theirs)
        is_as_long = any(rival.in_all == numbers.in_all for rival in rivals)
        is_cut = numbers.is_text and names.is_a_log(name) and not is_as_long
        if is_cut or (numbers.is_log and not is_large):
            found[name] = Unlike(0.0)
        elif rivals and (is_large or path in pairs):
            share = min(_share_off(rival, numbers, tolerance) for rival in rivals)
            found[name] = Unlike(share, may_be_a_model=is_large and not numbers.is_log)
    return found
