"""Which phases of a training step grow with the batch?"""

from gradclock.report import plots, units
from gradclock.report.view import Answer, Plot, View
from gradclock.results.outcomes import Verdict
from gradclock.results.records import PHASES

_NOTABLE = 0.2  # growth over the batch sizes tried, as a share of the phase's time


def answer(view: View, device: str) -> Answer | None:
    rows = view.find(device=device, quantity="step", method="dataloader")
    growing, flat, unclear, metrics = dict[str, str](), list[str](), list[str](), {}
    for phase in PHASES:
        if not (fit := view.timings.line(rows, phase)):
            return None
        slope = fit[1]
        notable = (
            _NOTABLE
            * (view.timings.median(rows[0], phase) or 0)
            / (rows[-1].batch_size - rows[0].batch_size)
        )
        metrics[f"{phase}_s_per_sample"] = slope.value
        if slope.low > 0 and slope.value > notable:
            growing[phase] = f"Each added sample lengthens {phase} by {units.span(slope)}."
        else:
            (flat if max(-slope.low, slope.high) <= notable else unclear).append(phase)
    *most, final = [*growing] or ["no phase clearly"]
    subject = f"{', '.join(most)} and {final} grow" if most else f"{final} grows"
    points = [*growing.values()]
    if flat:
        points.append(f"Flat: {', '.join(flat)}.")
    if unclear:
        points.append(f"No clear growth: {', '.join(unclear)}.")
    last = rows[-1]
    misread = view.timings.ratio(last, last, "unwaited_backward", "backward")
    times = [units.seconds(view.timings.median(last, p)) for p in ("unwaited_backward", "backward")]
    if misread.verdict == Verdict.FASTER and misread.high < 0.9:
        reading = f"wrongly reads backward as {times[0]}, not {times[1]}"
    else:
        alike = misread.low > 0.9 and misread.high < 1.1
        reading = "reads much the same" if alike else "is not clearly misled"
        reading += f" here: {times[0]} for backward, against {times[1]}"
    points.append(f"A timer that does not wait for the device {reading}.")
    return Answer.of(f"On {device}, {subject} with the batch.", points, metrics)


def figures(view: View) -> list[Plot]:
    rows = view.find(quantity="step")
    return [plots.phases(view, rows)] if rows else []
