"""Which of a follower's tensors is which of the leader's, though an edit may rename them."""

from collections.abc import Callable, Mapping

from gradclock.runner.training.state import Values, norm

_EQUAL = 1e-4


def pair(
    ours: Mapping[str, Values], theirs: Mapping[str, Values], by_order: bool = True
) -> dict[str, str]:
    """Their name for each of ours that has a partner of its size.

    Equal values decide first, since an added layer shifts the names in a `Sequential`. Then equal
    names do, and then, if it may, the order.
    """

    def is_equal(own: str, other: str) -> bool:
        return norm(ours[own][:64], theirs[other][:64]) <= _EQUAL * norm(theirs[other][:64])

    rules: list[Callable[[str, str], bool]] = [
        lambda own, other: own == other and is_equal(own, other),
        is_equal,
        lambda own, other: own == other,
        lambda own, other: by_order,
    ]
    pairs, free = dict[str, str](), dict(theirs)
    for matches in rules:
        for own in (name for name in ours if name not in pairs):
            sized = (other for other in free if len(free[other]) == len(ours[own]))
            if (
                partner := next((other for other in sized if matches(own, other)), None)
            ) is not None:
                pairs[own] = partner
                del free[partner]
    return pairs
