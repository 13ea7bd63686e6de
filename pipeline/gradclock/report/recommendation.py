"""The answer for a user's own model, for a sweep, and for `compare`."""

from collections.abc import Iterator

from gradclock.report import units
from gradclock.report.view import Answer, View, axis_text, grouped, label, varying
from gradclock.results.records import Row

_CHOICES = ("method", "layout", "precision", "threads", "args")
_TOO_INEXACT = 0.1
_MOST_SHOWN = 8


def payoff_sentence(view: View, rows: list[Row]) -> str:
    compiled = [row for row in rows if view.is_compiled(row)]
    eager = [row for row in rows if not view.is_compiled(row)]
    if not (compiled and eager):
        return ""
    row, rival = view.fastest(compiled), view.fastest(eager)
    opening = f"{row.method} takes {units.seconds(row.first_call_s)} to compile"
    name = label(rival, ["method", *varying(eager, _CHOICES[1:])])
    if calls := view.payoff(row, rival):
        return f"{opening}, which pays off against {name} after about {calls:,} calls."
    return f"{opening}, and is not clearly faster than {name}, so compiling does not pay off."


def _what_each_change_buys(view: View, rows: list[Row], best: Row) -> Iterator[str]:
    """For each axis but the method: every other value against the first, all else as in `best`."""
    for axis in varying(rows, _CHOICES[1:]):
        others = [a for a in _CHOICES if a != axis]
        first, *rest = (r for r in rows if all(getattr(r, a) == getattr(best, a) for a in others))
        for row in [r for r in rest if getattr(r, axis) != getattr(first, axis)][:4]:
            names = [axis_text(axis, getattr(r, axis)) or "the default" for r in (row, first)]
            text = f"Using {names[0]} is {view.versus(row, first, f'using {names[1]}')}"
            if axis in ("args", "precision"):
                text += f", in {units.size(row.peak_bytes)} against {units.size(first.peak_bytes)}"
                text += f", at an error of {units.error(row.rel_error)}"
            yield text + "."


def _code(view: View, row: Row) -> str:
    method, lines = view.methods[row.method], []
    loss = next(
        r.meta["workloads"][row.workload]["loss"]
        for r in view.runs
        if row.workload in r.meta["workloads"]
    )
    if row.args and "args" in view.axes:
        lines.append(f"# build the model with {axis_text('args', row.args)}")
    if "threads" in view.axes:
        lines.append(f"torch.set_num_threads({row.threads})")
    if row.layout == "channels_last":
        lines += [f"{x} = {x}.to(memory_format=torch.channels_last)" for x in ("model", "inputs")]
    elif row.layout != "as_built":
        lines.append(
            "inputs = inputs.contiguous()"
            if row.layout == "contiguous"
            else f"# keep the inputs {row.layout}"
        )
    if row.precision == "tf32":
        lines.append(
            "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True"
        )
    if row.precision == "bf16":
        lines.append(
            f'model.forward = torch.autocast("{row.device[:4]}", torch.bfloat16)(model.forward)'
        )
    by_input = row.quantity == "input_gradient"
    if method["own"]:
        lines.append(f"gradients = methods[{method['base']!r}](model, inputs, targets)  # your own")
    elif method["usage"] and not (by_input and "(inputs)" not in loss):
        leaves = "inputs" if by_input else "[p for p in model.parameters() if p.requires_grad]"
        lines += ["inputs.requires_grad_()"] * by_input
        lines.append(method["usage"].strip().replace("{loss}", loss).replace("{leaves}", leaves))
    else:
        loss_fn = "loss_fn" if loss.startswith("loss_fn") else "None"
        options = f'method="{row.method}"' + ", reuse_buffers=True" * method["captured"]
        lines.append(f"compute = gradclock.{row.quantity}(model, {loss_fn}, {options})")
        lines.append("result = compute(inputs, targets)")
    return "\n".join(lines)


def _one(view: View, rows: list[Row]) -> tuple[str, Row, float]:
    usable = [row for row in rows if (row.rel_error or 0) <= _TOO_INEXACT] or rows
    best = view.fastest(usable)
    baseline = view.baselines[best.group]
    axes = ["method", *varying(rows, _CHOICES[1:])]
    if best is not baseline and best.verdict != "faster" and baseline in usable:
        best = baseline
    name, first = label(best, axes), label(baseline, axes)
    cost = f"{units.seconds(best.median_s)} and {units.size(best.peak_bytes)} a call"
    where = f"{best.quantity} of {best.workload} on {best.device} at batch {best.batch_size:,}"
    rivals = [row for row in usable if label(row, axes) != name]
    if not rivals:
        others = len(usable) < len(rows) or len(view.ok) < len(view.rows)
        text = f"only {name} ran{' correctly' * others}, at {cost}."
    elif best is baseline:
        rival = view.fastest(rivals)
        text = f"keep {name}, at {cost}. It is {view.versus(best, rival, label(rival, axes))}."
        if rival.verdict == "unclear" and (rival.ratio or 1) < 0.9:
            text += " More workers= or seconds= may settle that."
    else:
        text = f"use {name}, at {cost}. It is {view.versus(best, baseline, first)}"
        if label(rival := view.fastest(rivals), axes) != first:
            text += f", and {view.versus(best, rival, label(rival, axes))}"
        text += "."
    sentences = [f"For the {where} ({best.mode} mode): {text}"]
    if best.precision != "as_built":
        sentences.append(
            f"That gradient is {100 * (best.rel_error or 0):.2g}% off the built precision's."
        )
    whole = view.one(role="yardstick", quantity="gradient", group=best.group)
    if whole:
        sentences.append(
            f"That is {units.ratio(view.ratio(best, whole))} the batch gradient's time."
        )
    sentences += [payoff_sentence(view, usable), *_what_each_change_buys(view, rows, best)]
    return " ".join(filter(None, sentences)), best, 1 / (best.ratio or 1)


def recommend(view: View) -> Answer:
    cases = [row for row in view.ok if row.role != "yardstick"]
    scopes = list(grouped(cases, "workload", "quantity", "device", "batch_size").values())
    paragraphs, metrics, code = [], {}, ""
    for rows in scopes[:_MOST_SHOWN]:
        text, best, lead = _one(view, rows)
        paragraphs.append(text)
        if not code:
            metrics, code = (
                {"best_median_s": best.median_s or 0, "best_speedup": lead},
                _code(view, best),
            )
    if len(scopes) > _MOST_SHOWN:
        paragraphs.append(f"The table holds {len(scopes) - _MOST_SHOWN:,} more such comparisons.")
    if wrong := sorted({row.method for row in view.rows if row.status == "wrong"}):
        paragraphs.append(f"Wrong, and so not timed: {', '.join(wrong)}.")
    if not scopes:
        first = next((row for row in view.rows if not row.ok), None)
        paragraphs.insert(
            0, "No case ran correctly." + (f" {first.method}: {first.reason}" if first else "")
        )
    return Answer("\n\n".join(paragraphs), metrics, code)


def verdict(view: View) -> Answer:
    """For `compare`."""
    before, after = view.rows
    origins = [
        f"{side} ran {', '.join(files)}." for side, files in view.meta["imports"].items() if files
    ]
    if failed := next((row for row in view.rows if not row.ok), None):
        return Answer(
            "\n\n".join(
                [f"Failed: {failed.workload} is {failed.status}. {failed.reason}", *origins]
            )
        )
    ratio, limit = view.ratio(after, before), view.meta["max_slowdown"]
    text = (
        f"The gradient is the same, to {units.error(after.rel_error)}. {after.workload} is "
        f"{view.versus(after, before, before.workload)}: {units.seconds(after.median_s)} against "
        f"{units.seconds(before.median_s)}."
    )
    if not view.meta.get("passed", True):
        text = f"Failed: surely slower by more than {100 * limit:g}%. {text}"
    elif ratio.verdict in ("unclear", "slower"):
        worst = max(0.0, ratio.high - 1)
        text = f"Passed. {text} A slowdown of up to {worst:.1%} could not be ruled out."
    else:
        text = f"Passed. {text}"
    return Answer("\n\n".join([text, *origins]), {"ratio": ratio.value})
