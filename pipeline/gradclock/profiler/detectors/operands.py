"""Operators given tensors of a costly shape or layout."""

import re
from collections import Counter
from collections.abc import Iterator

from gradclock.profiler.charges import Proof, Site
from gradclock.profiler.detectors.loops import backward_share
from gradclock.profiler.evidence import MANY, Clue, Evidence, Op, Operand, by_site
from gradclock.torch_ext.layouts import is_scattered

_LOOKUP = re.compile(r"(Embedding|EmbeddingBag|Index|IndexSelect)Backward\d")
_IMAGE = re.compile(r"convolution|.*pool[23]d.*|.*batch_norm.*|upsample_.*[23]d|native_group_norm")
_MOVES = re.compile(
    r"clone|copy_|_to_copy|detach|.*view.*|permute|transpose|t|select|slice|expand|unbind|split.*"
    r"|(un)?squeeze|as_strided|alias|.*_like|new_.*"
)


def dense_embedding(seen: Evidence) -> Iterator[Clue]:
    """A table that has another use, as a tied output layer is, needs its dense gradient."""
    of_weights = (n for n in seen.plain.nodes if n.source_name.endswith("AccumulateGrad"))
    only_looked_up = (n for n in of_weights if all(map(_LOOKUP.fullmatch, n.source_users)))
    lookups = [n for n in only_looked_up if n.given >= 8 * n.taken]
    tables = by_site(n for n in lookups if n.site.module in seen.embeddings)
    advice = "Then train it with SGD, Adagrad or SparseAdam."

    def describe(sites: list[Site]) -> str:
        nodes = [n for n in lookups if n.site in sites]
        return (
            f"A lookup of {sum(n.taken for n in nodes):,} values gets a dense gradient of "
            f"{sum(n.given for n in nodes):,}, nearly all zeros."
        )

    if tables:
        site, names = seen.costliest(tables), sorted({site.module for site in tables})
        fix = f"Build {', '.join(names)} with sparse=True. {advice}"
        share = seen.share_of(tables)
        yield Clue(
            "dense_embedding", site, share, describe([*tables]), fix, Proof.IF_TRIED, [*tables]
        )
    for site, nodes in by_site(n for n in lookups if n.site not in tables).items():
        share = backward_share(seen, site, _LOOKUP)
        if share > 0.2 and (len(nodes) < MANY or nodes[0].name.startswith("Embedding")):
            fix = f"Look the rows up with F.embedding(ids, table, sparse=True). {advice}"
            yield Clue("dense_embedding", site, share, describe([site]), fix)


def _scattered(op: Op) -> list[Operand]:
    return [x for x in op.inputs if x.size >= 256 and is_scattered(x.shape, x.stride)]


def strided_operand(seen: Evidence) -> Iterator[Clue]:
    computing = (op for op in seen.ops if not op.backward and not _MOVES.fullmatch(op.name))
    found = by_site(op for op in computing if _scattered(op))
    lines: dict[tuple[str, int], list[Site]] = {}
    for site in found:
        lines.setdefault(site[:2], []).append(site)
    for sites in sorted(lines.values(), key=seen.share_of, reverse=True)[:2]:
        site = seen.costliest(sites)
        op = found[site][0]
        operand, copies = _scattered(op)[0], seen.hidden_copies.get(site, 0)
        yield Clue(
            "strided_operand",
            site,
            seen.share_of(sites),
            f"{op.name} gets a view of shape {operand.shape} with strides {operand.stride}, whose "
            "rows and columns are both scattered"
            + (f", and makes {copies:,} hidden copies of pieces of it." if copies else "."),
            "Call .contiguous() on that operand first, or store the data in that order.",
            Proof.ALWAYS,
            sites,
        )


def broadcast_matmul(seen: Evidence) -> Iterator[Clue]:
    inflated: dict[int, tuple[int, Site]] = {}  # storage -> (its true size, where it was blown up)
    found: dict[Site, tuple[int, int, Site]] = {}
    for op in (op for op in seen.ops if not op.backward and op.output and op.inputs):
        assert op.output
        if op.name in ("bmm", "baddbmm", "sum", "mean"):
            operands = op.inputs[-2:]
            for x in operands:
                true, origin = inflated.get(x.storage, (x.held, op.site))
                rest = op.output.size + sum(other.size for other in operands if other is not x)
                is_product = op.name.endswith("bmm") or x.storage in inflated
                if is_product and x.size >= max(4 * true, 2 * rest):
                    found[origin] = x.size, true, op.site
        if op.output.storage not in (x.storage for x in op.inputs):
            true = max(x.held for x in op.inputs)
            inflated.pop(op.output.storage, None)
            if op.name in ("clone", "repeat", "mul") and op.output.size >= 4 * true:
                inflated[op.output.storage] = true, op.site
    for site, (size, true, product) in found.items():
        yield Clue(
            "broadcast_matmul",
            site,
            seen.share_of([site, product]),
            f"A product broadcasts {true:,} elements to {size:,}, and backward forms a gradient of "
            "that size only to sum it.",
            "Write it with torch.einsum, which keeps the shared operand as it is.",
            sites=[product],
        )


def memory_format(seen: Evidence) -> Iterator[Clue]:
    def channels_first(op: Op) -> bool:
        return len(op.inputs[0].shape) in (4, 5) and 1 not in (
            op.inputs[0].stride[1],
            op.inputs[0].shape[1],
        )

    images = (op for op in seen.ops if not op.backward and _IMAGE.fullmatch(op.name) and op.inputs)
    found = by_site(op for op in images if channels_first(op))
    if found:
        site = seen.costliest(found)
        name = Counter(op.name for op in found[site]).most_common(1)[0][0]
        yield Clue(
            "memory_format",
            site,
            seen.share_of(found),
            f"{name} runs on channels-first images, for which this device's kernels are slower.",
            "Convert the model and its input with .to(memory_format=torch.channels_last), or "
            "channels_last_3d for volumes.",
            Proof.ALWAYS,
            [*found],
        )
