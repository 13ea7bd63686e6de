"""The answer of `tune`: the edits, what they buy, and what did not help."""

import re

from gradclock.report import memory, units
from gradclock.report.verdict import timed_steps
from gradclock.report.view import Answer, View
from gradclock.results import likeness
from gradclock.results.files import PATCH
from gradclock.results.findings import DROPPED, Change
from gradclock.results.outcomes import Status, Verdict


def _gain(change: Change) -> str:
    low, high = map(units.number, change.interval or ())
    text = f"{units.number(change.speedup or 0)}× the speed (95% interval {low} to {high})"
    if "cost_s" in change:
        what = "compiling takes" if change.name == "compile" else "it starts later by"
        text += f"; {what} about {units.seconds(change['cost_s'], 2)}"
    if "pays_after" in change:
        steps = float(f"{change['pays_after']:.2g}")
        text += f", and pays after about {steps:,.0f} steps"
    if "frees_bytes" in change:
        text += f"; it should free {units.size(change['frees_bytes'], 2)}"
    return text


def _advice(change: Change) -> str:
    low, _ = change.interval or (1, 1)
    is_sure = low > 1 or "frees_bytes" in change
    unsure = "" if is_sure else " By itself, that is no sure gain."
    return f"Use {change.name}: it gave {_gain(change)}.{unsure}"


def _catch(change: Change) -> str:
    if change.keeps_result:
        return f"use it only if {change['condition']}"
    off = f"the gradient is {units.error(change['error'])} off" if change["error"] else ""
    return f"it changes the result: {change['difference'] or off or 'it rounds more coarsely'}"


def _stance(change: Change) -> str:
    """Of one that was timed and is no winner."""
    low, high = change.interval or (1, 1)
    return "Slower" if high < 0.99 else "Too small a gain" if low > 1 else "No clear gain"


def _pasted(change: Change) -> str:
    comment = re.sub(r"\s+", " ", f"{change.name}, {change.where}")
    return f"# {comment}\n{change.code}"


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _how_to_apply(view: View) -> str:
    assert view.explanation is not None
    if (folder := view.explanation.get("patch_folder")) is None:
        return "Make the edits below by hand."
    where = "" if folder == "." else f", in the folder {folder}"
    return f"The edits are in the results' {PATCH}. Give that to `git apply`{where}."


def _headline(view: View, label: str, speedup: float | None, chosen: list[Change]) -> list[str]:
    if not speedup:
        return [f"No change that keeps the result made {label} surely faster."]
    row = min(view.ok[::-1], key=lambda row: abs((row.ratio or 0) * speedup - 1))
    original = view.baselines[row.group]
    ratio, names = view.ratio(original, row), _listed([change.name for change in chosen])
    checked = " ".join(view.meta.get("caveats", []))
    if like := view.meta.get("check"):
        checked = likeness.outcome(like)
    opening = f"With {names}, a step of {label} is {units.number(ratio.value)}× faster."
    if row.verdict != Verdict.FASTER:
        opening = f"With {names}, {label} should need less memory, and is not surely slower."
    return [
        opening,
        f"Measured afresh, it takes {units.seconds(row.median_s)} against "
        f"{units.seconds(original.median_s)}. The speed-up has a 95% interval of "
        f"{units.interval(ratio)}.",
        f"{checked} The gradients {units.agreement(row.rel_error)}.".lstrip(),
        timed_steps(view.meta["timed"]) if "timed" in view.meta else "",
        memory.compared(original, row),
        _how_to_apply(view),
    ]


def _unsure(view: View) -> list[str]:
    """What the winners gave together, where that proved nothing."""
    rows = (row for row in view.ok if row.method == "combined" and row.verdict != Verdict.FASTER)
    ratios = (view.ratio(view.baselines[row.group], row) for row in rows)
    return [
        f"Measured afresh, the winners gave {units.number(ratio.value)}× the speed (95% interval "
        f"{units.interval(ratio)}). That is too small or too unsure to recommend."
        for ratio in ratios
    ]


def advise(view: View) -> Answer:
    assert view.explanation is not None
    changes, speedup = view.explanation["changes"], view.explanation["combined_speedup"]
    chosen = [change for change in changes if change.recommended]
    faster = [c for c in changes if c.outcome == "faster" and not c.recommended]
    apart = [change for change in faster if not change.keeps_result or "condition" in change]
    lines = _headline(view, view.explanation["workload"], speedup, chosen)
    label, needed = view.explanation["workload"], view.explanation.get("budget_needed")
    if not changes:
        lines = [f"No edit that gradclock knows could save 3% of {label}'s time."]
    why = "what is recommended did better" if chosen else "measuring it afresh did not confirm that"
    if any(row.method == "combined" and row.status == Status.WRONG for row in view.rows):
        why = "in the whole check, the winners together did not train alike"
    elif needed and not chosen:
        if not any(row.method == "combined" for row in view.ok):
            why = "the budget ran out before it was measured afresh"
        lines = [f"The budget was too short to decide on {label}. budget={needed} would do."]
    elif needed:
        lines.append(f"The budget left some changes untried. budget={needed} would do for those.")
    lines += [] if chosen else _unsure(view)
    lines += map(_advice, chosen)
    lines += [f"Your choice, {c.name}: {_gain(c)}, but {_catch(c)}." for c in apart]
    for change in (change for change in changes if change not in chosen + apart):
        if change in faster:
            lines.append(f"Left out, {change.name}: {_gain(change)}, but {why}.")
        elif change.speedup:
            lines.append(f"{_stance(change)}, {change.name}: {_gain(change)}.")
        elif change.outcome.startswith(DROPPED):
            lines.append(f"Left out, {change.name}: {change.outcome}")
        else:
            lines.append(f"Not timed, {change.name}: {change.outcome}")
    if view.explanation["findings"] and not chosen:
        lines.append(
            "The findings say in words what else to edit. `compare` proves an edit of yours."
        )
    code = [_pasted(change) for change in chosen]
    code += [f"# Not in the patch:\n{_pasted(change)}" for change in apart]
    metrics = {"combined_speedup": speedup} if speedup else {}
    return Answer.of(lines[0], lines[1:], metrics, "\n\n".join(code))
