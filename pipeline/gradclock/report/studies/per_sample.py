"""Can each sample's gradient cost as little as the batch's?"""

from gradclock.report import plots, units
from gradclock.report.view import Answer, Plot, View, grouped, label
from gradclock.results.outcomes import Verdict
from gradclock.results.records import Row

_OPENING = {"faster": "Yes", "same": "Yes", "unclear": "No clear difference", "slower": "No"}


def _costs(view: View, device: str, quantity: str = "per_sample") -> list[tuple[Row, list[Row]]]:
    """For each workload at its largest batch: the batch gradient, and the per-sample cases."""
    found = []
    for rows in grouped([r for r in view.ok if r.device == device], "workload").values():
        size = max(row.batch_size for row in rows)
        cases = [row for row in rows if row.batch_size == size and row.quantity == quantity]
        where = {"workload": rows[0].workload, "device": device, "batch_size": size}
        if cases and (wholes := view.find(**where, quantity="gradient", method="backward")):
            found.append((min(wholes, key=lambda row: view.ratio(row, wholes[0]).value), cases))
    return found


def _cheapest(view: View, cases: list[Row], whole: Row) -> Row:
    """By the ratio that is shown, as near ties can fall otherwise against the loop."""
    return min(cases, key=lambda row: view.ratio(row, whole).value)


def answer(view: View, device: str) -> Answer | None:
    if not (costs := _costs(view, device)):
        return None
    (whole, cases), *others = costs
    best = _cheapest(view, cases, whole)
    ratio = view.ratio(best, whole)
    opening = (
        "Nearly"
        if ratio.verdict == Verdict.SLOWER and ratio.high < 1.5
        else _OPENING[ratio.verdict]
    )
    metrics, batch = {"best_cost": ratio.value}, "one batch gradient"
    points = [
        f"With {best.method}, all {whole.batch_size:,} samples' gradients take "
        f"{view.as_long_as(best, whole, batch)}."
    ]
    loop = next((row for row in cases if row.method == "loop"), None)
    if loop and loop is not best:
        metrics["loop_cost"] = view.ratio(loop, whole).value
        counts = f", with {loop.allocations or 0:,} allocations against {whole.allocations or 0:,}"
        cost = f"A loop takes {units.number(metrics['loop_cost'])} times as long"
        points.append(f"{cost}{counts}." if loop.allocations else f"{cost}.")
    where = {"workload": whole.workload, "device": device, "batch_size": whole.batch_size}
    if parts := view.one(**where, method="microbatch"):
        cost = units.number(view.ratio(parts, whole).value)
        points.append(f"Between the two, a few parts (microbatch) take {cost} times as long.")
    opening = f"{opening}, for {whole.workload} on {device}."
    for whole, cases in others:
        best = _cheapest(view, cases, whole)
        metrics[f"{whole.workload}_best_cost"] = view.ratio(best, whole).value
        name = label(best, ("method", "layout"))
        points.append(f"On {whole.workload}, {name} takes {view.as_long_as(best, whole, batch)}.")
    for whole, cases in _costs(view, device, "clipped_sum")[:1]:
        best = _cheapest(view, cases, whole)
        metrics["clipped_sum_cost"] = view.ratio(best, whole).value
        points.append(
            f"A clipped sum on {whole.workload}, with {best.method}, takes "
            f"{view.as_long_as(best, whole, batch)}."
        )
    return Answer.of(opening, points, metrics)


def figures(view: View) -> list[Plot]:
    pairs = [
        (row, whole)
        for device in view.values("device")
        for whole, cases in _costs(view, device)
        for row in cases
    ]
    caption = "The cost of every sample's gradient, in batch gradients, at each largest batch."
    return (
        [plots.paired(view, "cost", caption, "time over the batch gradient's", pairs)]
        if pairs
        else []
    )
