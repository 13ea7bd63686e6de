"""MLflow as a view of the result files: a parent run per job, and a child run per case."""

import json
import os
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gradclock.errors import summary
from gradclock.report import plots
from gradclock.report.pages import Page
from gradclock.report.view import View, grouped, label
from gradclock.results import files
from gradclock.results.axes import AXES
from gradclock.results.outcomes import Status
from gradclock.results.records import Row, Run
from gradclock.runner import locks
from gradclock.sweeps.tracking import front, store

_NOT_METRICS = ("job", "case", "group", "comparison", "threads")
_LOGGED = "mlflow.gradclock.logged."  # an experiment's hidden tag, which outlasts `mlflow gc`
_STALE_S = 600  # a run is open only between two requests, so one this old has lost its process
_failed_at: dict[str, float] = {}  # so that a sweep does not wait for a dead server in every job


def _key(name: str) -> str:
    return re.sub(r"[^\w.\-]+", "_", name).strip("._")[-120:] or "_"


def _record(
    client: Any, run_id: str, params: Mapping[str, Any], metrics: Mapping[str, Any]
) -> None:
    from mlflow.entities import Metric, Param

    now, numbers = int(time.time() * 1000), int | float
    client.log_batch(
        run_id,
        [Metric(_key(k), float(v), now, 0) for k, v in metrics.items() if isinstance(v, numbers)],
        [Param(_key(k), str(v)[:6000]) for k, v in params.items() if v not in (None, "")],
    )


def _curves(view: View) -> dict[str, dict[int, float]]:
    """By metric name and batch size, which is its step: milliseconds, and a script's speed."""
    found = {}
    for (workload, device), rows in grouped(view.ok, "workload", "device").items():
        for name, line in plots.curves(rows).items():
            key = f"{_key(f'{workload} on {device}')}/{_key(name)}"
            found[f"ms_{key}"] = {row.batch_size: 1000 * (row.median_s or 0) for row in line}
            if view.is_of_scripts:
                found[f"samples_per_s_{key}"] = {r.batch_size: r.samples_per_s or 0 for r in line}
    return found


def _log_case(
    client: Any, experiment: str, parent: str, row: Row, name: str, run_id: str | None
) -> None:
    tags = {"mlflow.parentRunId": parent, "gradclock.case": str(row.case), "status": row.status}
    tags |= {k: v[:4000] for k in ("verdict", "reason", "note", "role") if (v := row[k])}
    run_id = run_id or client.create_run(experiment, tags=tags, run_name=name[:200]).info.run_id
    params = {axis: row[axis] for axis in (*AXES[:-1], "machine", "mode")}
    params |= {f"args.{k}": v for k, v in json.loads(row.args or "{}").items()}
    _record(client, run_id, params, {k: row[k] for k in vars(row) if k not in _NOT_METRICS})
    client.set_terminated(
        run_id,
        "FINISHED" if row.status in (Status.OK, Status.SKIPPED, Status.UNSUPPORTED) else "FAILED",
    )


def _log_cases(client: Any, experiment: str, parent: str, run: Run, view: View) -> None:
    children = store.search(client, experiment, f"tags.`mlflow.parentRunId` = '{parent}'")
    earlier = {child.data.tags.get("gradclock.case"): child.info for child in children}
    axes = ["method", *(axis for axis in view.axes if axis not in ("method", "quantity"))]
    for row, shown in zip(run.rows, view.rows, strict=True):
        child = earlier.get(str(row.case))
        if not child or (
            child.status in ("RUNNING", "KILLED") and child.lifecycle_stage == "active"
        ):
            _log_case(client, experiment, parent, row, label(shown, axes), child and child.run_id)


def _log_figures(client: Any, run_id: str, run: Run, page: Page) -> None:
    from mlflow.entities import Metric

    view, meta, now = page.view, run.meta, int(time.time() * 1000)
    shared = {a: values[0] for a in AXES[:-1] if len(values := view.values(a, asked=True)) == 1}
    machine = {"machine": meta["machine"]["id"], **meta["machine"]["versions"]}
    _record(client, run_id, shared | meta.get("settings", {}) | machine, page.answer.metrics)
    points = [
        Metric(key, value, now, size)
        for key, line in _curves(view).items()
        for size, value in line.items()
    ]
    client.log_batch(run_id, points)
    if page.columns and not any(f.path == "cases.json" for f in client.list_artifacts(run_id)):
        table = {column.title: [cell.text for cell in column.cells] for column in page.columns}
        client.log_table(run_id, table, "cases.json")
    with tempfile.TemporaryDirectory() as folder:
        files.save(run, Path(folder))
        client.log_artifacts(run_id, folder)


def _new_parent(client: Any, experiment: str, run: Run) -> Any:
    meta = run.meta
    tags = {"gradclock.id": meta["id"], "command": meta["command"][:4000]}
    if git := meta["git"]:
        tags["mlflow.source.git.commit"] = git["commit"]
    name = f"{meta['name']} job {meta['job']}" if "sweep" in meta else meta["name"]
    return client.create_run(experiment, tags=tags, run_name=name[-200:])


def _log_job(client: Any, experiment: Any, run: Run, rendered: Page | None) -> None:
    number, own = experiment.experiment_id, Page(View([run]))
    parent = next(store.search(client, number, f"tags.`gradclock.id` = '{run.meta['id']}'"), None)
    if parent is None and _LOGGED + run.meta["id"] in experiment.tags:
        return
    if parent is None and experiment.lifecycle_stage == "deleted":
        store.reopen(client, number)
    parent = parent or _new_parent(client, number, run)
    if parent.info.lifecycle_stage == "deleted":
        return
    _close_stale(client, number)
    run_id = parent.info.run_id
    if is_new := parent.info.status != "FINISHED":
        client.set_terminated(run_id, "KILLED")  # and so it stays, if this process is
        _log_cases(client, number, run_id, run, own.view)
        _log_figures(client, run_id, run, own)
    if rendered:
        client.log_text(run_id, rendered.alone, "report.html")
        for figure in rendered.figures:
            client.log_text(run_id, figure["files"]["svg"].decode(), f"{figure['name']}.svg")
    if is_new or rendered:
        text = front.note(rendered or own, number, run_id, figures=bool(rendered))
        if parent.data.tags.get(front.NOTE) in (None, front.note(own, number, run_id, False)):
            client.set_tag(run_id, front.NOTE, text)
        front.show(client, experiment, own, run_id, text, list(_curves(own.view)))
    if is_new:
        client.set_terminated(run_id, "FINISHED")
        client.set_experiment_tag(number, _LOGGED + run.meta["id"], run_id)


def _close_stale(client: Any, experiment: str) -> None:
    for run in list(store.search(client, experiment, "attributes.status = 'RUNNING'")):
        ours = run.data.tags.keys() & {"gradclock.id", "gradclock.case"}
        if (
            ours
            and run.info.lifecycle_stage == "active"
            and run.info.start_time / 1000 < time.time() - _STALE_S
        ):
            client.set_terminated(run.info.run_id, "KILLED")


def _root(error: BaseException) -> BaseException:
    """MLflow's own message buries the cause, such as a refused connection."""
    cause = error.__cause__ or error.__context__
    return _root(cause) if cause else error


def log(runs: Sequence[Run], say: locks.Say, pages: Mapping[str, Page]) -> None:
    """Log each finished run that the store lacks, and attach its page, by run id.

    A store that fails costs a warning, and never a result.
    """
    uri = os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
    if time.monotonic() < _failed_at.get(uri, -60) + 60 and any(
        "sweep" in run.meta for run in runs
    ):
        return
    try:
        with store.environment(), store.opened(uri, say) as (client, folder):
            for run in (run for run in runs if run.meta["complete"]):
                experiment = store.experiment(client, run.meta["name"], folder)
                _log_job(client, experiment, run, pages.get(run.meta["id"]))
    except Exception as error:
        _failed_at[uri] = time.monotonic()
        where = re.sub(r"//[^/]*@", "//", uri)
        say(
            f"Warning: MLflow at {where} failed ({summary(_root(error), 100)}). The result files "
            "are whole, and `gradclock report` on their folder logs them later."
        )
