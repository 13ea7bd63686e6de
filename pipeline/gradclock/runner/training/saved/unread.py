"""Comparing the saved files that hold no checkpoint, once both scripts have ended."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gradclock.runner.training.messages import Deviation, Holds, Shares
from gradclock.runner.training.saved import events, names, signals, texts
from gradclock.runner.training.saved.columns import Table
from gradclock.runner.training.saved.file_pairs import paired_paths, short_name
from gradclock.runner.training.saved.history import History
from gradclock.runner.training.saved.saves import Saves
from gradclock.runner.training.saved.signals import Medium, Signal
from gradclock.runner.training.saved.tables import Deviations, Tables

_LARGEST_TEXT = 16 << 20  # bytes. A larger file is taken as plain bytes, which is quicker.
_MOST_FILES, _MOST_BYTES = 200, 32 << 20  # after which the others have only a checksum


class Unread(NamedTuple):
    size: int  # in bytes
    checksum: bytes
    contents: Table | Signal | None  # None for data, and beyond the limits


def _checksum(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha1").digest()


def _contents(file: Path, name: str, source: bytes) -> Table | Signal:
    if signal := signals.decoded(file):
        return signal
    if names.is_a_tensorboard_log(name):
        with suppress(ImportError):  # tensorboardX writes them too
            return events.scalars(file)
    text = texts.text_of(file, source) if file.stat().st_size <= _LARGEST_TEXT else None
    return signals.of_bytes(file) if text is None else texts.table_of(text, name)


def summarize(saves: Saves) -> dict[Path, Unread]:
    """The original's. Where there are too many to read, the rarest kinds go first."""
    files, found = saves.unread(), {}
    of_its_kind = Counter(path.suffix for path in files)
    count = nbytes = 0
    for path in sorted(reversed(files), key=lambda path: of_its_kind[path.suffix]):
        is_read = path not in saves.data and count < _MOST_FILES and nbytes < _MOST_BYTES
        with suppress(OSError):  # a thread may have removed it
            contents = _contents(files[path], path.name, saves.source) if is_read else None
            found[path] = Unread(files[path].stat().st_size, _checksum(files[path]), contents)
            count, nbytes = count + is_read, nbytes + is_read * found[path].size
    return found


@dataclass
class UnreadComparison:
    saves: Saves  # the edit's
    theirs: dict[Path, Unread]
    history: History
    has_new_checkpoint: bool  # one that the original has no file for

    def __post_init__(self) -> None:
        self.ours = self.saves.unread()
        self.pairs = paired_paths(self.theirs, self.ours)
        self.free = sorted(self.ours.keys() - self.pairs.values())[-_MOST_FILES:]
        self.lost: list[Path] = []  # the original's, for which `deviations` has found no other

    def deviations(self) -> dict[Path, Deviations]:
        """By the original's file. Those that have only a checksum go by their suffix."""
        found = dict(self._by_checksums())
        for path, theirs in self.theirs.items():
            with suppress(OSError):  # a thread may have removed it
                if path not in self.pairs:
                    found[path] = self._unpaired(path)
                elif theirs.contents is not None:
                    found[path] = self._of_pair(self.pairs[path], path)
        return found

    def _by_checksums(self) -> Iterator[tuple[Path, Deviations]]:
        kinds = defaultdict[str, list[Path]](list)
        for path in sorted(path for path in self.pairs if self.theirs[path].contents is None):
            kinds[path.suffix].append(path)
        for suffix, paths in kinds.items():
            if unlike := [path for path in paths if not self._is_same(self.pairs[path], path)]:
                share = len(unlike) / len(paths)
                reason = f"its {short_name(unlike[0], self.theirs)} has other bytes"
                holds = Holds.WEIGHTS if any(map(self._may_be_a_model, unlike)) else Holds.RESULT
                yield (
                    Path(f"*{suffix}"),
                    {(): Deviation(holds, reason, Shares.at_every_limit(share))},
                )

    def _is_same(self, own: Path, other: Path) -> bool:
        return _checksum(self.ours[own]) == self.theirs[other].checksum

    def _may_be_a_model(self, path: Path) -> bool:
        """At a byte for each weight."""
        is_large = self.theirs[path].size >= self.history.trained_size
        return is_large and path not in self.saves.data and names.may_hold_weights(path.name)

    def _of_pair(self, own: Path, other: Path) -> Deviations:
        if self._is_same(own, other):
            return {}
        name, theirs = short_name(other, self.theirs), self.theirs[other].contents
        ours, history = _contents(self.ours[own], other.name, self.saves.source), self.history
        is_plot = isinstance(theirs, Signal) and theirs.medium is Medium.PLOT
        if (is_plot or names.is_a_chart(name)) and names.is_a_log(name):
            return {(): Deviation(Holds.SETTING, f"its {name} may show something else")}
        if isinstance(ours, dict) and isinstance(theirs, dict):
            return Tables(name, ours, theirs, history.trained_size, history.tolerance).deviations()
        holds, share = Holds.WEIGHTS if self._may_be_a_model(other) else Holds.RESULT, 1.0
        if isinstance(ours, Signal) and isinstance(theirs, Signal):
            share = signals.share_off(ours, theirs, history.tolerance)
            if theirs.medium is Medium.BYTES and names.is_a_log(name):
                holds = Holds.RECORD if ours.length == theirs.length else Holds.SETTING
        return {(): Deviation(holds, f"its {name} has other values", Shares.at_every_limit(share))}

    def _unpaired(self, path: Path) -> Deviations:
        """A model may have another name or format. It is held to the file that is most like it."""
        if self._may_be_a_model(path) and self.theirs[path].contents is not None:
            rivals = [self._of_pair(own, path) for own in self.free]
            if rivals:
                return min(rivals, key=lambda each: sum(d.shares.clear for d in each.values()))
            if self.has_new_checkpoint:
                reason = f"it saves a file of another format for {short_name(path, self.theirs)}"
                return {(): Deviation(Holds.RESULT, reason)}
        self.lost.append(path)
        return {}
