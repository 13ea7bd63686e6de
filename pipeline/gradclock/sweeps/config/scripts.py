"""The cases of a script: one for each combination of the values that its placeholders take."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from gradclock.errors import BadInput
from gradclock.methods.catalogue import MethodSpec
from gradclock.results.axes import SCRIPT, Case
from gradclock.runner import placeholders
from gradclock.runner.cases import PlannedCase, Target
from gradclock.runner.code import digests, module_files, with_imports
from gradclock.runner.plan import Grid

_FACTORY_AXES = "quantity", "method", "layout", "precision", "threads"


def code_of(target: Target) -> dict[str, str]:
    """The script's file and those that it imports, with their digests."""
    location, is_file = target.location, target.is_file
    folders = [Path(location).parent if is_file else Path(target.folder).absolute()]
    return digests(
        with_imports([location] if is_file else module_files(location, folders), folders)
    )


def _flag(axis: str) -> str:
    return f"--{axis.removeprefix('args.').replace('_', '-')} {{{axis}}}"


def require_placeholders(grid: Grid, target: Target) -> None:
    """Refuse an axis that would not reach the script, and a placeholder that has no value."""
    for axis in (axis for axis in _FACTORY_AXES if axis in grid.given):
        raise BadInput(
            f"{axis}= is for a factory. A script takes its own arguments, after --, as in: "
            f"{target.label} '+args.NAME=[a,b]' -- --its-flag {{args.NAME}}"
        )
    given = {f"args.{name}" for name in json.loads(grid.args[0] or "{}")}
    given |= grid.given & {"batch_size", "device"}
    named = placeholders.named_in(target.argv)
    for axis in sorted(given - named):
        raise BadInput(
            f"{axis}= would not reach {target.label}, as its arguments have no {{{axis}}}. Put "
            f"that where the script takes the value, as in: {target.label} -- {_flag(axis)}"
        )
    for axis in sorted(named - given - {"device"}):
        setting = axis if axis == "batch_size" else f"+{axis}"
        raise BadInput(
            f"{{{axis}}} in the arguments of {target.label} has no value. Give it one or several, "
            f"before the --, as in '{setting}=[2,4]'."
        )


def cases_of(
    grid: Grid, target: Target, devices: Sequence[str], seed: int
) -> Iterator[PlannedCase]:
    """Without `{device}`, the script picks its own, and its row will say which."""
    require_placeholders(grid, target)
    devices = devices if "device" in placeholders.named_in(target.argv) else ["cpu"]
    target, sizes = replace(target, is_launched=bool(grid.ranks)), grid.batch_size or [1]
    for device, ranks, size, args in product(devices, grid.ranks or [1], sizes, grid.args):
        case = Case(target.label, "step", SCRIPT, device, size, ranks=ranks, args=args)
        yield PlannedCase(0, case, target, MethodSpec(SCRIPT), seed=seed)
