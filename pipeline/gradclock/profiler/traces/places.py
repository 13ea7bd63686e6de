"""The steps, phases and lines of a stored trace, as far as its labels and stacks tell."""

import re
import sys
from pathlib import PurePosixPath

import numpy as np

from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.traces.activity import Placed
from gradclock.profiler.traces.host import BACKWARD, STEP, UPDATE, Host
from gradclock.profiler.traces.reading import Events, Kind

NOWHERE = Site("", 0, "")
_FRAME = re.compile(r"(.+\.py|<ipython.*>)\((\d+)\): ")
_LOADER = re.compile(r"^enumerate\(Data(Loader|Pipe)\)|utils/data/dataloader\.py\(\d+\): __iter__")
_OPTIMIZER = re.compile(r"^Optimizer\.(step|zero_grad)#")
_SAVING = re.compile(
    r"(torch/serialization|safetensors/torch|checkpoint/state_dict_saver)\.py\(\d+\): save"
)
_ENGINE = re.compile(r": _engine_run_backward$|method run_backward ")
_PHASES = "other", "forward", "backward", "optimizer", "data"


def _line(frame: str) -> Site | None:
    """None for a frame of torch's or of Python's own."""
    if not (found := _FRAME.match(frame.strip())):
        return None
    file = found[1].replace("\\", "/")
    inner = re.split(r"(?:site|dist)-packages/|lib/python[\d.]+/(?!site-|dist-)", file)[-1]
    top = PurePosixPath(inner).parts[0].removesuffix(".py")
    is_hidden = top in ("torch", "gradclock") or top in sys.stdlib_module_names
    return None if is_hidden else Site(inner, int(found[2]), "")


def lines_by_text(events: Events) -> tuple[list[Site], np.ndarray]:
    """The lines, and for each text the index of its innermost one. The first is `NOWHERE`."""
    sites = {NOWHERE: 0}
    lines = (next(filter(None, map(_line, text.split(";"))), NOWHERE) for text in events.texts)
    numbers = np.array([sites.setdefault(site, len(sites)) for site in lines])
    return list(sites), numbers


def step_bounds(events: Events, is_main: np.ndarray) -> tuple[list[float], bool]:
    """Where the steps begin and the last one ends, and whether the trace marks them at all."""
    is_active = np.isin(events.kind, (Kind.OPERATOR, Kind.CALL)) & ~events.named(STEP)
    moments = np.sort(events.start[is_active & (events.kind == Kind.OPERATOR)])
    steps = is_main & events.named(STEP)
    start, end = events.start[steps], events.end[steps]
    counts = np.searchsorted(moments, end) - np.searchsorted(moments, start)
    if len(counts) and counts.max():
        is_whole = counts > np.median(counts) / 4  # the profiler may stop just after one begins
        return [*np.sort(start[is_whole]), end[is_whole].max()], True
    updates = is_main & events.named(UPDATE)
    first = events.name[updates][:1]
    if len(ends := np.sort(events.end[updates & np.isin(events.name, first)])) > 1:
        return list(ends), True
    return [events.start[is_active].min(), events.end[is_active].max()], False


def _phases(host: Host) -> np.ndarray:
    """An index in `_PHASES`. Between two parts of one phase, or of a model's pass, it goes on."""
    events = host.events
    marks = (
        (events.kind == Kind.OPERATOR) & events.named(re.compile("^aten::")),
        events.named(BACKWARD) | events.named(_ENGINE),
        events.named(_OPTIMIZER),
        events.named(_LOADER),
    )
    phase = np.zeros(host.count, np.int8)
    for number, chosen in enumerate(marks, 1):
        phase[host.inside(chosen)] = number
    phase[host.inside(marks[1])] = _PHASES.index("backward")  # also within a closure
    known = np.flatnonzero(phase)
    before = np.searchsorted(known, np.arange(host.count), "right") - 1
    padded = np.append(phase[known], 0)
    is_inside = (padded[before] == padded[before + 1]) & (padded[before] != _PHASES.index("data"))
    return np.where(is_inside, padded[before], phase)


def _lines(host: Host, line_of: np.ndarray) -> np.ndarray:
    """Backward has the line of the operator whose gradient it takes."""
    events = host.events
    own = np.where(events.kind == Kind.FRAME, line_of[events.name], line_of[events.stack])
    lines = np.append(own, 0)[host.innermost(own > 0)]
    is_numbered = (events.kind == Kind.OPERATOR) & (events.link >= 0) & host.is_own
    is_backward = is_numbered & events.named(BACKWARD)
    at = host.segment_at(events.start).clip(0, host.count - 1)
    forward = np.flatnonzero(is_numbered & ~host.inside(is_backward)[at])
    forward = forward[np.argsort(events.start[forward], kind="stable")]
    makers = dict(zip(events.link[forward].tolist(), lines[at[forward]].tolist(), strict=True))
    made_at = np.zeros(len(own) + 1, lines.dtype)
    made_at[:-1][is_backward] = [makers.get(link, 0) for link in events.link[is_backward].tolist()]
    in_backward = made_at[host.innermost(is_backward)]
    return np.where(in_backward > 0, in_backward, lines)


def frame_edges(events: Events, line_of: np.ndarray) -> np.ndarray:
    """Where the frames that matter begin and end."""
    matters = line_of[events.name] > 0
    for pattern in (_SAVING, _LOADER, _ENGINE):
        matters |= events.named(pattern)
    matters &= events.kind == Kind.FRAME
    return np.concatenate([events.start[matters], events.end[matters]])


def placed(host: Host, sites: list[Site], line_of: np.ndarray) -> Placed:
    spots = [Spot(site, phase) for site in sites for phase in _PHASES]
    spot = _lines(host, line_of) * len(_PHASES) + _phases(host)
    return Placed(spots, spot, host.inside(host.events.named(_SAVING)))
