"""The answer for a script that was swept: what gets through the most samples, and at what price."""

from collections.abc import Iterator

from gradclock.report import units
from gradclock.report.recommendation import standing_of, variant_sentences
from gradclock.report.view import Answer, Part, View, grouped, label, varying
from gradclock.results.outcomes import Verdict
from gradclock.results.records import SCRIPT_PHASES, UNCOUNTED, Row
from gradclock.results.stats import Ratio

_GROWN = 1.2  # times its time at the smallest batch
_LEAST_SHARE = 0.02  # of a step, for a phase to be worth a word
_MOST_SHOWN = 8
_STANDINGS = {
    "same": "With {}, it trains as with {}.",
    "differs": "With {}, it does not train as with {}, so that is not recommended.",
    "not compared": "With {}, its training was not compared in full to that with {}, so that is "
    "not recommended.",
}


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _samples(row: Row) -> int:
    """In a step. Where none were counted, each rank's step counts as one."""
    return row.samples_per_call or row.ranks


def _speed(row: Row) -> float:
    return _samples(row) / (row.median_s or 1)


def _lead(view: View, row: Row, other: Row) -> Ratio:
    """The row's samples a second over the other's."""
    return view.ratio(other, row).scaled(_samples(row) / _samples(other))


def _leads(view: View, row: Row, other: Row) -> bool:
    """Whether the other is surely slower for each sample."""
    return _lead(view, row, other).verdict == Verdict.SLOWER


def _against(view: View, row: Row, other: Row, name: str) -> str:
    lead = _lead(view, row, other)
    text = units.ratio(lead, f" the speed of {name}")
    if lead.verdict in (Verdict.FASTER, Verdict.SLOWER):
        return text
    if lead.low <= 1 <= lead.high:
        return f"{text}, so no clear difference"
    is_slight = lead.verdict == Verdict.SAME
    return f"{text}, which is too {'little' if is_slight else 'unsure'} to count"


def _growth(view: View, small: Row, large: Row) -> Iterator[str]:
    grown, shrunk, flat, unclear = dict[str, str](), list[str](), list[str](), list[str]()
    for phase in (phase for phase in SCRIPT_PHASES if phase != "validation"):
        before, after = (view.timings.median(row, phase) for row in (small, large))
        if not (before and after and after >= _LEAST_SHARE * (large.median_s or 0)):
            continue
        ratio = view.timings.ratio(large, small, phase)
        if ratio.low > 1 and ratio.value > _GROWN:
            grown[phase] = f"{phase} from {units.seconds(before)} to {units.seconds(after)}"
        elif ratio.high < 1 and ratio.value < 1 / _GROWN:
            shrunk.append(phase)
        else:
            (flat if ratio.high < _GROWN else unclear).append(phase)
    span = f"From batch {small.batch_size:,} to {large.batch_size:,}"
    if grown:
        yield f"{span}, these phases grow: {'; '.join(grown.values())}."
    else:
        yield f"{span}, no phase clearly grows."
    if shrunk:
        yield f"Shorter: {_listed(shrunk)}."
    if flat:
        yield f"Flat: {_listed(flat)}."
    if unclear:
        yield f"No clear growth: {_listed(unclear)}."


def _scaling(view: View, rows: list[Row]) -> Iterator[str]:
    """The efficiency is the gain in samples a second, over the gain in ranks."""
    fewest, *others = sorted(rows, key=lambda row: row.ranks)
    for row in others:
        efficiency = _lead(view, row, fewest).scaled(fewest.ranks / row.ranks)
        ours, theirs = (label(each, varying(rows, ("ranks", "threads"))) for each in (row, fewest))
        yield (
            f"With {ours}, it gets through {units.number(_speed(row))} a second, against "
            f"{units.number(_speed(fewest))} with {theirs}. The efficiency of that scaling is "
            f"{efficiency.value:.0%} (95% interval {efficiency.low:.0%} to {efficiency.high:.0%})."
        )
    if len(set(map(_samples, rows))) > 1:
        yield "More ranks put more samples into each update, which is a change to training."


def _advice(view: View, rows: list[Row], best: Row, axes: list[str]) -> Iterator[str]:
    """A change of the arguments is recommended if it trains alike. One of the batch never is."""
    first = rows[0]
    alike = [row for row in rows if standing_of(view, row, first)[0] == "same"]
    same_batch = [
        row for row in alike if (row.batch_size, row.ranks) == (first.batch_size, first.ranks)
    ]
    if "args" in axes and same_batch:
        choice = max(same_batch, key=_speed)
        if choice is not first and _leads(view, choice, first):
            name = label(first, ["args"])
            yield f"Use {label(choice, ['args'])}: it has {_against(view, choice, first, name)}."
        else:
            yield f"Keep {label(first, ['args'])}: nothing that trains alike is clearly faster."
    yield from variant_sentences(view, rows, _STANDINGS)
    if best.batch_size != first.batch_size and "batch_size" in axes:
        change = f"Batch {best.batch_size:,} in place of {first.batch_size:,}"
        if _samples(best) == _samples(first):
            yield (
                f"{change} leaves a step as many samples: the script accumulates gradients, or "
                "ignores the flag. It was not checked to train alike."
            )
        else:
            yield (
                f"{change} is a change to training: each update sees other samples, so check the "
                "learning rate and the final result."
            )


def _one(view: View, rows: list[Row]) -> tuple[Part, Row]:
    axes, best = varying(rows, ("batch_size", "ranks", "args")), max(rows, key=_speed)
    unit = "samples" if best.samples_per_call else "steps"
    unit += " over all ranks" * any(row.ranks > 1 for row in rows)
    subject, speed = f"{best.workload} on {best.device}", f"{units.number(_speed(best))} a second"
    held = f" of {best.samples_per_call:,} samples" if best.samples_per_call else ""
    step = f"A step{held} takes {units.seconds(best.median_s)}"
    shares = {phase: view.timings.median(best, phase) for phase in SCRIPT_PHASES}
    total = sum(filter(None, shares.values()))
    parts = ", ".join(f"{phase} {s / total:.0%}" for phase, s in shares.items() if s)
    phases = f"{step}: {parts}." if parts else f"{step}."
    if parts and best.device != "cpu":
        phases = (
            f"{step}. With a wait after each phase, which ends their overlap, it takes "
            f"{units.seconds(total)}: {parts}."
        )
    if shares["forward"] and not shares["data"]:
        phases += " No DataLoader ran in the timed steps, so forward includes making the batch."
    phases += f" {view.span(best)}"
    if best.peak_bytes:
        phases += f" Its memory peaks at {units.size(best.peak_bytes)}."
    if best.note == UNCOUNTED:
        phases += f" {UNCOUNTED}"
    if not axes:
        return Part(f"{subject} gets through {unit} at {speed}.", [phases]), best
    runner_up = max((row for row in rows if row is not best), key=_speed)
    others = {id(row): row for row in (rows[0], runner_up) if row is not best}.values()
    points = [f"That is {_against(view, best, other, label(other, axes))}." for other in others]
    points.append(phases)
    alike = [row for row in rows if row.args == best.args]
    points += _scaling(view, [row for row in alike if row.batch_size == best.batch_size])
    line = sorted((row for row in alike if row.ranks == best.ranks), key=lambda row: row.batch_size)
    if len(line) > 1:
        points += _growth(view, line[0], line[-1])
        if shares["validation"]:
            points.append(
                "Validation is spread over an epoch's steps, so fewer steps get more each."
            )
    points += _advice(view, rows, best, axes)
    name = label(best, axes) if best.args or axes != ["args"] else "the default"
    if not _leads(view, best, runner_up):
        points.insert(0, f"The most that was measured is {speed}, with {name}.")
        return Part(f"For {subject}, no value clearly gets through the most {unit}.", points), best
    return Part(f"For {subject}, {name} gets through the most {unit}: {speed}.", points), best


def answer(view: View) -> Answer:
    """A part for each script and device."""
    found = [_one(view, rows) for rows in grouped(view.ok, "workload", "device").values()]
    if not found:
        return Answer.of("No case ran.", [view.rows[0].reason])
    best = found[0][1]
    metrics = {"best_median_s": best.median_s or 0, "batch_size": best.batch_size}
    if best.samples_per_s:
        metrics["best_samples_per_s"] = best.samples_per_s
    return Answer([part for part, _ in found[:_MOST_SHOWN]], metrics)
