"""What someone sees who opens an experiment or a run: a description, and saved views."""

import json
import re
import textwrap
import time
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from gradclock.report.pages import Page

NOTE = "mlflow.note.content"
_OURS = "mlflow.gradclock.note"  # the UI hides tags that begin so
_MOST_ROWS, _MOST_CHARACTERS = 30, 7500
_COLUMNS = ["tags.`verdict`", "metrics.`median_s`", "metrics.`ratio`", "metrics.`peak_bytes`"]
# A view cannot unfold a parent, but grouped runs are not nested.
_UNFOLDED = {
    "aggregateFunction": "min",
    "groupByKeys": [{"mode": "param", "groupByData": "batch_size"}],
}


def _text(text: str) -> str:
    """As entities, since MLflow's Markdown knows few backslash escapes."""
    special = r"[\\`*\[\]<>|&#~@!]|:(?=/)|(?<![a-z0-9])_|_(?![a-z0-9])"
    return re.sub(special, lambda found: f"&#{ord(found[0])};", " ".join(text.split()))


def _wrapped(text: str) -> str:
    """A long line would widen the page."""
    return "<br>".join(map(_text, textwrap.wrap(text, 100, break_long_words=False)))


def _blocks(page: Page, run_id: str, links: str, figures: bool) -> Iterator[str]:
    for number, (opening, points) in enumerate(page.answer.parts):
        yield f"**{_wrapped(opening)}**" + (f" {links}" if not number else "")
        yield "\n".join(f"- {_wrapped(point)}" for point in points)
    yield from map(_wrapped, page.cautions)
    for figure in page.figures[:3] if figures else ():
        address = f"get-artifact?run_uuid={run_id}&path={figure['name']}.svg"
        yield f"![{_text(figure['caption'])}]({address})"
    if columns := [column for column in page.columns if column.brief]:
        rows = [[c.title for c in columns], ["--:" if c.numeric else "---" for c in columns]]
        cells = islice(zip(*(column.cells for column in columns), strict=True), _MOST_ROWS)
        rows += [[_text(cell.text) for cell in row] for row in cells]
        yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
        yield (
            "The table `cases.json` has the other rows." if len(page.view.rows) > _MOST_ROWS else ""
        )


def note(page: Page, experiment: str, run_id: str, figures: bool) -> str:
    """The experiment's page shows only the first line until it is opened, so that has the links."""
    place, mode = f"#/experiments/{experiment}/runs", "workflowType=machine_learning"
    view = f"{place}?{mode}&viewStateShareKey=gradclock"
    links = f"[Headlines]({view}-headlines) · [Cases]({view}-cases)"
    links += f" · [Curves]({view}-curves&compareRunsMode=CHART)"
    artifact = "report.html" if figures else "cases.json"
    links += f" · [Plots and table]({place}/{run_id}/artifacts/{artifact}?{mode})"
    kept = ""
    for block in filter(None, _blocks(page, run_id, links, figures)):
        if len(kept) + len(block) < _MOST_CHARACTERS:
            kept += f"{block}\n\n"
    return kept.strip()


def _view(name: str, state: dict[str, Any]) -> str:
    created = int(time.time() * 1000)
    return json.dumps({"name": name, "createdAt": created, "state": json.dumps(state)})


def _charts(curves: Sequence[str]) -> dict[str, Any]:
    """One for each workload and device, with a line for each method."""
    panels: dict[str, list[str]] = {}
    for key in curves[:60]:
        panels.setdefault(key.rpartition("/")[0], []).append(key)
    section = {"uuid": "times", "name": "Against the batch size, which is the step"}
    shared = {"type": "LINE", "metricSectionId": "times", "xAxisKey": "step", "yAxisKey": "metric"}
    shared |= {"scaleType": "log", "xAxisScaleType": "log"}
    charts = [
        {"uuid": name, "displayName": name, "metricKey": keys[0], "selectedMetricKeys": keys}
        | {"displayPoints": True, "lineSmoothness": 0, "runsCountToCompare": 10}
        | shared
        for name, keys in panels.items()
    ]
    sections = [section | {"display": True, "isReordered": True, "columns": 1, "cardHeight": 460}]
    return {
        "compareRunCharts": charts,
        "compareRunSections": sections,
        "isAccordionReordered": True,
    }


def show(
    client: Any, experiment: Any, page: Page, run_id: str, text: str, curves: list[str]
) -> None:
    """Put this run at the experiment's front, unless a later one or the user's own words are."""
    started, _, digest = experiment.tags.get(_OURS, " ").partition(" ")
    if page.meta["started"] < started:
        return
    headlines = [f"metrics.`{name}`" for name in list(page.answer.metrics)[:12]]
    children = f"tags.`mlflow.parentRunId` = '{run_id}'"
    views: dict[str, dict[str, Any]] = {
        "Headlines": {"selectedColumns": headlines},
        "Cases": {"selectedColumns": _COLUMNS, "searchFilter": children, "groupBy": _UNFOLDED},
        "Curves": _charts(curves) | {"searchFilter": f"attributes.run_id = '{run_id}'"},
    }
    tags = {f"mlflow.sharedViewState.gradclock-{k.lower()}": _view(k, v) for k, v in views.items()}
    if not (old := experiment.tags.get(NOTE)) or str(zlib.crc32(old.encode())) == digest:
        tags |= {NOTE: text, _OURS: f"{page.meta['started']} {zlib.crc32(text.encode())}"}
    for key, value in tags.items():
        client.set_experiment_tag(experiment.experiment_id, key, value)
