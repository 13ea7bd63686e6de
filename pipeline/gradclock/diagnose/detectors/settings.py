"""Types, values and switches that slow down everything they reach."""

from collections.abc import Iterator

from gradclock.diagnose.evidence import Clue, Evidence

_WIDE = "torch.float64"


def denormals(seen: Evidence) -> Iterator[Clue]:
    if ops := [op for op in seen.ops if op.denormal]:
        sites = {op.site for op in ops}
        yield Clue(
            "denormals",
            seen.costliest(sites),
            seen.share_of(sites),
            f"{len(ops):,} operations meet denormal numbers, which this processor handles slowly.",
            "Call torch.set_flush_denormal(True) at the start of the program.",
            ("flush_denormals",),
        )


def float64(seen: Evidence) -> Iterator[Clue]:
    if ops := [op for op in seen.ops if op.output and op.output.dtype == _WIDE]:
        sites = {op.site for op in ops}
        mixed = any(x.dtype == "torch.float32" for op in seen.ops for x in op.inputs)
        yield Clue(
            "float64",
            seen.costliest(sites),
            seen.share_of(sites),
            f"float64 enters here, and {len(ops):,} of {len(seen.ops):,} operations compute in it.",
            "Make this float32, and the model with it, unless you need the precision.",
            ("float32", "inside") if mixed else ("float32",),
        )


def anomaly_mode(seen: Evidence) -> Iterator[Clue]:
    if seen.anomaly_mode:
        yield Clue(
            "anomaly_mode",
            seen.costliest(),
            1.0,
            "Anomaly detection is on: each operation records a stack trace, and each gradient is "
            "searched for NaN.",
            "Remove torch.autograd.set_detect_anomaly(True) once you have finished debugging.",
            ("no_anomaly_mode",),
        )


def unneeded_gradients(seen: Evidence) -> Iterator[Clue]:
    if seen.goal.of_inputs and seen.trainable:
        yield Clue(
            "unneeded_gradients",
            seen.costliest(phase="backward"),
            seen.share(lambda spot: spot.phase == "backward"),
            f"Only the input's gradient is wanted, yet backward computes that of "
            f"{seen.trainable:,} weights too.",
            "Call model.requires_grad_(False), or use torch.autograd.grad(loss, inputs).",
            ("freeze",),
        )
