"""From a traced pass to each sample's result. What the trace leaves open, samples alone settle.

A doubt is settled anew for each batch, unless a trial shows that it can never matter. Two samples
are also tried for each new size of the batch, and for each new number or shape that may hold it.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.methods.ownership.refusals import mixed
from gradclock.methods.ownership.totals import Replay, hidden
from gradclock.methods.ownership.trace import BY_PLACE, Doubt, Trace
from gradclock.methods.ownership.trial import SCALED, Run, Traced, Trial
from gradclock.methods.problem import Problem
from gradclock.methods.state import READS_SIZES
from gradclock.methods.watch import has_memory
from gradclock.torch_ext import batch
from gradclock.torch_ext.frames import LIBRARY, rank

_ROUNDING, _ROUGH = 1e-5, 1e-3  # the second, where the model cannot run in float64
_MOST_TRIED = 10_000
# Where one of these leaves a value as it is, it leaves its gradient too.
_LIMITS = {"clamp", "clamp_min", "clamp_max", "nan_to_num"}
Doubts = dict[Doubt, tuple[Any, ...]]  # with a key to what has been learnt of its like


def _uniform_rows(data: Any, sample: int, size: int) -> tuple[tuple[int, int, Any], ...]:
    """The inputs whose row holds one value, as a mask of all ones does: position, rank, value."""
    placed = enumerate(batch.tensors(data[0]))
    rows = ((i, t[sample]) for i, t in placed if batch.is_batched(t, size) and has_memory(t))
    return tuple(
        (i, row.dim() + 1, row.flatten()[0].item())
        for i, row in rows
        if row.numel() > 1 and (row == row.flatten()[0]).all()
    )


def _doubted(trace: Trace, replay: Replay, data: Any) -> dict[int, Doubts]:
    """By sample. One that would have read the same total alone is not in doubt.

    A key ends in what decides the sample's own answer, if that is known, and else in None.
    """
    found: dict[int, Doubts] = {}
    way = cache(trace.way)
    uniform = cache(lambda sample: _uniform_rows(data, sample, trace.size) or None)
    for doubt in trace.doubts:
        samples, is_test = list(range(trace.size)), False
        with suppress(Unsupported):
            if doubt.total and (value := doubt.value) is not None:
                differs = (replay(doubt.total) != value).reshape(trace.size, -1).any(1)
                samples = differs.nonzero().flatten().tolist()
                is_test = value.dtype == torch.bool and value.numel() == 1
        for sample in samples:
            answer = uniform(sample) if is_test else doubt.each
            found.setdefault(sample, {})[doubt] = "doubt", way(), doubt.site, answer
    return found


def _shapes(data: Any) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape[1:] for tensor in batch.tensors(data))


def _is_settled(problem: Problem, key: Any, data: Any) -> bool:
    """A trial speaks only for samples of its own shape."""
    return bool(problem.cache.get(key)) and (key, _shapes(data)) in problem.tried


def _has_moved(problem: Problem, key: Any, number: Tensor) -> bool:
    """Whether it has ever been far from its first value, which may have hidden the batch's size."""
    if (key, True) in problem.tried:
        return True
    first = problem.first_values.setdefault(key, value := number.item())
    return abs(value - first) > abs(first) / 100


def _like_passes(problem: Problem, trace: Trace) -> Any:
    """A key to the passes that one trial speaks for.

    Code that knows the batch's size may put it anywhere, so then all their operators' arguments
    must be the same. It may also count the samples in the model's state, and then none is alike.
    """
    if not problem.cache.get(READS_SIZES):
        return trace.way(), trace.size
    return object() if problem.cache["state"] else hash(tuple(trace.calls))


def _numbers(problem: Problem, trace: Trace) -> set[Any]:
    """As a sample alone would have them. A tensor is tried at first, and again once it moves."""
    passes = set() if problem.is_in_check else {_like_passes(problem, trace)}
    return passes | {
        ((site, i), _has_moved(problem, (site, i), value))
        if isinstance(value, Tensor)
        else (site, value / trace.size ** problem.powers.get((site, i), 0))
        for site, i, (value, _) in trace.counting()
    }


def _has_powers(problem: Problem, trace: Trace, of_totals: bool = False) -> bool:
    return all(
        (site, i * number.on_total) in problem.powers
        for site, i, number in trace.counting()
        if number.on_total or not of_totals
    )


def _try_numbers(problem: Problem, run: Run, trace: Trace, data: Any) -> str:
    """Returns what is amiss."""
    if _numbers(problem, trace) <= problem.tried:
        return ""
    for samples in ((0, trace.size - 1), range(trace.size)):  # those two may skip a term
        with problem.restored():
            if problem.earlier and not problem.is_in_check:
                problem.earlier[0].restore()
            trial = Trial(problem, run, data, samples)
            if problem.cache.get(READS_SIZES) and trial.may_differ_in_backward():
                trial.state.restore()
                trial = Trial(problem, run, data, samples, has_slopes=True)
            amiss = trial.learn_powers()
            if not amiss and _differing(problem, run, data, trial):
                amiss = "gives a sample another result alone than in the batch"
        if amiss or _has_powers(problem, trace):
            break
    else:
        return "takes a way that no sample takes when it is tried alone"
    if len(problem.tried) > _MOST_TRIED:
        problem.tried.clear()
    problem.tried.update(() if amiss else _numbers(problem, trace))
    return amiss


def _differing(problem: Problem, run: Run, data: Any, trial: Trial) -> list[int]:
    def precisely(problem: Problem, *data: Any) -> list[int]:
        return Trial(problem, run, data, samples, trial.has_slopes).differing(_ROUNDING)

    samples, surely = trial.differing(_ROUNDING), trial.differing(_ROUGH)
    trial.state.restore()
    try:
        return samples and problem.in_float64(precisely, *data)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return surely


def _unsettled(doubts: Iterable[Doubt], why: str) -> Unsupported:
    *_, last = doubts
    return Unsupported(
        f"The model {last.cause}{last.place.at}, and {why}. Keep that in tensors with a row for "
        "each sample, or use method=loop."
    )


def _without_uniform(problem: Problem, run: Run, data: Any, sample: int) -> Trial:
    """A trial in which the inputs that are uniform in this sample's row belong to nobody."""
    uniform = _uniform_rows(data, sample, batch.batch_size(*data))
    rest = replace(problem, shared=problem.shared | {row[:2] for row in uniform})
    with problem.restored():
        return Trial(problem, lambda _, *part: run(rest, *part), data, [sample])


def _never_matters(doubt: Doubt, key: Any, trial: Trial, unlabelled: Callable[[], Trial]) -> bool:
    """Whether a trial that has passed speaks for later batches too."""
    if doubt.cause == BY_PLACE:  # it was noise if it went with the draws
        return not trial.has_doubt_at(doubt.site)
    if not isinstance(key[-1], tuple):
        return key[-1] is not None
    if rank(doubt.site.file) != LIBRARY:  # its mask may hold a factor that is still zero
        return False
    return not unlabelled().has_doubt_at(doubt.site) and unlabelled().only_masks_by_shared_values()


def _settle(
    problem: Problem, run: Run, traced: Traced, data: Any, doubted: dict[int, Doubts]
) -> str:
    """Raises unless each of these samples has the same result alone. Returns what else is amiss."""
    trace, first = traced.trace, next(iter(doubted.values()))
    if trace.changed_its_input():
        raise _unsettled(first, "has changed its input in place, so that no sample can be tried")
    with problem.restored():
        if trace.state:
            trace.state.restore()
        by_slopes = problem.goal.of_inputs or traced.has_own_backward()
        trial = Trial(problem, run, data, doubted, by_slopes)
        amiss, whole = trial.learn_powers(), trial.whole.trace
        # The trial's draws are constants, so its noise is the same at every place.
        due = {i for i, doubts in doubted.items() if any(d.cause != BY_PLACE for d in doubts)}
        is_same = whole.path == trace.path and (
            not trial.draws
            or due <= _doubted(whole, Replay(whole.size, problem.powers), data).keys()
        )
        differing = _differing(problem, run, data, trial) if is_same else []
    noise = sorted(kind for kind in trial.draws if not kind.startswith("dropout"))
    if not is_same:
        raise _unsettled(first, "takes another way when it runs again")
    if differing and amiss != SCALED:
        *_, last = doubts = doubted[differing[0]]
        if last.before_weights and not noise:
            raise mixed(problem, trace, [doubt.place for doubt in doubts])
        raise _unsettled(doubts, "a sample alone then has another result")
    for sample, doubts in doubted.items():
        others = trial.other_operators(sample)
        if others - _LIMITS and (earlier := [doubt for doubt in doubts if doubt.before_weights]):
            raise _unsettled(earlier, "a sample alone then runs other operators")
        unlabelled = cache(partial(_without_uniform, problem, run, data, sample))
        for doubt, key in doubts.items():
            if key not in problem.cache:
                is_moot = not others and _never_matters(doubt, key, trial, unlabelled)
                problem.cache[key] = is_moot and not amiss
            problem.tried.add((key, _shapes(data)))
        if noise and (others or any(key[-1] is None for key in doubts.values())):
            raise _unsettled(doubts, f"draws {noise[0]}, so that no sample can be tried alone")
    return amiss


def sample_rows(
    problem: Problem, run: Run, traced: Traced, data: Any, recording: bool = False
) -> Tensor:
    """The result that each sample has alone, or a refusal. `run` repeats the pass.

    A way through the model that is new to `problem.cache` is added to it.
    """
    try:
        return _sample_rows(problem, run, traced, data, recording)
    except Unsupported:
        if traced.trace.state:  # another method must not meet what the model kept of this batch
            traced.trace.state.restore()
        raise


def _sample_rows(problem: Problem, run: Run, traced: Traced, data: Any, recording: bool) -> Tensor:
    trace, result = traced
    if mixing := trace.mixing(result):
        if mixing.only_weighs and not result.dim():
            raise hidden(f"scales the samples by a sum over the whole batch{mixing.place.at}")
        raise mixed(problem, trace, [mixing.place])
    if recording:
        if trace.doubts:
            raise _unsettled(trace.doubts, "a compiled or captured pass cannot test that")
        if not _has_powers(problem, trace, of_totals=True):
            raise hidden("takes other steps when it is recorded")
        return traced.rows(Replay(trace.size, problem.powers))
    problem.cache.setdefault(("way", trace.way()), True)
    amiss, replay = _try_numbers(problem, run, trace, data), Replay(trace.size, problem.powers)
    rows = traced.rows(replay)
    doubted = {
        sample: unknown
        for sample, doubts in _doubted(trace, replay, data).items()
        if (unknown := {d: key for d, key in doubts.items() if not _is_settled(problem, key, data)})
    }
    if amiss := (doubted and _settle(problem, run, traced, data, doubted)) or amiss:
        if problem.work.loss_fn or problem.goal.of_inputs:
            raise Unsupported(
                f"The model or its loss {amiss}. Keep the batch's size and a sample's place "
                "out of it."
            )
        raise hidden(amiss)
    return rows
