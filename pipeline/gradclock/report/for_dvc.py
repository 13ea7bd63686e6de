"""The small files that DVC's `metrics`, `plots` and `exp show` read, and that git keeps.

Each figure stands under its machine's name, so that DVC never sets two machines against each other.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gradclock.errors import BadInput
from gradclock.report import plots
from gradclock.report.answers import answer
from gradclock.report.view import View, grouped
from gradclock.results import files

_TIMES = "gradclock_times"


def _points(view: View) -> Iterator[dict[str, object]]:
    machine, scope = view.meta["machine"]["id"], ("quantity", "workload", "device")
    for (quantity, workload, device), rows in grouped(view.ok, *scope).items():
        panel = f"{view.meta['name']}: {quantity} of {workload} on {device} of {machine}"
        for name, line in plots.curves(rows).items():
            for row in line:
                time = float(f"{1000 * (row.median_s or 0):.4g}")
                yield {"panel": panel, "case": name, "batch_size": row.batch_size, "time_ms": time}


def _is_ours(times: Path) -> bool:
    try:
        return _TIMES in json.loads(times.read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def write(views: Sequence[View], folder: Path) -> None:
    metrics: dict[str, dict[str, Any]] = {}
    for view in views:
        figures = {name: float(f"{value:.4g}") for name, value in answer(view).metrics.items()}
        metrics.setdefault(view.meta["machine"]["id"], {})[view.meta["name"]] = figures
    times = {_TIMES: [point for view in views for point in _points(view)]}
    contents = {"times.json": times, "metrics.json": metrics}
    if not _is_ours(folder / "times.json"):
        for name in (name for name in contents if (folder / name).exists()):
            raise BadInput(
                f"dvc={folder} holds a {name} of somebody else's. Choose another folder."
            )
    files.write_files({folder / name: files.to_json(value) for name, value in contents.items()})
