"""From what was observed of a loop to its suspects, its fixes, and its time by line."""

import linecache
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os.path import commonprefix

from torch import nn

from gradclock.profiler import origins, words
from gradclock.profiler.charges import Charge, Proof, Site, Spot, Suspect
from gradclock.profiler.detectors import DETECTORS
from gradclock.profiler.evidence import Clue, Evidence
from gradclock.profiler.fixes.base import Fix
from gradclock.profiler.fixes.checkpoints import Checkpoint
from gradclock.profiler.fixes.observed import Observed
from gradclock.profiler.fixes.precision import Bf16
from gradclock.profiler.kinds import MEASURES
from gradclock.profiler.kinds.unused import idle_graph
from gradclock.profiler.ledger import Ledger, ledgers
from gradclock.profiler.memory.summary import Summary
from gradclock.profiler.observer import Observer
from gradclock.profiler.ranks.clues import join_slow_ranks
from gradclock.profiler.requests import Diagnosis
from gradclock.profiler.roofline import Machine
from gradclock.profiler.traces import summary
from gradclock.results.axes import Case
from gradclock.results.findings import Explanation, Finding, LineCost, LoopFacts, Place, kind_of
from gradclock.results.memory import Memory, MemoryFinding
from gradclock.runner import notebooks
from gradclock.runner.cases import NOTEBOOK
from gradclock.torch_ext.frames import USER, rank, shown

LEAST_SHARE = 0.05
LEAST_SHARE_TO_TRY = 0.1  # a smaller cause could not give the speed-up that confirms it
LEAST_SHARE_TOGETHER = 0.15
_WAITING = 0.15  # of a step, from which a loader's workers set the pace
_HOWEVER_SMALL = (
    "growing_graph",
    "synced_accumulation",
    "find_unused_parameters",
    "logging_collective",
)
_NUMBERED = re.compile(r"\.\d+\.")


def clues(seen: Evidence) -> list[Clue]:
    return [
        clue
        for detector in DETECTORS
        for clue in detector(seen)
        if clue.share >= (LEAST_SHARE_TO_TRY if clue.proof is not Proof.NEVER else LEAST_SHARE)
        or clue.cause in _HOWEVER_SMALL
    ]


def _together(small: list[Clue]) -> Clue:
    """One kind of waste that is spread over lines, told at the costliest."""
    first, others = small[0], list(dict.fromkeys(words.line(c.site, small[0].site) for c in small))
    named = ", ".join(others[1:6]) + (f" and {len(others) - 6} more" if len(others) > 6 else "")
    return replace(
        first,
        share=sum(clue.share for clue in small),
        charges=[charge for clue in small for charge in clue.charges],
        evidence=first.evidence
        + (
            f" That is {first.share:.0%} of the time, and the rest is alike: {named}."
            if named
            else ""
        ),
    )


def _say_how_often(clue: Clue, seen: Evidence) -> None:
    if occasion := seen.occasions.get(clue.site.occasion or ("", 0)):
        seconds = clue.share * sum(seen.wall.values()) / occasion.rate
        often = words.how_often(occasion.rate)
        clue.evidence += f" Its line runs in {often}, for {words.duration(seconds)} on average."


def _is_behind_the_loader(clue: Clue, seen: Evidence) -> bool:
    """Whether the workers go on meanwhile, and would only be waited for if it were gone."""
    step_s, occasion = sum(seen.wall.values()), seen.occasions.get(clue.site.occasion or ("", 0))
    is_brief = clue.share < seen.batches_ahead * (occasion.rate if occasion else 1)
    is_limit = (seen.loader_wait_s or 0) > _WAITING * step_s
    is_apart = kind_of(clue.cause, False) in ("loader", "validation", "communication")
    return is_limit and is_brief and not is_apart


def measure(*books: Ledger) -> tuple[list[Clue], list[Charge]]:
    """The kinds' clues that are worth a look, and the rest of the time."""
    kept, book = [*filter(None, map(idle_graph, books))], books[0]
    for kind in MEASURES:
        found = sorted((clue for each in books for clue in kind(each)), key=lambda c: -c.share)
        kept += [clue for clue in found if clue.share >= LEAST_SHARE_TO_TRY]
        small = [clue for clue in found if clue.share < LEAST_SHARE_TO_TRY]
        if sum(clue.share for clue in small) >= LEAST_SHARE_TOGETHER:
            kept.append(_together(small))
        else:
            book.uncharged += [charge for clue in small for charge in clue.charges]
    return kept, [charge for each in books for charge in each.rest()]


def line_costs(times: dict[Spot, float], total: float = 0) -> list[LineCost]:
    """As yet without calls and bytes. A line's module holds all that ran it."""
    total = total or sum(times.values()) or 1
    blank = partial(LineCost, forward_s=0, backward_s=0, share=0, forward_bytes=0, backward_bytes=0)
    lines: dict[tuple[str, int], LineCost] = {}
    for spot, seconds in sorted(times.items(), key=lambda item: -item[1]):
        file, number, module, _ = spot.site
        line = lines.setdefault(
            (file, number), blank(file=file, line=number, module=module, calls=None)
        )
        line["module"] = ".".join(commonprefix([line.module.split("."), module.split(".")]))
        line[f"{_half(spot)}_s"] += seconds
        line["share"] += seconds / total
    return sorted(lines.values(), key=lambda line: -line.share)


def _half(spot: Spot) -> str:
    return "backward" if spot.phase == "backward" else "forward"


def _lines(seen: Evidence, default: Site) -> list[LineCost]:
    """Our own loader and optimizer have no line."""
    own = {
        spot: seconds
        for spot, seconds in seen.wall.items()
        if spot.phase in ("forward", "backward") or spot.site != default
    }
    lines = {(line.file, line.line): line for line in line_costs(own, sum(seen.wall.values()))}
    for spot in own:
        lines[spot.site[:2]][f"{_half(spot)}_bytes"] += seen.allocated.get(spot, 0)
    for (file, number), line in lines.items():
        line.update(file=shown(file), calls=seen.calls_of(file, number))
    return list(lines.values())


def finding_of(clue: Clue, on_gpu: bool) -> Finding:
    """As yet without its calls."""
    finding = Finding(
        cause=clue.cause,
        kind=kind_of(clue.cause, on_gpu),
        file=clue.site.file,
        line=clue.site.line,
        module=clue.site.module,
        calls=None,
        share=clue.share,
        evidence=clue.evidence,
        fix=clue.fix,
        confirmed_speedup=None,
    )
    if clue.rank is not None:
        finding["rank"] = clue.rank
    return finding


def _sources(
    files: Iterable[str], places: Sequence[Place | MemoryFinding]
) -> dict[str, dict[str, str]]:
    """The user's files whole, and of a library only the lines that took time."""
    sources = {}
    for file in sorted(filter(None, files), key=shown):
        wanted = {place.line for place in places if place.file == shown(file)}
        text = enumerate(linecache.getlines(file), 1)
        sources[shown(file)] = {
            str(n): t.rstrip() for n, t in text if rank(file) == USER or n in wanted
        }
    return sources


def shares(times: dict[Spot, float], key: Callable[[Spot], str]) -> dict[str, float]:
    total, found = sum(times.values()) or 1, defaultdict[str, float](float)
    for spot, seconds in times.items():
        found[key(spot)] += seconds / total
    return {k: share for k, share in sorted(found.items(), key=lambda item: -item[1])[:50] if k}


def _misread(observer: Observer) -> Iterator[Clue]:
    for first, second, read_s, true_s in observer.misread:
        site = Site(*second, "")
        yield Clue(
            "unwaited_timing",
            site,
            0,
            f"The clock is read here and at {words.line(Site(*first, ''), site)} with no wait for "
            f"the device. It shows {words.duration(read_s)}, and the work takes "
            f"{words.duration(true_s)}.",
            "Call torch.accelerator.synchronize() before each reading.",
        )


def _loop_facts(observer: Observer) -> LoopFacts:
    steps, seen = observer.steps, observer.evidence
    samples, batch_size = steps.feeding.usual_samples()
    epoch_steps, (picked, rows) = seen.epoch_steps, seen.trace.picked
    if not (steps.iterations.loaders or samples) and picked:
        samples, epoch_steps = picked, rows / picked
    return LoopFacts(
        steps=len(steps.history),
        samples=samples * steps.world.size,
        batch_size=batch_size,
        epoch_steps=epoch_steps,
        has_epoch_ends=bool(seen.at_epochs),
    )


def _told(
    observer: Observer,
    books: list[Ledger],
    found: list[Clue],
    fixes: list[Fix],
    case: Case,
    memory: Memory | None,
) -> tuple[Explanation, list[Suspect]]:
    seen, machine = observer.evidence, books[0].machine
    suspects, files = [], {spot.site.file for spot in seen.wall}
    for clue in found:
        file, line = clue.site[:2]
        files.add(file)
        _say_how_often(clue, seen)
        if file.endswith(NOTEBOOK):
            cell, within = notebooks.cell_of(linecache.getlines(file), line)
            clue.evidence += f" It is line {within} of code cell {cell}."
        if is_hidden := _is_behind_the_loader(clue, seen):
            clue.evidence += (
                " The loader's workers set the pace, and go on meanwhile. So mending this gains "
                "little until they are faster, unless it leaves them a core."
            )
        finding = finding_of(clue, seen.on_gpu)
        finding.update(file=shown(file), calls=seen.calls_of(file, line))
        sites = frozenset(() if clue.is_overlap else [clue.site, *clue.sites])
        names = [fix.name for fix in fixes if fix.clue is clue]
        suspects.append(Suspect(finding, sites, clue.charges, clue.proof, names, clue.is_specific))
        suspects[-1].is_hidden = is_hidden or clue.comes_last
    lines, places = _lines(seen, observer.default), [suspect.finding for suspect in suspects]
    files |= {b.spot.site.file for window in observer.memory.windows for b in window.blocks}
    explanation = Explanation(
        findings=[],
        lines=lines,
        modules=shares(seen.wall, lambda spot: spot.site.module),
        layers=shares(seen.wall, lambda spot: _NUMBERED.sub(".*.", spot.site.module)),
        phases=shares(seen.wall, lambda spot: spot.phase),
        call_s=sum(seen.wall.values()),
        on_gpu=seen.has_kernels,
        workload=case.workload,
        dropped=[],
        sources=_sources(files, [*lines, *places, *(memory["findings"] if memory else ())]),
        quantity=case.quantity,
        method=case.method,
        rates={
            "flops_per_s": machine.flops_per_s("torch.float32"),
            "bytes_per_s": machine.bytes_per_s,
        },
    )
    if not (seen.compiled or seen.is_unfinished) and seen.trace.has_sequel:
        explanation["near_floor"] = sum(book.near_floor for book in books)
    if not observer.factory:
        explanation["loop"] = _loop_facts(observer)
    if memory:
        explanation["memory"] = memory
    if seen.balance:
        explanation.update({"ranks": seen.balance.costs, "explained_rank": seen.balance.explained})
    if seen.activity:
        summary.describe(explanation, seen.activity)
    return explanation, suspects


def of_memory_alone(memory: Memory, case: Case) -> Explanation:
    """For a loop that could not be timed."""
    files = {os.path.abspath(finding.file) for finding in memory["findings"] if finding.file}
    return Explanation(
        findings=[],
        lines=[],
        modules={},
        phases={},
        call_s=0,
        on_gpu=False,
        workload=case.workload,
        dropped=[],
        sources=_sources(files, memory["findings"]),
        memory=memory,
    )


def diagnose(
    observer: Observer,
    case: Case,
    kinds: Sequence[type[Fix]],
    models: Sequence[nn.Module] = (),
) -> Diagnosis:
    """After `observer.gather()`. Each of the `kinds` of fix is asked whether it applies."""
    measured, rest = measure(*(books := ledgers(observer.evidence, Machine(observer.steps.device))))
    found = [*clues(observer.evidence), *measured, *_misread(observer)]
    join_slow_ranks(found)
    memory = (
        Summary(observer.memory, observer.evidence).memory() if observer.memory.windows else None
    )
    seen = Observed(observer, found, list(models), memory["findings"] if memory else [])
    fixes = [fix for kind in kinds for fix in kind.find(seen)]
    found = list(dict.fromkeys([*found, *(fix.clue for fix in fixes if fix.clue)]))
    if observer.factory and (clue := seen.clue("float64")):
        entry = origins.float64_entry(observer.factory.planned, clue.site)
        clue.sites, clue.site = [clue.site, *clue.sites], entry
    explanation, suspects = _told(observer, books, found, fixes, case, memory)
    proposals = {fix.name: fix.proposal() for fix in fixes}
    savers = {fix.name: fix.proposal() for fix in (*Checkpoint.find(seen), *Bf16.find(seen))}
    return Diagnosis(explanation, suspects, rest, observer.warnings, proposals, savers=savers)
