"""What each command does. Each returns its exit status."""

import json
import re
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from gradclock.commands.arguments import Arguments
from gradclock.commands.calibration import describe_check, run_check
from gradclock.commands.dispatch import execute
from gradclock.errors import BadInput, unknown
from gradclock.report import for_dvc, site, terminal
from gradclock.report.view import View
from gradclock.results import files
from gradclock.results.journal import journal_folder
from gradclock.results.records import DEBUG, Run
from gradclock.runner.jobs import provenance
from gradclock.runner.jobs.job import command_line, found_something
from gradclock.runner.progress import say
from gradclock.runner.workers.processes import zygote
from gradclock.sweeps import scaffold, tracking
from gradclock.sweeps.config import compose, params, settings, values
from gradclock.sweeps.config.plan import Planner
from gradclock.sweeps.multirun import run_sweep

_INIT_AXES = "batch_size", "device", "ranks", "args"


def _direct(arguments: Arguments) -> dict[str, Any]:
    if arguments.paths and any(
        text.lstrip("+").startswith("workload=") for text in arguments.overrides
    ):
        raise BadInput(f"Both {arguments.paths[0]} and workload= name a workload. Keep one.")
    direct: dict[str, Any] = {"workload": arguments.paths} if arguments.paths else {}
    direct |= arguments.direct
    if "dvc" in direct:
        raise BadInput("dvc= is for `gradclock report`. Leave it out.")
    from_file = params.settings(direct.pop("params")) if "params" in direct else {}
    typed = {re.split(r"[.=]", text.lstrip("+~"))[0] for text in arguments.overrides}
    return {name: value for name, value in from_file.items() if name not in typed} | direct


def _jobs(arguments: Arguments) -> list[list[str]]:
    return compose.expand(arguments.overrides, arguments.multirun, arguments.words[0] == "run")


def _configured(arguments: Arguments, overrides: list[str]) -> tuple[dict[str, Any], Path]:
    composed = compose.compose(overrides)
    config = compose.job_values(composed) | _direct(arguments)
    return config, Path(str(config["out"] or composed.hydra.run.dir)).expanduser()


def _one_job(kind: str, arguments: Arguments) -> Run:
    config, out = _configured(arguments, *_jobs(arguments))
    try:
        run = execute(kind, settings.read(config), command_line(*arguments.words), out)
    except KeyboardInterrupt:
        if journal_folder(out).exists():
            raise KeyboardInterrupt(out) from None
        raise
    terminal.show([run], None if run.meta["kind"] == DEBUG else out)
    return run


def show_config(arguments: Arguments) -> int:
    """Each job's settings, as a YAML document."""
    configs = (_configured(arguments, overrides)[0] for overrides in _jobs(arguments))
    print("---\n".join(map(OmegaConf.to_yaml, configs)), end="")
    return 0


def run(arguments: Arguments) -> int:
    if not arguments.multirun:
        return 0 if found_something([_one_job("run", arguments)]) else 1
    runs, out = run_sweep(arguments.overrides, _direct(arguments), command_line(*arguments.words))
    if runs:
        terminal.show(runs, out)
    return 0 if found_something(runs) else 1


def explain(arguments: Arguments) -> int:
    run = _one_job("explain", arguments)
    return 0 if run.explanation is not None or found_something([run]) else 1


def tune(arguments: Arguments) -> int:
    run = _one_job("tune", arguments)
    explained = run.explanation
    assert explained is not None
    is_undecided = "budget_needed" in explained and not explained["combined_speedup"]
    return 3 if is_undecided else 0


def compare(arguments: Arguments) -> int:
    run = _one_job("compare", arguments)
    if run.meta.get("unchecked"):
        return 3
    return 0 if run.meta.get("passed", found_something([run])) else 1


def check(arguments: Arguments) -> int:
    if arguments.paths:
        raise BadInput(
            f"check times work of its own, and takes no {arguments.paths[0]}. Leave it out."
        )
    config, _ = _configured(arguments, *_jobs(arguments))
    run = run_check(config, command_line(*arguments.words))
    print(describe_check(run))
    return 0 if all(row.ok for row in run.rows) else 1


def _only(arguments: Arguments, *allowed: str) -> dict[str, str]:
    given = dict(text.split("=", 1) for text in arguments.overrides) | arguments.direct
    for key in given.keys() - set(allowed):
        raise unknown(f"setting for {arguments.words[0]}:", key, allowed)
    return given


def report(arguments: Arguments) -> int:
    given = _only(arguments, "out", "tracking", "params", "dvc")
    track = values.switch("tracking", given.get("tracking", "on"))
    if not arguments.paths:
        raise BadInput(
            "report needs result folders, as in: gradclock report results/a out=reports/a"
        )
    paths = [Path(path).expanduser() for path in arguments.paths]
    if "params" in given:  # a study that was removed has left its folder behind
        paths = [path / study for path in paths for study in params.studies(given["params"])]
    runs = {run.meta["id"]: run for path in paths for run in files.load(path)}
    out = Path(given.get("out") or "reports/local").expanduser()
    pages = site.write(list(runs.values()), out)
    if "dvc" in given:
        for_dvc.write(View.of(runs.values()), Path(given["dvc"]).expanduser())
    if track:
        tracking.log(list(runs.values()), say, pages)
    print(f"Wrote {out / 'index.html'}")
    return 0


def init(arguments: Arguments) -> int:
    if not 1 <= len(arguments.paths) <= 2:
        raise BadInput("init needs a folder, as in: gradclock init my-benchmarks [model.py:build]")
    typed = {re.split(r"[.=]", text.lstrip("+"))[0] for text in arguments.overrides}
    for key in (typed | arguments.direct.keys()) - {*_INIT_AXES, "argv"}:
        raise unknown("setting for init:", key, _INIT_AXES)
    config = compose.job_values(compose.compose(*_jobs(arguments))) if typed else {}
    folder, name = Path(arguments.paths[0]).expanduser(), "".join(arguments.paths[1:])
    axes = {axis: config[axis] for axis in _INIT_AXES if axis in typed}
    print(scaffold.create(folder, name, arguments.direct.get("argv", []), axes))
    return 0


def _keys(path: Path) -> set[str]:
    try:
        return set(json.loads(path.read_bytes()).keys())
    except (OSError, ValueError, AttributeError):
        return set()


def machine(arguments: Arguments) -> int:
    out = (given := _only(arguments, "out", "params")).get("out")
    if "params" in given:  # this stage always runs, and before any result is deleted
        params.studies(given["params"])
    with zygote() as parent:
        text = files.to_json(
            {**Planner(parent).inventory.machine, "libraries": provenance.libraries()}
        )
    if not out:
        print(text, end="")
        return 0
    files.require_writable(Path(out).parent)
    if Path(out).exists() and _keys(Path(out)) != json.loads(text).keys():
        raise BadInput(f"out={out} exists, and gradclock did not write it. Choose another file.")
    files.write_files({Path(out): text})
    return 0
