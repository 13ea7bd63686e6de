"""Why is an epoch of mini-batches slower than one full batch?"""

import math

from gradclock.report import plots, units
from gradclock.report.view import Answer, Plot, View
from gradclock.results.outcomes import Verdict
from gradclock.results.records import PHASES
from gradclock.results.stats import Ratio


def _cause(loaded: Ratio, resident: Ratio) -> str:
    """What surely takes over half of the time that an epoch adds to the full batch's."""
    if loaded.verdict != Verdict.SLOWER:
        return "No clear difference" if loaded.verdict == Verdict.UNCLEAR else "It is not"
    if resident.high - 1 < (loaded.low - 1) / 2:
        return "Mostly the loader"
    if resident.low - 1 > (loaded.high - 1) / 2:
        return "Mostly the fixed cost of each step"
    return "Neither the loader nor each step's fixed cost clearly leads"


def answer(view: View, device: str) -> Answer | None:
    loaded, resident = (view.find(device=device, method=m) for m in ("dataloader", "resident"))
    if not loaded or len(resident) < 2 or resident[0].batch_size != loaded[0].batch_size:
        return None
    small, sliced, full = loaded[0], resident[0], resident[-1]
    share = (small.data_s or 0) / sum(small[f"{phase}_s"] or 0 for phase in PHASES)
    ratio = view.ratio(small, full)
    cause = _cause(ratio, view.ratio(sliced, full))
    updates = [math.ceil((row.samples_per_call or 0) / row.batch_size) for row in (small, full)]
    whole = f"batches of {full.batch_size:,}" if updates[1] > 1 else "one full batch"
    points = [
        f"Batches of {small.batch_size:,} from a DataLoader are "
        f"{view.versus(small, full, f'{whole} on the device')}.",
        f"The loader takes {share:.0%} of that epoch, which gets through "
        f"{units.count(small.samples_per_s)} samples a second against "
        f"{units.count(full.samples_per_s)}.",
        f"The same batches, already in memory, are {view.versus(sliced, full, whole)}. They end on "
        "the same weights.",
        f"The work is not equal: the small batches make {updates[0]:,} updates against "
        f"{updates[1]:,}.",
    ]
    metrics = {"slowdown": ratio.value, "loader_share": share}
    metrics["resident_slowdown"] = view.ratio(sliced, full).value
    return Answer.of(f"{cause}, on {device}.", points, metrics)


def figures(view: View) -> list[Plot]:
    rows = view.find(quantity="epoch")
    return [plots.phases(view, rows)] if rows else []
