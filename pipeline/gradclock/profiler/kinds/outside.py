"""Time outside the model's operators: the loader, the transfer, the update, and Python."""

from collections.abc import Iterator

import numpy as np

from gradclock.errors import counted
from gradclock.profiler import advice, words
from gradclock.profiler.charges import Charge, Proof, Site, Spot
from gradclock.profiler.evidence import EARLIER, MODEL_PHASES, Callee, Clue, Part, grouped
from gradclock.profiler.ledger import NEAR, Ledger, clue
from gradclock.profiler.traces.activity import Cause
from gradclock.profiler.traces.clues import FIX_OF_SAVING
from gradclock.torch_ext.frames import USER, rank

_LEAST_PYTHON_S = 250e-6  # less is what any function costs around its operators
_LEAST_A_SAMPLE_S = 50e-6  # less is what fetching any sample costs
_LEAST_BYTES = 10**6
_NEARLY_ALL_ZEROS = 0.9
_IN_TORCH = "torch.Module.", "gradclock."


def _spots(book: Ledger, phase: str) -> list[Spot]:
    return [spot for spot in book.outside if spot.phase == phase]


def _time(book: Ledger, spots: list[Spot]) -> float:
    return sum(book.outside[spot] for spot in spots)


def _costliest(book: Ledger, spots: list[Spot]) -> Site:
    line = max(grouped(spots, lambda spot: spot.site[:2]), key=lambda line: _time(book, line))
    return line[0].site


def _own_code(book: Ledger, spots: list[Spot], part: Part) -> list[Spot]:
    """The user's lines within the loader or the optimizer, if they take most of its time."""
    own = [spot for spot in spots if spot.site != part.site and rank(spot.site.file) == USER]
    return own if 2 * _time(book, own) > _time(book, spots) else []


def _calls(book: Ledger, site: Site) -> int:
    return book.seen.trace.calls.get(site[:2], 1)


def _mostly_in(callee: str) -> str:
    is_telling = callee and not callee.startswith(_IN_TORCH) and "<locals>" not in callee
    return f" Most of that is in `{callee}`." if is_telling else ""


def _each_run(book: Ledger, site: Site, spots: list[Spot]) -> str:
    calls = _calls(book, site)
    seconds = _time(book, [spot for spot in spots if spot.site[:2] == site[:2]])
    return (
        f"Line {site.line} runs {words.times(calls)} a pass, for {words.duration(seconds / calls)}"
        + (" each time." if calls > 1 else ".")
    )


def worker_restarts(book: Ledger) -> Iterator[Clue]:
    if not (part := book.seen.loader) or not part.restarts:
        return
    at_epochs = book.seen.at_epochs
    lost = {s: min(book.outside[s], at_epochs.get(s, 0)) for s in _spots(book, "data")}
    if (seconds := sum(lost.values())) > 0:
        for spot in lost:
            book.outside[spot] -= lost[spot]
        yield clue(
            part.site,
            [Charge(part.site, "loader", seconds / book.total)],
            f"The loader stops its {counted(part.workers, 'worker')} after every epoch, and "
            f"starting again costs {words.duration(seconds * book.seen.epoch_steps)} each time.",
            "Give the DataLoader persistent_workers=True. Its workers then keep the dataset as it "
            "was in the first epoch.",
            cause="worker_restarts",
        )


def loader(book: Ledger) -> Iterator[Clue]:
    if not (part := book.seen.loader) or not (spots := _spots(book, "data")):
        return
    floor, site = book.machine.copy_s(part.nbytes), part.site
    evidence = (
        f"A step waits {words.duration(_time(book, spots))} for a batch that would take "
        f"{words.duration(floor)} to copy."
    )
    if activity := book.seen.activity:
        loading_s = activity.seconds[activity.in_phase("data")].sum() / activity.steps
        evidence = (
            f"The host takes {words.duration(loading_s)} to fetch a step's data, and the device "
            f"is idle for {words.duration(_time(book, spots))} of that."
        )
    elsewhere = (
        f"with more than num_workers={part.workers}, if there are cores to spare"
        if part.workers
        else "in other processes with num_workers"
    )
    fix = f"Fetch each batch with one indexing operation, or {elsewhere}."
    if own := _own_code(book, spots, part):
        site = _costliest(book, own)
        name = book.seen.callees.get(site[:2], Callee("", 0)).name
        evidence += f" {_each_run(book, site, own)}{_mostly_in(name)}"
        fix = advice.for_callee(name) or (
            "Do this work once, before training, and keep plain tensors or arrays. What must be "
            "new each time can be done on the whole batch."
        )
    is_own_work = bool(own) and _time(book, own) > _LEAST_A_SAMPLE_S * _calls(book, site)
    charges = book.charge_outside("loader", spots, floor)
    yield clue(site, charges, evidence, fix, is_specific=is_own_work)


def transfer(book: Ledger) -> Iterator[Clue]:
    """Where the profiler timed kernels, the detector of waits knows more."""
    if book.seen.on_gpu and not book.seen.has_kernels and (spots := _spots(book, "transfer")):
        evidence = f"A batch takes {words.duration(_time(book, spots))} to reach the device."
        site = book.seen.loader.site if book.seen.loader else spots[0].site
        fix = "Keep the data on the device, or load with pin_memory=True and non_blocking=True."
        yield clue(site, book.charge_outside("sync", spots), evidence, fix)


def _mostly_updates_zeros(book: Ledger) -> bool:
    given = (x for op in book.ops if op.spot.phase == "optimizer" for x in op.inputs)
    gradients = {x for x in given if x.source != EARLIER and book.ops[x.source].backward}
    empty = sum(x.nbytes for x in gradients if x.zeros.share > _NEARLY_ALL_ZEROS)
    return 2 * empty > sum(x.nbytes for x in gradients)


def optimizer(book: Ledger) -> Iterator[Clue]:
    if not (part := book.seen.optimizer) or not (spots := _spots(book, "optimizer")):
        return
    floor, seconds = book.machine.copy_s(part.nbytes), _time(book, spots)
    count = sum(op.spot.phase == "optimizer" and not op.is_view for op in book.ops)
    evidence = (
        f"{part.name} takes {words.duration(seconds)} a step, in {count:,} operators. One pass "
        f"over its weights, gradients and state would take {words.duration(floor)}."
    )
    site = part.site
    fix = (
        "Update less often, by a larger batch or by accumulating gradients. That changes training."
    )
    if part.name == "LBFGS":
        fix = "Its work grows with history_size. A smaller one is faster, and changes training."
    if own := _own_code(book, spots, part):
        site = _costliest(book, own)
        evidence += f" {_each_run(book, site, own)}"
        fix = "Update in place and all tensors at once, or use one of torch's with fused=True."
    if is_sparse := _mostly_updates_zeros(book):
        evidence += " Most of the gradients that it reads are nearly all zeros."
        fix = (
            "If they are an embedding's, build it with sparse=True, and train it with SGD, Adagrad "
            "or SparseAdam. Momentum and weight decay then reach only the rows that were used."
        )
    stands = seconds > NEAR * floor and (bool(own) or not (part.options or part.is_fused))
    charges = book.charge_outside("optimizer", spots, floor)
    if not (stands or part.options):
        book.uncharged += charges
    else:
        proof = Proof.NEVER if stands else Proof.IF_TRIED
        yield clue(site, charges, evidence, fix, proof=proof, is_specific=is_sparse)


def saving(book: Ledger) -> Iterator[Clue]:
    for spots in grouped(book.outside, lambda spot: spot.site[:2]):
        if spots[0].site[:2] in book.seen.saves:
            inside = [i for i in book.open if book.ops[i].site[:2] == spots[0].site[:2]]
            charges = book.charge("python", dict.fromkeys(inside, 0))
            charges += book.charge_outside("python", spots)
            site, evidence = (
                max(charges, key=lambda charge: charge.share).site,
                "Training stands still while it saves.",
            )
            yield clue(site, charges, evidence, FIX_OF_SAVING, cause="blocking_save")


def _host_work(book: Ledger) -> list[list[Spot]]:
    """By function, or where the recorded step did not run it, by line."""
    seen = book.seen
    functions = {} if seen.compiled else seen.trace.functions
    spots = [spot for phase in MODEL_PHASES for spot in _spots(book, phase)]
    if activity := seen.activity:
        idle = activity.by_spot(activity.idle * np.isin(activity.cause, (Cause.PYTHON, Cause.HOST)))
        spots = [spot for spot in spots if 2 * idle.get(spot, 0) > book.outside[spot]]
        return grouped(spots, lambda spot: functions.get(spot, spot.site[:2]))
    return grouped((spot for spot in spots if spot in functions), functions.get)


def python(book: Ledger) -> Iterator[Clue]:
    for spots in _host_work(book):
        site, seconds = _costliest(book, spots), _time(book, spots)
        if seconds < _LEAST_PYTHON_S:
            continue
        spent = words.duration(seconds)
        evidence = f"This function spends {spent} a pass outside torch's operators."
        if book.seen.has_kernels:
            evidence = (
                f"The device is idle for {spent} a pass while this function works on the host."
            )
        else:
            evidence += f" {_each_run(book, site, spots)}"
        name, nbytes = book.seen.callees.get(site[:2], Callee("", 0))
        evidence += _mostly_in(name)
        if nbytes >= _LEAST_BYTES:
            evidence += f" It copies or fills {words.size(nbytes)} of new memory a pass."
        line_s = _time(book, [spot for spot in spots if spot.site[:2] == site[:2]])
        fix = advice.for_python(name, nbytes / line_s)
        cause = "occasional_work" if site.occasion else "python"
        yield clue(site, book.charge_outside("python", spots), evidence, fix, cause=cause)
