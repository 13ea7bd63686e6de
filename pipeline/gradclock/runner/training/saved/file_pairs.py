"""Which of an edit's saved files is which of the original's, and which tensor in it is which."""

from collections import defaultdict
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path

from gradclock.runner.training.pairing import pair
from gradclock.runner.training.saved.checkpoints import Key
from gradclock.runner.training.saved.saves import Saved
from gradclock.runner.training.state import Values

COMPILED = "_orig_mod."


def plain_name(key: Key) -> str:
    return ".".join(key).replace(COMPILED, "")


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


def paired_paths(ours: Collection[Path], theirs: Collection[Path]) -> dict[Path, Path]:
    """By path, or else by short name, as a folder above that may be named for the time."""
    pairs = {path: path for path in ours if path in theirs}
    free = {short_name(path, theirs): path for path in theirs if path not in pairs}
    names = ((path, short_name(path, ours)) for path in ours if path not in pairs)
    return pairs | {path: free[name] for path, name in names if name in free}
