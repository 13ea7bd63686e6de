"""The worker's whole answer to `explain`: suspects, and time by line."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from os.path import commonprefix
from typing import Any

from gradclock.diagnose import origins
from gradclock.diagnose.detectors import DETECTORS
from gradclock.diagnose.evidence import Evidence, Site, Spot, Suspect
from gradclock.diagnose.observe import Observer
from gradclock.specs import Entry
from gradclock.workloads.frames import USER, rank, shown

LEAST_SHARE = 0.05
LEAST_SHARE_TO_TRY = 0.1  # a smaller cause could not give the speed-up that confirms it
_ORIGINS = {"float64": origins.float64_entry, "anomaly_mode": origins.anomaly_switch}


def suspects(seen: Evidence) -> list[Suspect]:
    return [
        suspect
        for detector in DETECTORS
        for suspect in detector(seen)
        if suspect.share >= (LEAST_SHARE_TO_TRY if suspect.experiment else LEAST_SHARE)
        or suspect.cause == "growing_graph"  # however small it is now
    ]


def _place(site: Site) -> dict[str, Any]:
    return {"file": shown(site.file), "line": site.line, "module": site.module}


def _lines(seen: Evidence, default: Site) -> list[dict[str, Any]]:
    """A line's module holds all that ran it. torch's loader and optimizer have no line."""
    total = sum(seen.cost.values()) or 1
    blank = dict.fromkeys(
        ("forward_s", "backward_s", "share", "forward_bytes", "backward_bytes"), 0
    )
    lines: dict[tuple[str, int], dict[str, Any]] = {}
    for spot, seconds in sorted(seen.cost.items(), key=lambda item: -item[1]):
        if spot.phase in ("forward", "backward") or spot.site != default:
            line = lines.setdefault(spot.site[:2], _place(spot.site) | blank)
            paths = [name.split(".") for name in (line["module"], spot.site.module)]
            line["module"] = ".".join(commonprefix(paths))
            half = "backward" if spot.phase == "backward" else "forward"
            line[f"{half}_s"] += seconds
            line[f"{half}_bytes"] += seen.allocated.get(spot, 0)
            line["share"] += seconds / total
    return sorted(lines.values(), key=lambda line: -line["share"])


def _shares(times: dict[Spot, float], key: Callable[[Spot], str]) -> dict[str, float]:
    total, shares = sum(times.values()) or 1, defaultdict[str, float](float)
    for spot, seconds in times.items():
        shares[key(spot)] += seconds / total
    return {k: share for k, share in sorted(shares.items(), key=lambda item: -item[1])[:50] if k}


def loops_in_vmap(entry: Entry) -> bool:
    observer = Observer(entry)
    observer.find_vmap_fallbacks()
    return bool(observer.evidence.vmap_fallbacks)


def diagnose(entry: Entry) -> dict[str, Any]:
    observer = Observer(entry)
    seen = observer.observe()
    found, files = [], {spot.site.file for spot in seen.wall}
    for suspect in suspects(seen):
        site = _ORIGINS.get(suspect.cause, lambda _, site: site)(entry, suspect.site)
        files.add(site.file)
        facts = {key: value for key, value in asdict(suspect).items() if key != "site"}
        found.append({"cause": suspect.cause} | _place(site) | facts)
    return {
        "suspects": found,
        "lines": _lines(seen, observer.default),
        "modules": _shares(seen.cost, lambda spot: spot.site.module),
        "phases": _shares(seen.wall, lambda spot: spot.phase),
        "call_s": sum(seen.wall.values()),
        "warnings": observer.warnings,
        "on_gpu": seen.on_gpu,
        "files": {shown(file): (file, rank(file) == USER) for file in files if file},
    }
