"""Comparing the files that two scripts save. Two that train alike may still leave other weights."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from gradclock.runner.training.messages import Deviation, Holds
from gradclock.runner.training.saved import places
from gradclock.runner.training.saved.columns import Key, without_numbers
from gradclock.runner.training.saved.contents import Contents, Mismatch, Severity
from gradclock.runner.training.saved.file_pairs import paired_paths, short_name
from gradclock.runner.training.saved.history import History, are_alike
from gradclock.runner.training.saved.names import is_a_by_product, is_a_log
from gradclock.runner.training.saved.saves import Changes, Files, Saved, Saves, changed, samples_in
from gradclock.runner.training.saved.tables import Deviations, is_a_state
from gradclock.runner.training.saved.unread import Unread, UnreadComparison

_PARTICULARS = re.compile(r"(`.*?`(, )?)+|( and )?\S*[\d.]\S+| and \d more")  # keys and files
OfPair = Callable[[Path, Path], Iterator[Mismatch]]


def _sizes(saved: Saved) -> list[int]:
    return sorted(sample.size for sample in saved.tensors.values())


class FileComparison:
    """Of an edit's files with the original's, after the same update."""

    def __init__(self) -> None:
        self.ours: Files = {}
        self.theirs: Files = {}
        self.history = History()
        self.remarks: dict[str, str] = {}  # one of each kind
        self.deviations: dict[tuple[Path, Key], Deviation] = {}  # by the original's file
        self.lost: list[Path] = []  # the original's, with something that none of the edit's has

    def compare(
        self, ours: Changes, theirs: Changes, has_ended: bool, alias: str
    ) -> Mismatch | None:
        """Take in what each side has saved. Returns the gravest mismatch, or keeps remarks."""

        def of_pair(own: Path, other: Path) -> Iterator[Mismatch]:
            sides = short_name(own, self.ours), self.ours[own], self.theirs[other]
            contents = Contents(*sides, self.history, has_ended, other in before, updates, alias)
            yield from contents.mismatches()
            self._note(other, contents.deviations)

        before = self.theirs
        self.ours, self.theirs = changed(self.ours, ours), changed(self.theirs, theirs)
        updates = set(self._by_update(self.ours).values()) if has_ended else set()
        pairs, found = paired_paths(self.ours, self.theirs), list[Mismatch]()
        for own, other in pairs.items():
            if has_ended or own in ours or other in theirs:
                found += of_pair(own, other)
        if has_ended:
            found += self._unpaired(pairs, of_pair, alias)
        if grave := [mismatch for mismatch in found if mismatch[0] <= Severity.UNSURE]:
            return min(grave, key=lambda mismatch: mismatch[0])
        for _, reason in found:
            self.remarks.setdefault(_PARTICULARS.sub("", reason), reason)
        return None

    def compare_unread(self, saves: Saves, theirs: dict[Path, Unread]) -> None:
        """The files that hold no checkpoint, and those that are lost or moved, at the end."""
        pairs = {other: own for own, other in paired_paths(self.ours, self.theirs).items()}
        unread = UnreadComparison(saves, theirs, self.history, len(pairs) < len(self.ours))
        for found in unread.deviations().items():
            self._note(*found)
        recast = (theirs.keys() & self.ours.keys()) | (self.theirs.keys() & saves.unread())
        for path in recast:
            reason = f"its {path.name} is in another format, or one side's is damaged"
            holds = Holds.SETTING if is_a_log(path.name) else Holds.RESULT
            self._note(path, {(): Deviation(holds, reason)})
        lost = [path for path in (*self.lost, *sorted(unread.lost)) if path not in recast]
        spare = self._spare(lost, pairs) | saves.data
        self.deviations |= places.of_lost(lost, spare, [*self.theirs, *theirs])
        self.deviations |= places.of_moved(pairs | unread.pairs)

    def _spare(self, lost: list[Path], pairs: dict[Path, Path]) -> set[Path]:
        """By-products, an optimizer's state, and earlier checkpoints with what is beside them."""
        models = self._by_update(self.theirs)
        series = Counter(without_numbers(str(path)) for path in models)
        latest = max(self._by_update(self.ours).values(), default=0)
        earlier = (path for path, update in models.items() if update <= latest)
        dropped = {path for path in earlier if series[without_numbers(str(path))] > 1}
        folders = {path.parent for path in dropped} - {path.parent for path in pairs}
        resuming = {path for path, saved in self.theirs.items() if is_a_state(saved.table)}
        others = (path for path in lost if path not in models)
        spare = {p for p in others if is_a_by_product(p) or p.parent in folders or p in resuming}
        return dropped | spare

    def _note(self, path: Path, found: Deviations) -> None:
        self.deviations |= {(path, key): deviation for key, deviation in found.items()}

    def _unpaired(self, pairs: dict[Path, Path], of_pair: OfPair, alias: str) -> Iterator[Mismatch]:
        """One file may have two names: those of one update, the latest, or of a size."""
        ours = {path: saved for path, saved in self.ours.items() if path not in pairs}
        theirs = {path: self.theirs[path] for path in sorted(self.theirs.keys() - pairs.values())}
        lost = self._not_in(theirs, ours)
        own, other = self._by_update(ours), self._by_update(theirs)
        by_update = {update: path for path, update in own.items()}
        guesses = {path: by_update[other[path]] for path in lost if other.get(path) in by_update}
        missing = [path for path in other if path in lost and path not in guesses]
        new = self._not_in({path: ours[path] for path in own}, theirs)
        is_thinned = len(new) < len(missing) and max(other.values()) in by_update
        if new and missing and not is_thinned:
            guesses[missing.pop()] = new[-1]
        for path in self._not_in({p: ours[p] for p in ours if p not in own}, theirs):
            rivals = (p for p in reversed(lost) if _sizes(theirs[p]) == _sizes(ours[path]))
            if rival := next((p for p in rivals if p not in guesses), None):
                guesses[rival] = path
        for rival, path in guesses.items():
            yield from ((max(s, Severity.UNSURE), reason) for s, reason in of_pair(path, rival))
        if alias and missing:
            yield Severity.UNSURE, f"no file has the weights of the original's {missing[-1].name}"
        others = (path for path in lost if path not in other and path not in guesses)
        self.lost = [*reversed(missing), *others]

    def _not_in(self, files: Files, others: Files) -> list[Path]:
        """Those that have a tensor which all the others lack. These may be a model's shards."""
        held, tolerance = samples_in(others.values()), self.history.tolerance

        def is_in(saved: Saved) -> bool:
            if not saved.tensors:
                return any(saved.table == each.table for each in others.values())
            has_graph = any(saved.operators == each.operators for each in others.values())
            return (has_graph or not saved.operators) and all(
                any(are_alike(sample, other, tolerance) for other in held)
                for sample in saved.tensors.values()
            )

        return [path for path, saved in files.items() if not is_in(saved)]

    def _by_update(self, files: Files) -> dict[Path, int]:
        """Those that hold weights, earliest first."""
        found = ((self.history.latest_update(each.tensors), path) for path, each in files.items())
        return {path: at for at, path in sorted((at, path) for at, path in found if at)}
