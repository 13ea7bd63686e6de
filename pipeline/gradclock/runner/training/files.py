"""Comparing the files that two scripts save. Two that train alike may still leave other weights."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from gradclock.runner.training.contents import MOST_NAMED, Contents, Mismatch, Severity, listed
from gradclock.runner.training.file_pairs import paired_paths, short_name
from gradclock.runner.training.moments import Moments, are_alike
from gradclock.runner.training.saves import Changes, Files, Saved, changed, samples_in

_PARTICULARS = re.compile(r"(`.*?`(, )?)+|( and )?\S*[\d.]\S+| and \d more")  # keys and files
OfPair = Callable[[Path, Path], Iterator[Mismatch]]


class FileComparison:
    """Of an edit's files with the original's, after the same update."""

    def __init__(self) -> None:
        self.ours: Files = {}
        self.theirs: Files = {}
        self.moments = Moments()
        self.remarks: dict[str, str] = {}  # one of each kind

    @property
    def remark(self) -> str:
        return ". ".join(list(self.remarks.values())[:MOST_NAMED])

    def compare(
        self, ours: Changes, theirs: Changes, has_ended: bool, alias: str
    ) -> Mismatch | None:
        """Take in what each side has saved. Returns the gravest mismatch, or keeps remarks."""

        def of_pair(own: Path, other: Path) -> Iterator[Mismatch]:
            sides = short_name(own, self.ours), self.ours[own], self.theirs[other]
            return Contents(*sides, self.moments, has_ended, alias).mismatches()

        self.ours, self.theirs = changed(self.ours, ours), changed(self.theirs, theirs)
        pairs, found = paired_paths(self.ours, self.theirs), list[Mismatch]()
        for own, other in pairs.items():
            if has_ended or own in ours or other in theirs:
                found += of_pair(own, other)
        if has_ended:
            found += self._unpaired(pairs, of_pair, alias)
        if grave := [mismatch for mismatch in found if mismatch[0] is not Severity.REMARK]:
            return min(grave, key=lambda mismatch: mismatch[0])
        for _, reason in found:
            self.remarks.setdefault(_PARTICULARS.sub("", reason), reason)
        return None

    def _unpaired(self, pairs: dict[Path, Path], of_pair: OfPair, alias: str) -> Iterator[Mismatch]:
        """Two may be the same file under two names: those of one moment, or else the latest."""
        ours = {path: saved for path, saved in self.ours.items() if path not in pairs}
        theirs = {path: self.theirs[path] for path in self.theirs.keys() - pairs.values()}
        lost = [path for path in sorted(theirs) if not self._is_in(theirs[path], ours.values())]
        own, other = self._by_moment(ours), self._by_moment(theirs)
        by_moment = {moment: path for path, moment in own.items()}
        guesses = {path: by_moment[other[path]] for path in lost if other.get(path) in by_moment}
        missing = [path for path in other if path in lost and path not in guesses]
        new = [path for path in own if not self._is_in(ours[path], theirs.values())]
        is_thinned = len(new) < len(missing) and max(other.values()) in by_moment
        if new and missing and not is_thinned:
            guesses[missing.pop()] = new[-1]
        for rival, path in guesses.items():
            yield from ((max(s, Severity.UNSURE), reason) for s, reason in of_pair(path, rival))
        if alias and missing:
            yield Severity.UNSURE, f"no file has the weights of the original's {missing[-1].name}"
        ordered = [*reversed(missing), *(path for path in lost if path not in other)]
        if names := [short_name(path, self.theirs) for path in ordered]:
            yield Severity.REMARK, f"It does not save {listed(names)}"

    def _is_in(self, saved: Saved, files: Iterable[Saved]) -> bool:
        """Whether these files together have all its tensors, as a model's shards do."""
        if not saved.tensors:
            return any(saved.numbers.keys() == each.numbers.keys() for each in files)
        held = samples_in(files)
        return all(
            any(are_alike(sample, other, self.moments.tolerance) for other in held)
            for sample in saved.tensors.values()
        )

    def _by_moment(self, files: Files) -> dict[Path, int]:
        """Those that hold weights, earliest first."""
        found = ((self.moments.of_all(each.tensors.values()), path) for path, each in files.items())
        return {path: at for at, path in sorted((at, path) for at, path in found if at)}
