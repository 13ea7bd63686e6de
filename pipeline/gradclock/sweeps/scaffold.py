"""`gradclock init`: a small Hydra, DVC and MLflow project around a user's model."""

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from gradclock.errors import BadInput
from gradclock.results import files
from gradclock.runner import placeholders
from gradclock.sweeps.config import catalogue, scripts, settings

_NEXT = """\
  dvc repro                       # measures, and writes reports/local/index.html
  git add . && git commit         # the set-up, dvc.lock and summary/; the rest is ignored
  dvc exp run -S batch_size=64    # an experiment, for dvc exp show and dvc plots diff
  mlflow ui"""
_BATCH_SIZES = [16, 32, 64]  # for a script that was given none
_TEMPLATE = Path(__file__).with_name("template")


def _script_study(folder: Path, script: str, argv: Sequence[str], axes: dict[str, Any]) -> str:
    """It runs where `init` did, so that its relative paths still hold."""
    if "batch_size" in placeholders.named_in(argv):
        axes = {"batch_size": _BATCH_SIZES} | axes
    grid = {"workload": script, "argv": [word.replace("${", r"\${") for word in argv], **axes}
    checked = settings.grid(grid, None, "cpu")
    scripts.require_placeholders(checked, checked.workload[0].target)
    here = os.path.relpath(Path.cwd(), folder.resolve())
    question = f"Which values make {script} fastest?"
    study = {"name": "my_model", "question": question, "grids": [{"cwd": here, **grid}]}
    return yaml.safe_dump(study, sort_keys=False, allow_unicode=True, default_flow_style=None)


def _contents(
    folder: Path, name: str, argv: Sequence[str], axes: dict[str, Any]
) -> dict[Path, str | bytes]:
    """`name` is a factory's or a script's. Without one, the project gets a model to replace."""
    factory, code, study = "model.py:build", ["model.py"], None
    target = catalogue.workload("workload", name).target if name else None
    if target and target.is_script:
        study = _script_study(folder, name, argv, axes)
        code = [os.path.relpath(file, folder.resolve()) for file in scripts.code_of(target)]
    elif argv or axes:
        raise BadInput("init takes settings and arguments only for a script. Leave them out.")
    elif target and target.location.endswith(".py"):
        code = [os.path.relpath(target.location, folder.resolve())]
        factory = f"{code[0]}:{target.attribute}"
    elif target:
        factory, code = f"{target.location}:{target.attribute}", []
    contents: dict[Path, str | bytes] = {}
    for path in sorted(_TEMPLATE.rglob("*.in")):
        file = path.relative_to(_TEMPLATE).with_suffix("").as_posix().replace("dot-", ".")
        text = path.read_text().replace("@TARGET@", json.dumps(factory, ensure_ascii=False))
        deps = json.dumps(["machine.json", "conf", *code], ensure_ascii=False)
        if file != "model.py" or not name:
            contents[folder / file] = text.replace("@DEPS@", deps)
    return contents | ({folder / "conf/study/my_model.yaml": study} if study else {})


def create(folder: Path, name: str, argv: Sequence[str], axes: dict[str, Any]) -> str:
    """Write the project, and return what to do next. `argv` and `axes` are for a script."""
    files.require_writable(folder)
    contents = _contents(folder, name, argv, axes)
    if not name and (folder / "model.py").exists():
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
    edit = "" if name else "Put your model in model.py. "
    return f"Made {folder}. {edit}Then:\n  cd {shlex.quote(str(folder))}\n{_NEXT}"
