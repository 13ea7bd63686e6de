"""What do second derivatives and Jacobians cost?"""

import json
from collections.abc import Iterator

from gradclock.report import plots, units
from gradclock.report.recommendation import payoff_sentence
from gradclock.report.view import Answer, Plot, View, grouped
from gradclock.results.outcomes import Role, Verdict
from gradclock.results.records import Row

Points = Iterator[tuple[str, dict[str, float]]]


def _with_gradient(view: View, **axes: str) -> list[tuple[Row, Row]]:
    """Each product, and the batch gradient beside it."""
    wholes = {row.group: row for row in view.find(quantity="gradient", role=Role.YARDSTICK)}
    return [(r, wholes[r.group]) for r in view.find(quantity="hvp", **axes) if r.group in wholes]


def _products(view: View, device: str) -> Points:
    pairs = _with_gradient(view, device=device)
    for (workload,), rows in grouped((row for row, _ in pairs), "workload").items():
        rows = [row for row in rows if row.group == rows[-1].group]
        whole = next(whole for row, whole in pairs if row is rows[0])
        if fresh := [row for row in rows if row.role == Role.CASE]:
            cost = view.ratio(best := view.fastest(fresh), whole)
            text = (
                f"On {workload}, {best.method} takes {view.as_long_as(best, whole, 'a gradient')}"
            )
            for row in (row for row in rows if row.role == Role.YARDSTICK):
                times = units.number(view.ratio(row, whole).value)
                text += f". Uncompiled, a repeat on that batch takes {times} times as long"
            yield f"{text}.", {f"{workload}_hvp_in_gradients": cost.value}


def _shape(row: Row) -> tuple[int, int]:
    inputs, outputs = json.loads(row.args)["shape"].split(" to ")
    return int(inputs), int(outputs)


def _modes(view: View, device: str) -> list[tuple[Row, Row]]:
    """For each shape, flattest first: forward mode, and the better way in reverse."""
    rows = [row for row in view.find(device=device, quantity="jacobian") if "shape" in row.args]
    pairs = []
    for same in grouped((r for r in rows if r.batch_size == rows[-1].batch_size), "args").values():
        reverse = [row for row in same if row.method in ("loop", "jacrev")]
        pairs += [(r, view.fastest(reverse)) for r in same if r.method == "jacfwd" and reverse]
    return sorted(pairs, key=lambda pair: _shape(pair[0])[1] / _shape(pair[0])[0])


def _crossover(view: View, device: str) -> Points:
    if not (pairs := _modes(view, device)):
        return
    wins = [view.ratio(*pair).verdict == Verdict.FASTER for pair in pairs]
    first = next((pair for i, pair in enumerate(pairs) if all(wins[i:])), None)
    forward, reverse = first or pairs[-1]
    inputs, outputs = _shape(forward)
    stance = f"jacfwd is {view.versus(forward, reverse, reverse.method)}"
    shape = f"{inputs} inputs and {outputs} outputs"
    if first:
        text = f"For a Jacobian, forward mode overtakes reverse from {shape}, where {stance}."
        yield text, {"forward_wins_from_outputs_per_input": outputs / inputs}
    else:
        yield f"For a Jacobian, forward mode does not clearly win even at {shape}: {stance}.", {}


def _compiling(view: View, device: str) -> Points:
    rows = view.find(device=device, quantity="gradient", role=Role.CASE)
    rows = [row for row in rows if row.group == rows[-1].group]
    if payoff := payoff_sentence(view, rows):
        best, eager = (
            view.fastest(r for r in rows if view.is_compiled(r) is c) for c in (True, False)
        )
        text = f"Compiled, a loss with a Laplacian is {view.versus(best, eager, 'eager')}."
        yield text, {"compiling_speedup": view.ratio(eager, best).value}
        yield payoff, {}


def answer(view: View, device: str) -> Answer | None:
    parts = [part for find in (_products, _crossover, _compiling) for part in find(view, device)]
    if not parts:
        return None
    metrics = {name: value for _, found in parts for name, value in found.items()}
    costs = [value for name, value in metrics.items() if name.endswith("in_gradients")]
    opening = f"On {device}, no Hessian-vector product was timed."
    if costs:
        opening = (
            f"On {device}, a Hessian-vector product costs as little as {min(costs):.1f} gradients."
        )
    return Answer.of(opening, (text for text, _ in parts), metrics)


def figures(view: View) -> list[Plot]:
    modes = [pair for device in view.values("device") for pair in _modes(view, device)]
    wanted = (
        ("products", "A Hessian-vector product.", "time over a gradient's", _with_gradient(view)),
        (
            "modes",
            "A Jacobian in forward mode, by its shape.",
            "time over the best reverse way's",
            modes,
        ),
    )
    return [plots.paired(view, *plot) for plot in wanted if plot[-1]]
