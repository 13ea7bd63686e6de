"""What one call of an operator does to the owners. Calls of the same shapes share the answer."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from gradclock.methods.ownership.calls import Call, Owned
from gradclock.methods.ownership.labels import (
    SEVERAL,
    Label,
    Layout,
    Owners,
    apart_from,
    labelled,
    nobody,
    on_axis,
    pooled,
    small,
)
from gradclock.methods.ownership.operators import Operator

UNKNOWN = "does something through which samples cannot be followed"


class Kind(Enum):
    """Of a tensor."""

    SHARED = "no element comes from a sample"
    OWN = "each element comes from one sample at most"
    POOLED = "each element comes from several, or from none"
    MIXED = "some come from several, and some from one"

    @property
    def has_several(self) -> bool:
        return self in (Kind.POOLED, Kind.MIXED)


def kind_of(owners: Owners) -> Kind:
    owners = small(owners)
    if (owners == SEVERAL).any():
        return Kind.MIXED if (owners >= 0).any() else Kind.POOLED
    return Kind.OWN if (owners >= 0).any() else Kind.SHARED


class Use(NamedTuple):
    """How much of the batch goes into a call."""

    samples: int
    operands: int


class Outcome(NamedTuple):
    labels: list[Label | None]  # for each result
    kind: Kind  # of the first
    operands: list[Kind]
    use: Use
    terms: Owners | None  # if it reduces samples that were apart until then
    doubt: str
    picked: int | None
    on_values: bool  # whether a sample's floating-point numbers go in
    numbers: list[tuple[str, int | None]]  # the arguments that are one number for all samples
    options: list[tuple[str, int | None]]  # the other real numbers, such as `eps`, and the words
    by_place: list[tuple[int, int]]  # shared arguments that run along the samples, with that axis
    is_plain: bool  # whether the labels are all that there is to it


def _guess(call: Call) -> Owned:
    """For an unknown operator: that it keeps the rows. Passes of each sample alone test that."""
    rows = next(o for o in call.owners if kind_of(o) is not Kind.SHARED)
    line = apart_from(rows, 0).ravel()
    found = [
        on_axis(line, 0, t.dim()) if t.dim() and t.shape[:1] == rows.shape[:1] else nobody(0)
        for t in call.results
    ]
    return Owned(found, doubt=UNKNOWN)


def _labels(found: Owned, call: Call, written: list[Label | None] | None) -> list[Label | None]:
    labels = []
    for i, (owners, result) in enumerate(zip(found.results, call.results, strict=False)):
        whole = (written[i], result.untyped_storage().nbytes()) if written else (None, 0)
        labels.append(labelled(owners, Layout.of(result), *whole))
    return labels


def _is_number(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 1 and kind_of(value) is Kind.SHARED
    return type(value) in (int, float)


def _by_place(call: Call, given: dict[str, int | None], result: Owners) -> list[tuple[int, int]]:
    """Of an elementwise operator. An axis is counted from the end."""
    axes = [axis for axis in range(-result.ndim, 0) if (pooled(result, [axis]) == SEVERAL).any()]
    return [
        (position, axis)
        for name, position in given.items()
        if position is not None and isinstance(owners := call[name], np.ndarray)
        for axis in axes
        if owners.ndim >= -axis and owners.shape[axis] > 1 and kind_of(owners) is Kind.SHARED
    ]


def _owned(operator: Operator, call: Call, kinds: list[Kind]) -> Owned:
    if operator.rule is None and set(kinds) <= {Kind.SHARED}:
        return Owned([])
    found = operator.rule(call) if operator.rule else _guess(call)
    return found if isinstance(found, Owned) else Owned([np.asarray(found)])


def _use(call: Call, kinds: list[Kind]) -> Use:
    samples = {owner for owners in call.owners for owner in np.unique(small(owners)) if owner >= 0}
    return Use(len(samples), sum(kind is not Kind.SHARED for kind in kinds))


def outcome_of(
    operator: Operator,
    call: Call,
    given: dict[str, int | None],
    written: list[Label | None] | None,
    after_picks: bool,
) -> Outcome:
    """`given` has each argument's position, or None for a keyword.

    `written` has the labels that the results had before, if the operator writes into them.
    """
    kinds = list(map(kind_of, call.owners))
    try:
        labels = _labels(found := _owned(operator, call, kinds), call, written)
    except ValueError:  # the samples lie on axes that the rule does not expect
        labels = _labels(found := _guess(call), call, written)
    reduces = found.terms is not None and kind_of(found.terms) is Kind.OWN
    if reduces and after_picks and not call.shape:  # it may be that only one sample has a part
        labels = _labels(found := found._replace(results=[np.array(SEVERAL)]), call, written)
    kind = kind_of(np.asarray(found.results[0])) if found.results else Kind.SHARED
    sampled = (
        t for (_, t), own in zip(call.operands, kinds, strict=True) if own is not Kind.SHARED
    )
    is_elementwise = operator.is_pointwise and kind is Kind.OWN
    option_types = (str,) if operator.is_pointwise else (str, float)
    return Outcome(
        labels,
        kind,
        kinds,
        _use(call, kinds),
        found.terms if reduces and kind is Kind.POOLED else None,
        found.doubt,
        found.picked,
        any(tensor.is_floating_point() for tensor in sampled),
        [(n, at) for n, at in given.items() if operator.is_pointwise and _is_number(call[n])],
        [(n, at) for n, at in given.items() if type(call[n]) in option_types],
        _by_place(call, given, np.asarray(found.results[0])) if is_elementwise else [],
        not (
            kind.has_several
            or found.doubt
            or found.picked is not None
            or operator.name == "scatter"
        ),
    )
