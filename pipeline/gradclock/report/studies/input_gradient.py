"""What is the fastest gradient for the input image of a frozen CNN?"""

from gradclock.report import plots, units
from gradclock.report.recommendation import payoff_sentence
from gradclock.report.view import Answer, Plot, View, axis_text
from gradclock.results.outcomes import Verdict
from gradclock.results.records import Row


def _in_words(row: Row) -> str:
    weights = {"frozen=true": "frozen weights", "frozen=false": "trainable weights"}
    args = axis_text("args", row.args)
    parts = [weights.get(args, args), "" if row.layout == "as_built" else row.layout]
    return " with ".join(filter(None, (row.method, " and ".join(filter(None, parts)))))


def answer(view: View, device: str) -> Answer | None:
    size = min(row.batch_size for row in view.find(device=device))
    rows = view.find(device=device, batch_size=size)
    if len(rows) < 2:
        return None
    baseline = view.baselines[rows[0].group]
    best = view.fastest(row for row in rows if row is not baseline)
    name, first = _in_words(best), _in_words(baseline)
    wins = view.ratio(best, baseline).verdict == Verdict.FASTER
    opening = f"On {device}, " + (
        f"use {name}." if wins else f"nothing is clearly faster than {first}."
    )
    points = [
        f"At batch {size:,}, {name} takes {units.seconds(best.median_s)}.",
        f"That is {view.versus(best, baseline, first)}.",
    ]
    metrics = {"best_speedup": view.ratio(baseline, best).value}
    same = [r for r in rows if (r.method, r.layout) == (baseline.method, baseline.layout)]
    if len(same) > 1 and same[-1] is not best:
        stance = view.versus(same[-1], baseline, "leaving them trainable")
        points.append(f"Freezing the weights alone is {stance}.")
        metrics["freezing_speedup"] = view.ratio(baseline, same[-1]).value
    return Answer.of(opening, [*points, payoff_sentence(view, rows)], metrics)


def figures(view: View) -> list[Plot]:
    size = min(row.batch_size for row in view.ok)
    pairs = [(row, view.baselines[row.group]) for row in view.find(batch_size=size)]
    caption = f"Each way to the input's gradient at batch {size:,}, against the first."
    return [plots.paired(view, "ways", caption, "time over the baseline's", pairs)]
