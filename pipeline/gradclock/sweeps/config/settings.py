"""A job's configuration, checked once and turned into plain records."""

import json
import math
import shlex
from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

from gradclock import plugins
from gradclock.errors import BadInput, unknown
from gradclock.host import usable_cores
from gradclock.results.axes import AXES, LAYOUTS, PRECISIONS
from gradclock.runner.cases import Sampling
from gradclock.runner.plan import Grid, Settings
from gradclock.sweeps.config import catalogue, compose, folders, values

MOST_CASES, MOST_RANKS = 10_000, 64
_STUDY_KEYS = ("name", "question", "grids", "compare_by", "phases", "explain")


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


def _words(argv: Any) -> tuple[str, ...]:
    return tuple(shlex.split(argv) if isinstance(argv, str) else map(str, argv or ()))


def grid(axes: Mapping[str, Any], only_on: Any, device: str) -> Grid:
    """`axes` may also have a script's `argv` and `cwd`. `device` is that axis's default."""

    def axis(name: str, read: Any, default: tuple[Any, ...] = ()) -> tuple[Any, ...]:
        return default if axes.get(name) is None else values.each(name, axes[name], read)

    if axes.get("workload") is None:
        raise BadInput(
            "Nothing to run. Name your model as in model.py:build, or set workload= or study=."
        )
    argv, folder = _words(axes.get("argv")), str(axes.get("cwd") or "")
    workloads = axis("workload", partial(catalogue.workload, argv=argv, folder=folder))
    for target in (w.target for w in workloads if not (w.target.is_script or w.target.is_trace)):
        if argv:
            raise BadInput(
                f"What follows -- is for a script, and {target} is a factory. Give it "
                "+args.NAME=VALUE instead."
            )
        if axes.get("ranks") is not None:
            raise BadInput(f"ranks= is for a script, and {target} is a factory. Leave it out.")
    return Grid(
        workload=workloads,
        quantity=axis("quantity", values.quantity),
        method=axis("method", lambda _, name: str(name)),
        device=axis("device", values.device, (device,)),
        batch_size=axis("batch_size", values.batch_size),
        layout=axis("layout", values.choice(LAYOUTS), ("as_built",)),
        precision=axis("precision", values.choice(PRECISIONS), ("as_built",)),
        threads=axis("threads", lambda s, v: values.whole(s, v, most=1024), (usable_cores(),)),
        ranks=axis("ranks", lambda s, v: values.whole(s, v, most=MOST_RANKS)),
        args=_argument_sets(axes.get("args") or {}),
        given=frozenset(axis for axis in AXES if axes.get(axis) not in (None, {})),
        only_on=values.each("device", only_on, values.device) if only_on else (),
    )


def _study_grids(config: Mapping[str, Any], given: Mapping[str, Any]) -> list[Grid]:
    """A grid's key named after the size changes it, or with null drops it."""
    study, size = config["study"], config["size"]["name"]
    for key in study.keys() - set(_STUDY_KEYS):
        raise unknown("key of a study", key, _STUDY_KEYS)
    listed = study.get("grids")
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise BadInput("A study needs `grids:`, a list whose items each set some axes.")
    grids = []
    allowed = [*AXES, "argv", "cwd", *folders.files_of("size")]
    for item in listed:
        if size in item and item[size] is None:
            continue
        axes = item | item.get(size, {})
        for key in axes.keys() - set(allowed):
            raise unknown("key of a study's grid", key, allowed)
        args = {**axes.get("args", {}), **given.get("args", {})}
        grids.append(
            grid({**axes, "device": None, **given, "args": args}, axes.get("device"), "all")
        )
    if not grids:
        raise BadInput(f"The study has no grid for size={size}. Choose another size.")
    return grids


def read(config: Mapping[str, Any]) -> Settings:
    study = config.get("study") or {}
    given = {axis: config[axis] for axis in AXES if config.get(axis) is not None}
    given |= {"argv": config["argv"]} if config["argv"] else {}
    grids = _study_grids(config, given) if study else [grid(given, None, "cpu")]
    refuse_large(sum(each.fewest_cases() for each in grids))
    target = grids[0].workload[0].target
    label = target.label
    by = study.get("compare_by", ["workload"] if target.is_script else ["workload", "batch_size"])
    theirs = sorted(plugins.settings().difference(compose.own_settings()))

    def optional(name: str, read: Any) -> Any:
        return None if config.get(name) is None else read(name, config[name])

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
            budget=values.duration("budget", config["budget"]),
        ),
        seed=values.whole("seed", config["seed"], least=0),
        max_slowdown=values.fraction("max_slowdown", config["max_slowdown"]),
        max_memory=optional("max_memory", values.fraction),
        memory=optional("memory", values.size) or 0,
        tracking=values.switch("tracking", config["tracking"]),
        report=values.switch("report", config["report"]),
        of_quantities={k: config[k] for k in theirs if config.get(k) is not None},
        revisions=values.revisions(config.get("rev")),
        debug=values.switch("debug", config.get("debug", False)),
        config=json.loads(json.dumps(config, default=str)),
    )
