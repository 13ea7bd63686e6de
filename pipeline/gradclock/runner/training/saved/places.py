"""The original's saved files that an edit does not leave, or leaves in another folder."""

from collections.abc import Collection, Mapping
from pathlib import Path

from gradclock.runner.training.messages import MOST_NAMED, Deviation, Holds
from gradclock.runner.training.saved.columns import ROW, Key, without_numbers
from gradclock.runner.training.saved.contents import listed
from gradclock.runner.training.saved.file_pairs import short_name

Found = dict[tuple[Path, Key], Deviation]
_PLACE = (ROW, "place")


def of_lost(lost: list[Path], spare: Collection[Path], theirs: Collection[Path]) -> Found:
    """Each has a deviation of its own, as the control may excuse one whose name is random."""
    found: Found = {}
    for holds in (Holds.RESULT, Holds.SETTING):
        paths = [path for path in lost if (path in spare) == (holds is Holds.SETTING)]
        names = [short_name(path, theirs) for path in paths[:MOST_NAMED]]
        reason = f"it does not save {listed(names, len(paths))}"
        found |= {(path, _PLACE): Deviation(holds, reason) for path in paths}
    return found


def of_moved(pairs: Mapping[Path, Path]) -> Found:
    """`pairs` are by the original's file. Among its own folders, a file's may tell its class."""
    folders = {other.parent for other in pairs}
    found: Found = {}
    for other, own in pairs.items():
        is_swapped = own.parent != other.parent and own.parent in folders
        if is_swapped or without_numbers(own.parent.name) != without_numbers(other.parent.name):
            reason = f"it saves {short_name(other, [own])} as {short_name(own, [other])}"
            found[other, _PLACE] = Deviation(Holds.RESULT if is_swapped else Holds.SETTING, reason)
    return found
