"""A job's configuration, checked once and turned into plain records."""

import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from gradclock import plugins
from gradclock.config import catalogue, compose, folders, values
from gradclock.core.cases import AXES, LAYOUTS, PRECISIONS, Sampling
from gradclock.errors import BadInput, unknown
from gradclock.host import usable_cores

MOST_CASES = 10_000
_STUDY_KEYS = ("name", "question", "grids", "compare_by", "phases", "explain")


@dataclass(frozen=True)
class Grid:
    """Every combination of these values. An empty axis takes a default that the plan knows."""

    workload: tuple[catalogue.Listed, ...]
    quantity: tuple[str, ...]
    method: tuple[str, ...]
    device: tuple[str, ...]
    batch_size: tuple[int, ...]
    layout: tuple[str, ...]
    precision: tuple[str, ...]
    threads: tuple[int, ...]
    args: tuple[str, ...]
    only_on: tuple[str, ...]  # a study's grid may be for some devices alone

    def axes(self) -> dict[str, tuple[object, ...]]:
        return {axis: values for axis, values in vars(self).items() if axis in AXES}

    def fewest_cases(self) -> int:
        return math.prod(max(1, len(values)) for values in self.axes().values())


@dataclass(frozen=True)
class Settings:
    study: str
    question: str
    name: str
    grids: tuple[Grid, ...]
    compare_by: tuple[str, ...]
    explain: str
    sampling: Sampling
    seed: int
    max_slowdown: float
    budget: float
    tracking: bool
    report: bool
    of_quantities: dict[str, object]
    config: dict[str, Any]
    revisions: tuple[str, ...] = ()
    debug: bool = False


def refuse_large(cases: int) -> None:
    if cases > MOST_CASES:
        raise BadInput(
            f"This grid has at least {cases:,} cases, and the limit is {MOST_CASES:,}. "
            "Shorten a list, or split it into several runs."
        )


def _argument_sets(args: Any) -> tuple[str, ...]:
    """A list is an axis like any other; a list within a list is passed whole."""
    if not isinstance(args, Mapping):
        raise BadInput(f"args={args} cannot be used. Write +args.NAME=VALUE.")
    if "batch_size" in args:
        raise BadInput("args.batch_size cannot be set. Write batch_size= instead.")
    options = [value if isinstance(value, list) and value else [value] for value in args.values()]
    refuse_large(math.prod(map(len, options)))
    try:
        texts = [
            json.dumps(dict(zip(args, c, strict=True)), ensure_ascii=False)
            for c in product(*options)
        ]
    except TypeError as error:
        raise BadInput(f"args: {error}. Pass it with functools.partial instead.") from None
    return tuple(dict.fromkeys(texts)) if args else ("",)


def _grid(axes: Mapping[str, Any], only_on: Any, argv: tuple[str, ...] = ()) -> Grid:
    def axis(name: str, read: Any, default: tuple[Any, ...] = ()) -> tuple[Any, ...]:
        return default if axes.get(name) is None else values.each(name, axes[name], read)

    if axes.get("workload") is None:
        raise BadInput(
            "Nothing to run. Name your model as in model.py:build, or set workload= or study=."
        )
    workloads = axis("workload", partial(catalogue.workload, argv=argv))
    if argv and any(listed.source.argv is None for listed in workloads):
        raise BadInput(
            f"What follows -- is for a script, and {workloads[0].source} is a factory. Give it "
            "+args.NAME=VALUE instead."
        )
    return Grid(
        workload=workloads,
        quantity=axis("quantity", values.quantity),
        method=axis("method", lambda _, name: str(name)),
        device=axis("device", values.device, ("cpu",)),
        batch_size=axis("batch_size", values.whole),
        layout=axis("layout", values.choice(LAYOUTS), ("as_built",)),
        precision=axis("precision", values.choice(PRECISIONS), ("as_built",)),
        threads=axis("threads", lambda s, v: values.whole(s, v, most=1024), (usable_cores(),)),
        args=_argument_sets(axes.get("args") or {}),
        only_on=values.each("device", only_on, values.device) if only_on else (),
    )


def _study_grids(config: Mapping[str, Any], given: Mapping[str, Any]) -> list[Grid]:
    """A grid's key named after the size changes it, or with null drops it."""
    study, size = config["study"], config["size"]["name"]
    for key in study.keys() - set(_STUDY_KEYS):
        raise unknown("key of a study", key, _STUDY_KEYS)
    listed = study.get("grids")
    if not isinstance(listed, list) or not all(isinstance(grid, dict) for grid in listed):
        raise BadInput("A study needs `grids:`, a list whose items each set some axes.")
    grids = []
    allowed = [*AXES, *folders.files_of("size")]
    for grid in listed:
        if size in grid and grid[size] is None:
            continue
        axes = grid | grid.get(size, {})
        for key in axes.keys() - set(allowed):
            raise unknown("key of a study's grid", key, allowed)
        args = {**axes.get("args", {}), **given.get("args", {})}
        grids.append(_grid({**axes, "device": "all", **given, "args": args}, axes.get("device")))
    if not grids:
        raise BadInput(f"The study has no grid for size={size}. Choose another size.")
    return grids


def read(config: Mapping[str, Any]) -> Settings:
    study = config.get("study") or {}
    given = {axis: config[axis] for axis in AXES if config[axis] is not None}
    argv = config["argv"]
    argv = tuple(shlex.split(argv) if isinstance(argv, str) else map(str, argv))
    grids = _study_grids(config, given) if study else [_grid(given, None, argv)]
    refuse_large(sum(grid.fewest_cases() for grid in grids))
    label = grids[0].workload[0].source.label
    by = study.get("compare_by", ["workload", "batch_size"])
    theirs = sorted(plugins.settings().difference(compose.own_settings()))
    return Settings(
        study=str(study.get("name", "")),
        question=str(study.get("question", "")),
        name=str(config["name"] or study.get("name") or label.rpartition(":")[0] or label),
        grids=tuple(grids),
        compare_by=tuple(
            values.choice(("workload", "batch_size", "device", "args"))("compare_by", a) for a in by
        ),
        explain=study.get("explain", ""),
        sampling=Sampling(
            seconds=values.duration("seconds", config["seconds"]),
            workers=values.whole("workers", config["workers"], least=5, most=50),
            timeout=values.duration("timeout", config["timeout"]),
            compile_timeout=values.duration("compile_timeout", config["compile_timeout"]),
            phases=values.switch("phases", config["phases"]) or bool(study.get("phases")),
        ),
        seed=values.whole("seed", config["seed"], least=0),
        max_slowdown=values.fraction("max_slowdown", config["max_slowdown"]),
        budget=values.duration("budget", config["budget"]),
        tracking=values.switch("tracking", config["tracking"]),
        report=values.switch("report", config["report"]),
        of_quantities={k: config[k] for k in theirs if config.get(k) is not None},
        revisions=values.revisions(config.get("rev")),
        debug=values.switch("debug", config.get("debug", False)),
        config=json.loads(json.dumps(config, default=str)),
    )
