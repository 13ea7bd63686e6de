"""The answer of `tune`: what to paste and where, what it buys, and what did not help."""

import re

from gradclock.report import units
from gradclock.report.view import Answer, View
from gradclock.results import likeness
from gradclock.results.findings import Change
from gradclock.results.outcomes import Status


def _gain(change: Change) -> str:
    low, high = map(units.number, change.interval or ())
    text = f"{units.number(change.speedup or 0)}× the speed (95% interval {low} to {high})"
    if "cost_s" in change:
        text += f"; compiling takes about {units.seconds(change['cost_s'], 2)}"
    if "pays_after" in change:
        steps = float(f"{change['pays_after']:.2g}")
        text += f", and pays after about {steps:,.0f} steps"
    return text


def _catch(change: Change) -> str:
    if change.keeps_result:
        return f"it is safe only if {change['condition']}"
    off = f"the gradient is {units.error(change['error'])} off" if change["error"] else ""
    return f"it changes the result: {change['difference'] or off or 'it rounds more coarsely'}"


def _pasted(change: Change) -> str:
    comment = re.sub(r"\s+", " ", f"{change.name}, {change.where}")
    return f"# {comment}\n{change.code}"


def _headline(view: View, label: str, speedup: float | None, chosen: list[Change]) -> list[str]:
    if not speedup:
        return [f"No change that keeps the result made {label} surely faster."]
    afresh = (row for row in view.ok if row.group)
    row = min(afresh, key=lambda row: abs((row.ratio or 0) * speedup - 1))
    original = view.baselines[row.group]
    ratio, names = view.ratio(original, row), " and ".join(change.name for change in chosen)
    checked = " ".join(view.meta.get("caveats", []))
    if like := view.meta.get("check"):
        checked = likeness.outcome(like)
    return [
        f"With {names}, a step of {label} is {units.number(ratio.value)}× faster.",
        f"Measured afresh, it takes {units.seconds(row.median_s)} against "
        f"{units.seconds(original.median_s)}. The speed-up has a 95% interval of "
        f"{units.interval(ratio)}.",
        f"{checked} The gradients {units.agreement(row.rel_error)}.".lstrip(),
    ]


def advise(view: View) -> Answer:
    assert view.explanation is not None
    changes, speedup = view.explanation["changes"], view.explanation["combined_speedup"]
    chosen = [change for change in changes if change.recommended]
    faster = [c for c in changes if c.outcome == "faster" and not c.recommended]
    apart = [change for change in faster if not change.keeps_result or "condition" in change]
    lines = _headline(view, view.explanation["workload"], speedup, chosen)
    if not any(change.speedup for change in changes):
        lines = [f"No change to {view.explanation['workload']} was timed."]
    why = "what is recommended did better" if chosen else "measuring it afresh did not confirm that"
    if any(row.group and row.status == Status.SKIPPED for row in view.rows):
        why = "the budget ran out before it was measured afresh. Raise budget="
        if not chosen:
            lines = [f"The budget was too small to prove a gain on {view.explanation['workload']}."]
    lines += [f"Use {change.name}: alone it gave {_gain(change)}." for change in chosen]
    lines += [f"Your choice, {c.name}: {_gain(c)}, but {_catch(c)}." for c in apart]
    for change in (change for change in changes if change not in chosen + apart):
        if change in faster:
            lines.append(f"Left out, {change.name}: {_gain(change)}, but {why}.")
        elif change.speedup:
            stance = "Slower" if max(change.interval or [1]) < 0.99 else "No clear gain"
            lines.append(f"{stance}, {change.name}: {_gain(change)}.")
        else:
            lines.append(f"Not timed, {change.name}: {change.outcome}")
    if view.explanation["findings"] and not chosen:
        lines.append("The findings name what needs an edit.")
    code = [_pasted(change) for change in chosen]
    code += [re.sub("(?m)^(?!#)", "# ", _pasted(change)) for change in apart]
    metrics = {"combined_speedup": speedup} if speedup else {}
    return Answer.of(lines[0], lines[1:], metrics, "\n\n".join(code))
