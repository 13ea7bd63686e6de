"""The worker's whole answer to `explain`: suspects, and time by line."""

import linecache
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from os.path import commonprefix

from gradclock.core.cases import PlannedCase
from gradclock.core.findings import Explanation, Finding, LineCost, Place
from gradclock.diagnose import origins
from gradclock.diagnose.detectors import DETECTORS
from gradclock.diagnose.evidence import Clue, Evidence, Site, Spot
from gradclock.diagnose.observe import Observer
from gradclock.workers.requests import Diagnosis, Suspect
from gradclock.workloads.frames import USER, rank, shown

LEAST_SHARE = 0.05
LEAST_SHARE_TO_TRY = 0.1  # a smaller cause could not give the speed-up that confirms it
_ORIGINS = {"float64": origins.float64_entry, "anomaly_mode": origins.anomaly_switch}


def clues(seen: Evidence) -> list[Clue]:
    return [
        clue
        for detector in DETECTORS
        for clue in detector(seen)
        if clue.share >= (LEAST_SHARE_TO_TRY if clue.experiment else LEAST_SHARE)
        or clue.cause == "growing_graph"  # however small it is now
    ]


def _lines(seen: Evidence, default: Site) -> list[LineCost]:
    """A line's module holds all that ran it. torch's loader and optimizer have no line."""
    total = sum(seen.cost.values()) or 1
    blank = partial(LineCost, forward_s=0, backward_s=0, share=0, forward_bytes=0, backward_bytes=0)
    lines: dict[tuple[str, int], LineCost] = {}
    for spot, seconds in sorted(seen.cost.items(), key=lambda item: -item[1]):
        if spot.phase in ("forward", "backward") or spot.site != default:
            file, number, module = spot.site
            line = lines.setdefault(
                (file, number), blank(file=shown(file), line=number, module=module)
            )
            line["module"] = ".".join(commonprefix([line.module.split("."), module.split(".")]))
            half = "backward" if spot.phase == "backward" else "forward"
            line[f"{half}_s"] += seconds
            line[f"{half}_bytes"] += seen.allocated.get(spot, 0)
            line["share"] += seconds / total
    return sorted(lines.values(), key=lambda line: -line.share)


def _sources(files: Iterable[str], places: Sequence[Place]) -> dict[str, dict[str, str]]:
    """The user's files whole, and of a library only the lines that took time."""
    sources = {}
    for file in sorted(filter(None, files), key=shown):
        wanted = {place.line for place in places if place.file == shown(file)}
        text = enumerate(linecache.getlines(file), 1)
        sources[shown(file)] = {
            str(n): t.rstrip() for n, t in text if rank(file) == USER or n in wanted
        }
    return sources


def _shares(times: dict[Spot, float], key: Callable[[Spot], str]) -> dict[str, float]:
    total, shares = sum(times.values()) or 1, defaultdict[str, float](float)
    for spot, seconds in times.items():
        shares[key(spot)] += seconds / total
    return {k: share for k, share in sorted(shares.items(), key=lambda item: -item[1])[:50] if k}


def loops_in_vmap(planned: PlannedCase) -> bool:
    observer = Observer(planned)
    observer.find_vmap_fallbacks()
    return bool(observer.evidence.vmap_fallbacks)


def diagnose(planned: PlannedCase) -> Diagnosis:
    observer = Observer(planned)
    seen = observer.observe()
    suspects, files = [], {spot.site.file for spot in seen.wall}
    for clue in clues(seen):
        file, line, module = _ORIGINS.get(clue.cause, lambda _, site: site)(planned, clue.site)
        files.add(file)
        at = partial(Finding, cause=clue.cause, file=shown(file), line=line, module=module)
        finding = at(share=clue.share, evidence=clue.evidence, fix=clue.fix, confirmed_speedup=None)
        suspects.append(Suspect(finding, clue.experiment, clue.method))
    lines = _lines(seen, observer.default)
    explanation = Explanation(
        findings=[],
        lines=lines,
        modules=_shares(seen.cost, lambda spot: spot.site.module),
        phases=_shares(seen.wall, lambda spot: spot.phase),
        call_s=sum(seen.wall.values()),
        on_gpu=seen.has_kernels,
        workload=planned.case.workload,
        dropped=[],
        sources=_sources(files, [*lines, *(suspect.finding for suspect in suspects)]),
        quantity=planned.case.quantity,
        method=planned.case.method,
    )
    return Diagnosis(explanation, suspects, observer.warnings)
