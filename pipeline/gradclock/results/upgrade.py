"""Results of earlier releases, made like today's as they are loaded. No other code knows them."""

from typing import Any

from gradclock.results.findings import kind_of
from gradclock.results.records import Row

_COMPARED_ONCE = (
    "They were compared once, by the batch's gradient, as built and without randomness."
)
_THREE_STEPS = "The first 3 steps' losses, gradients and updates agree."
LATER_COLUMNS = {"ranks": 1}  # of `cases.csv`, each with its value where a result lacks it


def as_summed(row: Row) -> tuple[object, ...]:
    """The values that a row's checksum covers, which are the same with or without those."""
    return tuple(v for name, v in vars(row).items() if (name, v) not in LATER_COLUMNS.items())


def upgrade(meta: dict[str, Any], rows: list[Row], findings: dict[str, Any] | None) -> None:
    """Fill in what `run.json` and `findings.json` lack, in place."""
    meta.setdefault("joint_ratios", False)
    if meta["kind"] == "compare" and "check" not in meta:
        meta.setdefault("caveats", [_COMPARED_ONCE])
    if meta["kind"] == "tune" and "check" not in meta:
        meta.setdefault("caveats", [_THREE_STEPS])
    for row in rows:  # the plain methods that `explain` tried were left out
        plain = {
            "base": row.method,
            "own": False,
            "compiled": False,
            "captured": False,
            "usage": "",
        }
        meta["methods"].setdefault(row.method, plain)
    for workload in meta["workloads"].values():
        if "lone_input" not in workload:  # its methods' lines do not give the checked numbers
            workload["lone_input"] = False
            for method in meta["methods"].values():
                method["usage"] = ""
    if findings:
        for finding in findings["findings"]:
            finding.setdefault("kind", kind_of(finding["cause"], findings["on_gpu"]))
        for place in (*findings["findings"], *findings["lines"]):
            place.setdefault("calls", None)
