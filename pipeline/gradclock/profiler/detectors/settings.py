"""Types, values and switches that slow down everything they reach."""

from collections.abc import Iterator

from gradclock.profiler.charges import Proof
from gradclock.profiler.evidence import Clue, Evidence
from gradclock.profiler.words import duration

_WIDE = "torch.float64"
_ANOMALY = "Anomaly detection is on: each operation records a stack trace, and each gradient is "
_ANOMALY += "searched for NaN."


def denormals(seen: Evidence) -> Iterator[Clue]:
    if ops := [op for op in seen.ops if any(x.denormal for x in op.inputs + op.outputs)]:
        sites = {op.site for op in ops}
        yield Clue(
            "denormals",
            seen.costliest(sites),
            seen.share_of(sites),
            f"{len(ops):,} operations meet denormal numbers, which this processor handles slowly.",
            "Call torch.set_flush_denormal(True) at the start of the program.",
            Proof.ALWAYS,
            sites,
        )


def float64(seen: Evidence) -> Iterator[Clue]:
    if ops := [op for op in seen.ops if op.output and op.output.dtype == _WIDE and op.largest > 1]:
        sites = {op.site for op in ops}
        # On a CPU, float32 is at best twice as fast. Only its convolutions have better kernels.
        saved = sum(op.seconds / (1 if seen.on_gpu or "conv" in op.name else 2) for op in ops)
        recorded = sum(op.seconds for op in seen.ops if op.site in sites)  # which slows them
        yield Clue(
            "float64",
            ops[0].site,
            saved * min(seen.share_of(sites) / recorded, 1 / sum(seen.cost.values())),
            f"float64 enters here, and {len(ops):,} operators compute in it.",
            "Make this float32, and the model with it, unless you need the precision.",
            Proof.IF_TRIED,
            sites,
        )


def anomaly_mode(seen: Evidence) -> Iterator[Clue]:
    if seen.anomaly_mode:
        share, evidence = 1.0, _ANOMALY
        if seen.anomaly_seconds:
            on_s, off_s = seen.anomaly_seconds
            share = max(0, 1 - off_s / on_s)
            evidence += f" A step takes {duration(on_s)} with it, and {duration(off_s)} without."
        yield Clue(
            "anomaly_mode",
            seen.anomaly_site or seen.costliest(),
            share,
            evidence,
            "Remove torch.autograd.set_detect_anomaly(True) once you have finished debugging.",
            Proof.IF_TRIED,
            {spot.site for spot in seen.wall},
        )
