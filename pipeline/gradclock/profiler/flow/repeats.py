"""Which operators compute what was computed before: in their step, in another, or an epoch ago."""

import re
from collections.abc import Container, Sequence

from gradclock.profiler.evidence import Again, Repeat, Samples
from gradclock.profiler.flow.values import Act, Batch, Read, Write
from gradclock.profiler.timeline import ACCUMULATE

_FRESH_MEMORY = re.compile(r"clone|new_.*|.*_like|zeros?_?|fill_|empty.*|lift_fresh")
_PICKS = "index", "index_select"
_PAIRS_ROWS = re.compile(r"(add)?mm|_cdist_forward|_euclidean_dist")


def _within_the_step(acts: Sequence[Act], summed: Container[int]) -> None:
    """`summed` are the backward passes that only add to the gradients of the pass before."""
    firsts: dict[int, Act] = {}
    walks: dict[int | None, int] = {}  # the latest pass that ran each node
    again: set[int] = set()  # the passes that ran a node of an earlier one
    for act in acts:
        op, first = act.op, firsts.setdefault(act.value, act).op
        if op.is_recomputed and first.runs is None:
            op.repeats = Repeat(Again.CHECKPOINT)
        elif first is not op and op.runs == first.runs and not (op.runs and op.walk == first.walk):
            op.repeats = Repeat(Again.WALK if op.runs else Again.STEP, first)
        elif op.spot.node == ACCUMULATE:  # all these have one number, and a weight's may last
            op.repeats = Repeat(Again.WALK) if op.walk in summed and op.walk in again else None
        elif op.backward and op.runs is not None:
            since = range(walks.setdefault(op.runs, op.walk) + 1, op.walk + 1)
            if since and all(walk in summed for walk in since):
                op.repeats = Repeat(Again.WALK)
        if op.repeats and op.repeats.when == Again.WALK:
            again.add(op.walk)


class _BySample:
    """Follows what depends only on the samples and on `constants`, beside another step."""

    def __init__(self, others: Sequence[Act], constants: Container[Write]) -> None:
        self.values, self.calls = {act.value for act in others}, {act.call for act in others}
        self.starts = {(read.whole, read.offset) for act in others for read in act.reads}
        self.constants = constants
        self.batches: dict[Write, set[Batch]] = {}  # that each steady value depends on
        self.picks: list[Batch] = []

    def _of_read(self, read: Read) -> set[Batch] | None:
        """None if it changes with training."""
        if read.batch:
            return {read.batch}
        if read.write not in self.constants:
            return self.batches.get(read.write)
        is_slice = bool(read.shape) and 2 * read.shape[0] <= read.rows
        if (read.whole, read.offset) in self.starts or not is_slice:
            return set()
        key = hash((read.whole, read.offset))
        self.picks.append(Batch(key, read.shape[0], read.rows, read.whole))
        return {self.picks[-1]}

    def is_of_samples(self, read: Read) -> bool:
        """Picking the rows is needed in any case."""
        return bool(self._of_read(read))

    def _picked(self, act: Act, given: list[set[Batch] | None]) -> set[Batch] | None:
        """Rows of a constant table, by indices that change."""
        if (
            act.op.name not in _PICKS
            or len(given) != 2
            or given[0] != set()
            or given[1] is not None
        ):
            return None
        table, indices = act.reads[0].shape, act.reads[1].shape
        if len(indices) != 1 or act.op.outputs[0].shape != (*indices, *table[1:]):
            return None
        pick = Batch(act.reads[1].value, indices[0], table[0])
        self.picks.append(pick._replace(table=act.reads[0].whole))
        return {pick}

    def follow(self, act: Act) -> set[Batch] | None:
        """The batches that its result depends on, if it depends on nothing else that changes."""
        given = [self._of_read(read) for read in act.reads]
        found = self._picked(act, given)
        if act.value in self.values and all(each == set() for each in given):
            found = set()
        elif act.op.name == "lift_fresh":  # it reads only itself
            found = set() if act.value in self.values else None
        elif not (found or act.is_opaque or None in given) and act.call in self.calls:
            found = set().union(*filter(None, given))
            if len(found) > 1 or any(_mixes(act, given, batch.count) for batch in found):
                found = None
        if found is not None:
            self.batches.update(dict.fromkeys(act.writes, found))
        return found


def _mixes(act: Act, given: list[set[Batch] | None], count: int) -> bool:
    """Whether a sample's result would be another in another batch."""
    own = [read.shape for read, batches in zip(act.reads, given, strict=True) if batches]
    made = act.op.output
    if not made or made.size % count:
        return True
    if _PAIRS_ROWS.fullmatch(act.op.name) and sum(len(shape) == 2 for shape in own) > 1:
        return True
    return count > 1 and own[0][:1] == (count,) and made.shape in (own[0][1:], (1, *own[0][1:]))


def _across_steps(acts: Sequence[Act], steady: _BySample) -> None:
    kept: dict[Write, int] = {}
    sizes: dict[Write, int] = {}
    for act in acts:
        batches, op = steady.follow(act), act.op
        if batches and any(map(steady.is_of_samples, act.reads)):
            if op.repeats or op.runs:
                continue
            [batch] = batches
            op.repeats = Repeat(Again.EPOCH, samples=Samples(batch.count, batch.total))
            sizes.update(zip(act.writes, (made.nbytes for made in op.outputs), strict=False))
        elif act.value in steady.values and not op.runs:
            op.repeats = Repeat(Again.ALWAYS)
        else:
            kept.update({r.write: sizes[r.write] for r in act.reads if r.write in sizes})
    for write, nbytes in kept.items():
        if write.act and write.act.op.repeats:
            write.act.op.repeats = write.act.op.repeats._replace(kept_bytes=nbytes)


def mark_repeats(
    acts: Sequence[Act], others: Sequence[Act], summed: Container[int], constants: Container[Write]
) -> Samples:
    """Of one step's operators, beside another's. Returns the rows that it takes of a table."""
    used = [act for act in acts if act.op.unused < 1]
    _within_the_step(used, summed)
    steady = _BySample(others, constants)
    _across_steps([act for act in used if others and act.op.in_model], steady)
    for op in (act.op for act in used if _FRESH_MEMORY.fullmatch(act.op.name)):
        if op.repeats and op.repeats.when in (Again.STEP, Again.ALWAYS):
            op.repeats = None
    table = max(steady.picks, key=lambda pick: pick.total, default=Batch(0, 0))
    alike = (pick for pick in set(steady.picks) if pick[2:] == table[2:])
    return Samples(sum(pick.count for pick in alike), table.total)
