"""What does autograd cost over a hand-written gradient?"""

from gradclock.report import plots, units
from gradclock.report.view import Answer, Plot, View
from gradclock.results.records import Row

_SMALL = 1.1
_ASKED_AT = 100


def _pairs(view: View, device: str, method: str) -> list[tuple[Row, Row]]:
    manual = {row.batch_size: row for row in view.find(device=device, method="manual")}
    rows = view.find(device=device, method=method)
    return [(row, manual[row.batch_size]) for row in rows if row.batch_size in manual]


def answer(view: View, device: str) -> Answer | None:
    if not (pairs := _pairs(view, device, "autograd")):
        return None
    row, manual = min(pairs, key=lambda pair: abs(pair[0].batch_size - _ASKED_AT))
    metrics = {"ratio": view.ratio(row, manual).value}
    by_hand = "the hand-written gradient"
    opening = (
        f"On {device}, autograd takes {units.number(metrics['ratio'])} times as long as {by_hand}."
    )
    points = [f"At batch {row.batch_size:,} it is {view.versus(row, manual, by_hand)}."]
    fits = [view.timings.line([pair[side] for pair in pairs]) for side in (0, 1)]
    if fits[0] and fits[1]:
        costs = [
            f"{units.seconds(f[0].value, 2)} a call plus {units.seconds(f[1].value, 2)} a sample"
            for f in fits
            if f
        ]
        points.append(f"A straight line through all sizes gives it {costs[0]}, against {costs[1]}.")
        metrics["fixed_overhead_s"] = fits[0][0].value - fits[1][0].value
    small = [view.ratio(*pair).high < _SMALL for pair in pairs]
    if sizes := [pair[0].batch_size for i, pair in enumerate(pairs) if all(small[i:])]:
        points.append(
            f"Of the sizes tried, its overhead is surely under 10% from batch {sizes[0]:,}."
        )
        metrics["under_10_percent_from"] = sizes[0]
    else:
        largest = pairs[-1][0].batch_size
        points.append(f"Its overhead is not surely under 10% even at batch {largest:,}.")
    at_size = view.find(device=device, batch_size=row.batch_size)
    if wrapped := [
        r for r in at_size if view.methods[r.method]["base"] == "autograd" and r is not row
    ]:
        best = view.fastest(wrapped)
        points.append(f"{best.method} is {view.versus(best, manual, by_hand)}.")
    return Answer.of(opening, points, metrics)


def figures(view: View) -> list[Plot]:
    return [
        plots.scaling(view, rows, over="manual")
        for device in view.values("device")
        if len(_pairs(view, device, "autograd")) > 1 and (rows := view.find(device=device))
    ]
