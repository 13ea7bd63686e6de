"""Opening MLflow's store, and finding things in it."""

import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from filelock import FileLock

from gradclock.runner import locks

_QUIET_AND_IMPATIENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@contextmanager
def environment() -> Iterator[None]:
    added = _QUIET_AND_IMPATIENT.keys() - os.environ.keys()
    os.environ.update({name: _QUIET_AND_IMPATIENT[name] for name in added})
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        for name in added:
            del os.environ[name]


def _sqlite(path: Path) -> str:
    return "sqlite:///" + quote(path.as_posix(), safe="/:")


@contextmanager
def opened(uri: str, say: locks.Say) -> Iterator[tuple[Any, Path | None]]:
    """A client, and the folder of an embedded store. MLflow's first migration is not atomic."""
    from mlflow import MlflowClient

    if not uri.startswith("sqlite:///"):
        with locks.logging_to(uri, say):
            yield MlflowClient(uri), None
        return
    database = Path(unquote(uri.removeprefix("sqlite:///"))).resolve()
    with FileLock(f"{database}.lock"):
        if not database.exists():
            with tempfile.TemporaryDirectory(dir=database.parent, prefix=".mlflow-new-") as folder:
                draft = Path(folder, "new.db")
                MlflowClient(_sqlite(draft)).search_experiments()
                draft.replace(database)
        yield MlflowClient(_sqlite(database)), database.parent


def experiment(client: Any, name: str, folder: Path | None) -> Any:
    """It may be one that the user deleted."""
    from mlflow.exceptions import MlflowException

    name = name[-250:]
    if client.get_experiment_by_name(name) is None:
        place = folder and (folder / "mlruns" / re.sub(r"\W", "_", name)[-80:]).as_uri()
        try:
            client.create_experiment(
                name, place, {"mlflow.experimentKind": "custom_model_development"}
            )
        except MlflowException:  # another job may have just made it
            if client.get_experiment_by_name(name) is None:
                raise
    return client.get_experiment_by_name(name)


def reopen(client: Any, experiment: str) -> None:
    """A deleted experiment keeps its name. Restoring it would bring its runs back."""
    client.restore_experiment(experiment)
    for run in list(search(client, experiment, "")):
        if run.info.lifecycle_stage == "active":
            client.delete_run(run.info.run_id)


def search(client: Any, experiment: str, condition: str) -> Iterator[Any]:
    """Deleted runs too."""
    from mlflow.entities import ViewType

    token = None
    while True:
        page = client.search_runs([experiment], condition, ViewType.ALL, page_token=token)
        yield from page
        if not (token := page.token):
            return
