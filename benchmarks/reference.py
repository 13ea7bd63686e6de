"""Publishes `results/`, or the archive of `make gpu`, as reports/reference/<machine>/."""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from gradclock import BadInput
from gradclock.report import site
from gradclock.results import files


def publish(results: Path) -> None:
    if not all(run.meta["complete"] for run in files.load(results)):
        sys.exit("A study is unfinished. Run `make gpu` or `make repro` again.")
    machine = json.loads((results / "machine.json").read_text())["id"]
    folder = Path("reports/reference", machine.rpartition("-")[0])
    shutil.rmtree(folder, ignore_errors=True)
    stamps = shutil.ignore_patterns("profiler")  # only DVC reads them
    shutil.copytree(results, folder / "results", ignore=stamps)
    site.write(files.load(folder / "results"), folder)
    for path in [*folder.glob("*.html"), *folder.glob(".*")]:
        path.unlink()
    print(f"Wrote {folder}")


def take_in(archive: str) -> None:
    if not hasattr(tarfile, "data_filter"):
        raise BadInput(
            f"Python {sys.version.split()[0]} cannot unpack an archive safely. Use 3.11.4 or later."
        )
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive) as packed:
        packed.extractall(scratch, filter="data")
        publish(Path(scratch, "results"))
        if (benchmarks := Path(scratch, "benchmarks")).exists():
            shutil.copytree(benchmarks, "outputs/benchmarks", dirs_exist_ok=True)
            print("`make publish` now puts its benchmarks in the docs.")


if __name__ == "__main__":
    try:
        take_in(sys.argv[1]) if sys.argv[1:] else publish(Path("results"))
    except (BadInput, OSError, tarfile.TarError) as error:
        sys.exit(f"Nothing was published. {error}")
