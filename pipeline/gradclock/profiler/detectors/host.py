"""Time that goes to Python, to the compiler or to waiting, and not to arithmetic."""

from collections.abc import Iterator
from statistics import median

from gradclock.profiler.evidence import Clue, Evidence, by_site
from gradclock.profiler.traces import clues


def scalar_reads(seen: Evidence) -> Iterator[Clue]:
    """On a CPU a read costs no more than any small operator, so they must be many of a line's."""
    least, reads = 8 if seen.on_gpu else 64, seen.plain.reads
    if sites := [
        site
        for site, ops in by_site(seen.ops).items()
        if reads.get(site, 0) >= max(least, 0 if seen.on_gpu else len(ops) / 6)
    ]:
        count = sum(reads[site] for site in sites)
        yield Clue(
            "scalar_reads",
            max(sites, key=lambda site: seen.share_of([site], wall=True)),
            seen.share_of(sites, wall=True),
            f"It reads {count:,} tensor elements one at a time"
            + (", each a wait for the GPU." if seen.on_gpu else "."),
            "Compute on whole tensors. gradclock.forbid_scalar_reads() raises at any read left.",
            sites=sites,
        )


def waits(seen: Evidence) -> Iterator[Clue]:
    """Reads and copies that make the host wait for the device. Many reads are `scalar_reads`."""
    many = {site[:2] for clue in scalar_reads(seen) for site in clue.sites}
    for clue in clues.waits(seen.activity) if seen.activity else ():
        if clue.site[:2] not in many:
            yield clue


def vmap_fallback(seen: Evidence) -> Iterator[Clue]:
    for (site, operator), share in seen.vmap_fallbacks.items():
        yield Clue(
            "vmap_fallback",
            site,
            share,
            f"vmap has no rule for {operator}, and runs it once for each sample.",
            "Write it with other operators, or for per-sample gradients use method=layerwise.",
        )


def recompilation(seen: Evidence) -> Iterator[Clue]:
    if len(seen.recompiling_s) >= 2:
        slow = median(seen.recompiling_s)
        yield Clue(
            "recompilation",
            seen.costliest(phase="forward"),
            max(0.0, 1 - sum(seen.wall.values()) / slow),
            f"torch.compile compiled again on the third and fourth calls, at {slow:.2g} s each.",
            "Run with TORCH_LOGS=recompiles to see which value changes, and make it a tensor.",
        )
