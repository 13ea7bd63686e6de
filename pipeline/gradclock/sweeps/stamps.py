"""A file for each study that changes when the profiler does, if that study uses the profiler.

DVC gives all studies the same dependencies, so `dvc.yaml` lists this file among them.
"""

import sys
from pathlib import Path

from gradclock.errors import BadInput
from gradclock.results import files
from gradclock.runner.code import digests
from gradclock.sweeps.config import folders, params

_PROFILER = Path(__file__).parents[1] / "profiler"


def write(params_file: str, folder: Path) -> None:
    """For each of the file's `studies`."""
    code = list(digests(map(str, _PROFILER.rglob("*.py"))).values())
    stamps: dict[Path, str | bytes] = {}
    for name in params.studies(params_file):
        path = folders.files_of("study").get(name)
        explains = path and "explain" in folders.read(path)
        stamps[folder / f"{name}.json"] = files.to_json(code if explains else [])
    files.write_files(stamps)


if __name__ == "__main__":
    try:
        write(sys.argv[1], Path(sys.argv[2]))
    except BadInput as error:
        sys.exit(str(error))
