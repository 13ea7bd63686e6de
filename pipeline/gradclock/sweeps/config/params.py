"""`params=params.yaml`: the values that `dvc exp run -S` sets."""

from pathlib import Path
from typing import Any

from gradclock.errors import BadInput, unknown
from gradclock.results.axes import AXES
from gradclock.sweeps.config import folders

SETTINGS = (*AXES, "max_norm", "seconds", "workers", "seed")  # `dvc.yaml` lists the same
_FOR_DVC = "size", "studies"


def _read(name: str) -> dict[str, Any]:
    if not Path(name).is_file():
        raise BadInput(f"params={name}: there is no such file. Check the path.")
    content = folders.plain(folders.read(Path(name)))
    for key in content.keys() - {*SETTINGS, *_FOR_DVC}:  # it would label a run that it left alone
        raise BadInput(f"{name}: {unknown('key', key, (*SETTINGS, *_FOR_DVC))}")
    return content


def settings(name: str) -> dict[str, Any]:
    """Those that are set. A null leaves its axis to the study."""
    return {k: v for k, v in _read(name).items() if k in SETTINGS and v not in (None, {})}


def studies(name: str) -> list[str]:
    listed = _read(name).get("studies")
    if not isinstance(listed, list) or not listed:
        raise BadInput(f"{name}: studies={listed} cannot be used. Write a list, as in [a, b].")
    return list(map(str, listed))
