"""Publishes `results/` and its Markdown report as reports/reference/<machine>/."""

import json
import shutil
from pathlib import Path

from gradclock.report import site
from gradclock.results import files

machine = json.loads(Path("results/machine.json").read_text())["id"]
folder = Path("reports/reference", machine.rpartition("-")[0])
shutil.rmtree(folder, ignore_errors=True)
shutil.copytree("results", folder / "results")
site.write(files.load(folder / "results"), folder)
for path in [*folder.glob("*.html"), *folder.glob(".*")]:
    path.unlink()
print(f"Wrote {folder}")
