"""Which of an edit's saved files is which of the original's, and which tensor in it is which."""

import re
from collections import defaultdict
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path

from gradclock.runner.training.pairing import pair
from gradclock.runner.training.saved.columns import Key, plain_name
from gradclock.runner.training.saved.saves import Saved
from gradclock.runner.training.state import Values

_STAMP = re.compile(
    r"\d[\d_:T-]{6,}\d"  # a date or a time
    r"|(?<=tfevents)\..*(?=\.\d+$)"  # TensorBoard adds the host and the process
)


def _by_size(saved: Saved) -> dict[int, dict[str, Values]]:
    groups = defaultdict[int, dict[str, Values]](dict)
    for key, sample in saved.tensors.items():
        groups[sample.size][plain_name(key)] = sample.values
    return groups


def paired_keys(ours: Saved, theirs: Saved) -> dict[Key, Key]:
    """By name, unless both have names that the other lacks, as when layers were renamed."""
    own, other = ({plain_name(key): key for key in saved.tensors} for saved in (ours, theirs))
    by_name = own.keys() <= other.keys() or other.keys() <= own.keys()
    pairs, rivals = dict[str, str](), _by_size(theirs)
    for size, some in _by_size(ours).items():
        same = {name: name for name in some if name in rivals[size]}
        pairs |= same if by_name else pair(some, rivals[size])
    return {own[name]: other[partner] for name, partner in pairs.items()}


def short_name(path: Path, others: Collection[Path]) -> str:
    """With as many of its folders as tell it from the others."""

    def shared(other: Path) -> int:
        parts = zip(reversed(path.parts), reversed(other.parts), strict=False)
        return len(list(takewhile(lambda both: both[0] == both[1], parts)))

    namesakes = (other for other in others if other.name == path.name and other != path)
    least = path.name.startswith(".")  # a distributed checkpoint goes by its folder
    return "/".join(path.parts[-1 - max([least, *map(shared, namesakes)]) :])


def _by_name(paths: Collection[Path], among: Collection[Path]) -> dict[str, list[Path]]:
    namesakes, groups = defaultdict[str, list[Path]](list), defaultdict[str, list[Path]](list)
    for path in among:
        namesakes[path.name].append(path)
    for path in sorted(paths):
        groups[_STAMP.sub("", short_name(path, namesakes[path.name]))].append(path)
    return groups


def paired_paths(ours: Collection[Path], theirs: Collection[Path]) -> dict[Path, Path]:
    """By path, or else by short name without its date, as that or a folder may tell the time."""
    pairs = {path: path for path in ours if path in theirs}
    own, other = (_by_name(set(side) - pairs.keys(), side) for side in (ours, theirs))
    for name, paths in own.items():
        if len(paths) == len(other[name]):
            pairs |= zip(paths, other[name], strict=True)
    return pairs
