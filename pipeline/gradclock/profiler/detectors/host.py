"""Time that goes to Python, to the compiler or to waiting, and not to arithmetic."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from gradclock.profiler.charges import Proof, Site
from gradclock.profiler.evidence import Clue, Evidence, Op, Spot, by_site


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


def host_copies(seen: Evidence) -> Iterator[Clue]:
    def crosses(op: Op) -> bool:
        devices = {x.device for x in (*op.inputs, op.output) if x}
        return op.name in ("_to_copy", "copy_") and len(devices) > 1

    def in_model(site: Site, spot: Spot) -> bool:
        return spot.site == site and spot.phase in ("forward", "backward")

    for site, ops in by_site(filter(crosses, seen.ops)).items():
        if share := seen.share(partial(in_model, site), wall=True):
            yield Clue(
                "host_copies",
                site,
                share,
                f"It copies between the host and the GPU, and waits, {len(ops):,} times a call.",
                "Create the tensor on the device, or keep it there with register_buffer.",
            )


def launch_overhead(seen: Evidence) -> Iterator[Clue]:
    busy = sum(seen.cost.values()) / sum(seen.wall.values())
    if seen.has_kernels and seen.can_capture and busy < 0.5 and seen.goal.baseline == "backward":
        yield Clue(
            "launch_overhead",
            max(seen.wall, key=seen.wall.__getitem__).site,
            1 - busy,
            f"The GPU works for {busy:.0%} of the time, and otherwise waits for Python to launch "
            f"{len(seen.ops):,} small operations.",
            f'Capture them with gradclock.{seen.goal.name}(model, loss_fn, "autograd_graph"), or '
            "use a larger batch.",
            Proof.ALWAYS,
            {spot.site for spot in seen.wall},
        )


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
