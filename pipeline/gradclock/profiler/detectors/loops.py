"""Loops whose cost grows with the square of their length."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from gradclock.profiler.charges import Site
from gradclock.profiler.evidence import MANY, Clue, Evidence, by_site

_READS = re.compile(
    r"(Select|Slice|Index|IndexSelect|Gather|Take|Split\w*|Unbind|Diagonal)Backward\d"
)
_WRITES = re.compile(
    r"torch::autograd::CopySlices|(Index(Put|PutImpl|Copy|Add|Fill)|\w*Scatter\w*|Put)Backward\d"
)


def backward_share(seen: Evidence, site: Site, kinds: re.Pattern[str]) -> float:
    return seen.share(lambda spot: spot.site == site and kinds.fullmatch(spot.node))


def select_in_loop(seen: Evidence) -> Iterator[Clue]:
    slices = [n for n in seen.plain.nodes if _READS.fullmatch(n.name) and n.given >= 4 * n.taken]
    repeats = Counter(node.source for node in slices)
    for site, nodes in by_site(n for n in slices if repeats[n.source] >= MANY).items():
        yield Clue(
            "select_in_loop",
            site,
            backward_share(seen, site, _READS),
            f"It takes {len(nodes):,} pieces of a tensor one at a time, so backward fills and adds "
            f"a tensor of the full size ({max(n.given for n in nodes):,} elements) for each.",
            "Cut the tensor once, before the loop, with x.unbind(dim) or x.split(size, dim).",
        )


def cat_in_loop(seen: Evidence) -> Iterator[Clue]:
    joins = ("cat", "stack", "constant_pad_nd")
    for site, ops in by_site(op for op in seen.ops if op.name in joins and not op.backward).items():
        sizes = [op.output.size for op in ops if op.output]
        growing = sum(b > a for a, b in pairwise(sizes))
        if growing >= max(MANY, 0.75 * len(sizes)) and sum(sizes) >= 4 * max(sizes):
            seconds = max(seen.op_seconds.get((site, name), 0) for name in joins)
            yield Clue(
                "cat_in_loop",
                site,
                min(seconds / sum(seen.cost.values()), seen.share_of([site])),
                f"It joins a growing tensor {len(sizes):,} times, copying "
                f"{sum(sizes) / max(sizes):.0f} times its final size.",
                "Append to a list, and call torch.stack or torch.cat once after the loop.",
            )


def inplace_write_loop(seen: Evidence) -> Iterator[Clue]:
    chained = (
        n
        for n in seen.plain.nodes
        if _WRITES.fullmatch(n.name) and _WRITES.fullmatch(n.source_name)
    )
    for site, nodes in by_site(chained).items():
        if len(nodes) >= MANY:
            yield Clue(
                "inplace_write_loop",
                site,
                backward_share(seen, site, _WRITES),
                f"It writes into one tensor {len(nodes) + 1:,} times, and backward copies all "
                f"of it ({max(n.taken for n in nodes):,} elements) for each write.",
                "Append to a list, and call torch.stack once after the loop.",
            )


def growing_graph(seen: Evidence) -> Iterator[Clue]:
    sizes = seen.graph_sizes
    if seen.old_nodes and all(b > a for a, b in pairwise(sizes)):
        site = max(seen.old_nodes, key=seen.old_nodes.__getitem__)
        yield Clue(
            "growing_graph",
            site,
            seen.share(lambda spot: spot.site == site and spot.phase == "backward"),
            f"It uses a tensor that keeps the history of earlier calls, so the graph (now "
            f"{sizes[-1]:,} nodes) gains {sizes[-1] - sizes[-2]:,} with every call.",
            "Call .detach() on what is kept between calls. This changes the gradient, so compare "
            "will call it wrong.",
        )
