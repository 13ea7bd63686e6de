"""Explaining a folder that holds a trace of each rank. One trace at a time is in memory."""

from collections.abc import Iterator
from pathlib import Path

from gradclock.errors import BadInput, counted
from gradclock.profiler.evidence import Clue
from gradclock.profiler.ranks import clues
from gradclock.profiler.ranks.balance import RankView, balance
from gradclock.profiler.ranks.view import by_part, by_step
from gradclock.profiler.traces import reading, stored
from gradclock.profiler.traces.activity import Activity
from gradclock.results.findings import Explanation
from gradclock.runner.cases import traces_in
from gradclock.torch_ext.heartbeat import beat


def _by_rank(folder: Path) -> tuple[dict[int, Path], list[str]]:
    """Of several of one rank, the last by name. Also what is amiss."""
    files = traces_in(folder)
    places = {file: place for file in files if (place := reading.place_in_the_world(file))}
    latest = {rank: file for file, (rank, _) in places.items()}
    if len(latest) < 2:
        raise BadInput(
            f"{folder.name} holds {len(files)} traces, which are not of several ranks. Name one, "
            f"such as {files[-1].name}."
        )
    warnings, size = [], max(size for _, size in places.values())
    if left_out := len(files) - len(latest):
        warnings.append(
            f"Of each rank, only the last trace by name was read. That leaves out "
            f"{counted(left_out, 'file')}."
        )
    if size > len(latest):
        warnings.append(
            f"It has traces of {len(latest):,} of {size:,} ranks. A wait for any other counts as "
            "an exchange."
        )
    return dict(sorted(latest.items())), warnings


def _view(rank: int, path: Path) -> RankView:
    beat()
    found = stored.read(path)[0]
    parts = by_part(found.by_spot(found.queued + found.idle - found.blocked))
    return RankView(rank, parts, {}, *by_step(found), on_device=found.has_device)


def explain(folder: Path) -> tuple[Explanation, list[str]]:
    files, warnings = _by_rank(folder)
    together = balance([_view(rank, path) for rank, path in files.items()])

    def between_ranks(found: Activity) -> Iterator[Clue]:
        step_s = found.total_s / found.steps
        yield from clues.slow_ranks(together, step_s)
        for (_, line), each in together.blocked.items():
            yield from clues.exchange(line, each.exchange_s, step_s)
        yield from clues.uneven(together, step_s)

    explanation, lacks = stored.explain(files[together.explained], between_ranks)
    explanation.update(
        {"workload": folder.name, "ranks": together.costs, "explained_rank": together.explained}
    )
    return explanation, warnings + lacks
