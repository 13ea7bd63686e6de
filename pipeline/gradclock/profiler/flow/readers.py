"""Which operators' results anything reads, in their own step or a later one."""

from collections.abc import Callable, Sequence

from gradclock.profiler.flow.values import Act, Write


def _behind(acts: Sequence[Act], is_end: Callable[[Act], bool], ends: set[Write]) -> set[Act]:
    """All that the ends need. `ends` grows by the values that they need.

    An operator is also needed for its node in a graph, if what that node computes is.
    """
    found, nodes = set[Act](), set[int | None]()
    for act in reversed(acts):
        has_node = act.op.node is not None and act.op.node in nodes
        if has_node or is_end(act) or not ends.isdisjoint(act.writes):
            found.add(act)
            ends.update(read.write for read in act.reads)
            nodes.add(act.op.runs)
    return found


def mark_unused(acts: Sequence[Act], ends: set[Write]) -> set[Write]:
    """Enter how much of each operator's work nothing reads. Returns the values that are read."""
    read = ends | {write for act in acts for write in act.writes if write.leaves}
    needed = _behind(acts, lambda act: act.has_effect, read)
    for act in acts:
        if act not in needed:
            act.op.unused = 1
        elif act.op.name == "convolution_backward":  # the bias's gradient costs next to nothing
            halves = zip(act.writes[:2], act.op.outputs, strict=False)
            parts = [write in read for write, made in halves if len(made.shape) > 1]
            act.op.unused = 1 - sum(parts) / (len(parts) or 1)
    return read


def mark_training(acts: Sequence[Act], losses: set[Write]) -> None:
    """Enter whether each operator's result reaches a loss that is differentiated."""
    for act in _behind(acts, lambda act: False, set(losses)):
        act.op.trains = True


def mark_steering(acts: Sequence[Act], losses: set[Write]) -> None:
    """Enter whether each collective's result reaches a loss, a gradient or a weight."""

    def is_training(act: Act) -> bool:
        is_update = act.op.spot.phase in ("backward", "optimizer")
        return is_update or any(write.is_weight for write in act.writes)

    if any(act.op.collective for act in acts):
        for act in _behind(acts, is_training, set(losses)):
            act.op.steers = True
