"""Work that only some steps do, which the explanation of a usual step would leave out."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.evidence import OCCASIONAL, Evidence

_TIMES = 2  # a usual step


def _quick(times: list[float]) -> float:
    """Their lower quartile, as every second step may be a slow one."""
    return sorted(times)[len(times) // 4]


def _keep_only(seen: Evidence, line: tuple[str, int], seconds: float) -> None:
    """The steps whose lines were timed may have been slow ones."""
    spots = [spot for spot in seen.wall if spot.site[:2] == line]
    if (had := sum(seen.wall[spot] for spot in spots)) > _TIMES * seconds:
        seen.wall.update({spot: seen.wall[spot] * seconds / had for spot in spots})


def add(seen: Evidence, passes: Sequence[dict[Spot, float]]) -> None:
    """From steps in a row. A line must lead in two slow ones, as noise strikes anywhere."""
    lines = [defaultdict[tuple[str, int], float](float) for _ in passes]
    for spent, seconds in zip(lines, passes, strict=True):
        for spot, value in seconds.items():
            spent[spot.site[:2]] += value
    keys = {key for spent in lines for key in spent}
    usual = {key: _quick([spent.get(key, 0) for spent in lines]) for key in keys}
    limit = _TIMES * sum(usual.values())
    slow = [spent for spent in lines if sum(spent.values()) > limit]
    extras = [{key: max(0, spent[key] - usual[key]) for key in spent} for spent in slow]
    leads = Counter(max(extra, key=extra.__getitem__) for extra in extras)
    for key, count in leads.items():
        if count >= 2 and (2 * count > len(slow) or not usual[key]):
            alike = [extra for extra in extras if max(extra, key=extra.__getitem__) == key]
            _keep_only(seen, key, usual[key])
            spot = Spot(Site(*key, ""), OCCASIONAL)
            seen.wall[spot] = sum(sum(extra.values()) for extra in alike) / len(passes)
            seen.occasions[spot.site] = count, len(passes)
