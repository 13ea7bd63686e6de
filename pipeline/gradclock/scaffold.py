"""`gradclock init`: a small Hydra, DVC and MLflow project around a user's model."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from gradclock.config import catalogue
from gradclock.errors import BadInput
from gradclock.results import files

_NEXT = """\
  dvc repro                       # measures, and writes reports/local/index.html
  git add . && git commit         # the set-up, dvc.lock and summary/; the rest is ignored
  dvc exp run -S batch_size=64    # an experiment, for dvc exp show and dvc plots diff
  mlflow ui"""
_TEMPLATE = Path(__file__).with_name("template")


def _contents(folder: Path, factory: str) -> dict[Path, str | bytes]:
    target, code = "model.py:build", ["model.py"]
    if factory:
        source = catalogue.workload("workload", factory).source
        if source.argv is not None:
            raise BadInput(
                f"{factory!r} names no factory. Write model.py:build or package.module:build."
            )
        is_file = source.location.endswith(".py")
        location = (
            os.path.relpath(source.location, folder.resolve()) if is_file else source.location
        )
        target, code = f"{location}:{source.attribute}", [location] * is_file
    contents: dict[Path, str | bytes] = {}
    for path in sorted(_TEMPLATE.rglob("*.in")):
        name = path.relative_to(_TEMPLATE).with_suffix("").as_posix().replace("dot-", ".")
        text = path.read_text().replace("@TARGET@", json.dumps(target, ensure_ascii=False))
        text = text.replace(
            "@DEPS@", json.dumps(["machine.json", "conf", *code], ensure_ascii=False)
        )
        if name != "model.py" or not factory:
            contents[folder / name] = text
    return contents


def create(folder: Path, factory: str = "") -> str:
    """Write the project, and return what to do next."""
    files.require_writable(folder)
    contents = _contents(folder, factory)
    if not factory and (folder / "model.py").exists():
        raise BadInput(
            f"{folder} has a model.py. To use it, name its factory too: {folder}/model.py:build"
        )
    if taken := [path for path in contents if path.exists()]:
        raise BadInput(f"{taken[0]} exists, and init replaces nothing. Choose a new folder.")
    if shutil.which("git") is None:
        raise BadInput("DVC needs git, which is not installed. Install it, and run init again.")
    files.write_files(contents)
    inside = subprocess.run(["git", "rev-parse"], cwd=folder, capture_output=True).returncode == 0
    ignored = (
        inside and not subprocess.run(["git", "check-ignore", "-q", "."], cwd=folder).returncode
    )
    if ignored or not inside:
        subprocess.run(["git", "init", "-q"], cwd=folder, check=True, capture_output=True)
    edit = "" if factory else "Put your model in model.py. "
    return f"Made {folder}. {edit}Then:\n  cd {shlex.quote(str(folder))}\n{_NEXT}"
