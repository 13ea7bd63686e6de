"""Deciding which cases a job has, which is whose baseline, and which take turns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from gradclock.config import catalogue, values
from gradclock.config.settings import Grid, Settings, refuse_large
from gradclock.errors import BadInput, unknown
from gradclock.measure.code import digests, module_files, with_imports
from gradclock.measure.processes import Zygote, ask_once
from gradclock.results.records import PER_SAMPLE, TRAINING, Case
from gradclock.specs import Comparison, Entry, Method, Probe, Sampling


@dataclass(frozen=True)
class Plan:
    settings: Settings
    comparisons: tuple[Comparison, ...]
    machine: dict[str, Any]
    gpu_ids: list[str]
    probes: dict[str, Probe]  # by workload
    code: dict[str, str]  # the user's files, with their digests

    @property
    def entries(self) -> list[Entry]:
        return [entry for comparison in self.comparisons for entry in comparison.entries]


def _methods_code(locations: set[str]) -> dict[str, str]:
    """Of the methods that a user's `conf/` adds, each located by a file or a module's name."""
    files = {location for location in locations if location.endswith(".py")}
    folders = [Path.cwd(), *(Path(file).parent for file in files)]
    files.update(file for name in locations - files for file in module_files(name, folders))
    return digests(with_imports(files, folders))


class Planner:
    """Plans jobs, trying each factory once however many jobs use it."""

    def __init__(self, zygote: Zygote) -> None:
        self.zygote = zygote
        self.methods = catalogue.methods()
        self._probes: dict[Any, Probe] = {}

    @cached_property
    def hardware(self) -> tuple[dict[str, Any], list[str]]:
        function = "gradclock.measure.devices:describe_machine"
        return ask_once(self.zygote, Sampling(), "The machine cannot be described", function)

    def default_method(self, quantity: str) -> Method:
        return next(method for method in self.methods.values() if quantity in method.quantities)

    def absence(self, device: str) -> str:
        """Why the device cannot be used, or nothing if it can."""
        gpus = len(self.hardware[1])
        if device == "cpu" or int(device.partition(":")[2] or 0) < gpus:
            return ""
        return f"torch finds {gpus or 'no'} CUDA device{'s' * (gpus != 1)} on this machine"

    def present(self) -> list[str]:
        return ["cpu", *(f"cuda:{i}" if i else "cuda" for i in range(len(self.hardware[1])))]

    def require_a_device(self, plans: list[Plan]) -> None:
        devices = {entry.case.device for plan in plans for entry in plan.entries}
        if len(devices) == 1 and (why := self.absence(device := devices.pop())):
            raise BadInput(
                f"device={device} cannot be used: {why}. Choices: {', '.join(self.present())}."
            )

    def _devices(self, grid: Grid) -> list[str]:
        chosen = [d for name in grid.device for d in (self.present() if name == "all" else [name])]
        only = grid.only_on
        return [d for d in dict.fromkeys(chosen) if not only or {d, d[:4], "all"} & set(only)]

    def _probe(
        self, grid: Grid, listed: catalogue.Listed, args: str, quantity: str, settings: Settings
    ) -> Probe:
        size = min(grid.batch_size, default=None)
        trains = {quantity, *grid.quantity} & set(TRAINING)
        kind = quantity if quantity == "input_gradient" else "step" if trains else "gradient"
        key = listed.source, args, kind, size is None
        if key not in self._probes:
            device = next((d for d in self._devices(grid) if not self.absence(d)), "cpu")
            request = "gradclock.measure.probe:probe", listed.source, size, args, kind, device
            label = listed.source.label
            probe = ask_once(self.zygote, settings.sampling, label, *request, settings.seed)
            # A library may import a temporary file, which is gone with its worker.
            lasting = {file: d for file, d in probe.imports.items() if Path(file).exists()}
            self._probes[key] = replace(probe, imports=lasting)
        probe = self._probes[key]
        if not probe.resizable and set(grid.batch_size) - {probe.batch_size}:
            raise BadInput(
                f"batch_size={max(grid.batch_size)} cannot be set: {listed.source.label} has no "
                "batch_size argument. Give it one."
            )
        return probe

    def _available(
        self, listed: catalogue.Listed, probe: Probe, quantity: str
    ) -> dict[str, Method]:
        has_own = quantity in catalogue.OWN_QUANTITIES and listed.quantity in ("", quantity)
        own = probe.own_methods if has_own else ()
        found = {
            name: method
            for name, method in self.methods.items()
            if quantity in method.quantities and (method.target or method.base in own)
        }
        if clash := found.keys() & own:
            raise BadInput(
                f"{listed.source.label}: {clash.pop()!r} is a shipped method. Rename yours."
            )
        return found | {name: Method(name, name, quantities=(quantity,)) for name in own}

    def _chosen(self, grid: Grid, available: dict[str, Method], device: str) -> list[Method]:
        asked = [name if name in available else values.spelling(name) for name in grid.method]
        named = [available[name] for name in asked if name in available]
        if asked and "all" not in asked:
            return named
        usual = [m for m in available.values() if m.listed and not (m.graph and device == "cpu")]
        if not asked:
            return [m for m in usual if not m.compile and (not m.requires or find_spec(m.requires))]
        return named + [method for method in usual if method not in named]

    def _grid_entries(self, grid: Grid, settings: Settings, found: "_Found") -> Iterator[Entry]:
        if not self._devices(grid):
            found.methods.update(map(values.spelling, grid.method))
            return
        for listed in grid.workload:
            quantities = grid.quantity or [listed.quantity or "gradient"]
            for quantity, args in product(quantities, grid.args):
                probe = self._probe(grid, listed, args, quantity, settings)
                available = self._available(listed, probe, quantity)
                found.probes.append((listed.source.label, probe))
                found.methods.update(available)
                found.quantities.add(quantity)
                case = Case(listed.source.label, quantity, batch_size=probe.batch_size, args=args)
                first = Entry(0, case, listed.source, Method(""), seed=settings.seed)
                yield from self._variations(first, grid, available)

    def _variations(self, first: Entry, grid: Grid, methods: dict[str, Method]) -> Iterator[Entry]:
        asked = {*grid.method, *map(values.spelling, grid.method)}
        sizes = grid.batch_size or [first.case.batch_size]
        for device, size in product(self._devices(grid), sizes):
            why = self.absence(device)
            axes = self._chosen(grid, methods, device), grid.layout, grid.precision, grid.threads
            for method, layout, precision, threads in product(*axes):
                case = replace(first.case, method=method.name, device=device, batch_size=size)
                yield replace(
                    first,
                    case=replace(case, layout=layout, precision=precision, threads=threads),
                    method=method,
                    role="yardstick" if method.yardstick else "case",
                    named=method.name in asked,
                    skip=why and f"{why}. Run it where there is one.",
                )

    def _entries(self, settings: Settings, found: "_Found") -> list[Entry]:
        entries = {
            e.case: e for grid in settings.grids for e in self._grid_entries(grid, settings, found)
        }
        refuse_large(len(entries))
        for name in (name for grid in settings.grids for name in grid.method):
            if not {name, values.spelling(name)} & {*found.methods, "all"}:
                other = self.methods.get(values.spelling(name))
                hint = (
                    f" {other.name} is for quantity={other.quantities[0]}."
                    if other and other.target
                    else ""
                )
                what = f"method for quantity={','.join(sorted(found.quantities))}:"
                raise BadInput(f"{unknown(what, name, found.methods)}{hint}")
        if not entries:
            raise BadInput("The study has no case for this device. Choose another device=.")
        return list(entries.values())

    def _with_references(self, entries: list[Entry]) -> list[Entry]:
        """Add the defaults beside a lone case, and the batch gradient beside per-sample ones."""

        def reference(entry: Entry, quantity: str, role: str, **axes: Any) -> Entry:
            method = self.default_method(quantity)
            case = replace(entry.case, quantity=quantity, method=method.name, **axes)
            return replace(entry, case=case, method=method, role=role)

        known = {entry.case: entry for entry in entries}
        if len(entries) == 1 and not entries[0].skip:
            plain = {"layout": "as_built", "precision": "as_built"}
            default = reference(entries[0], entries[0].case.quantity, "default", **plain)
            known = {default.case: default} | known
        groups: dict[Any, int] = {}
        grouped = []
        for entry in list(known.values()):
            case = entry.case
            key = case.workload, case.quantity, case.device, case.batch_size
            is_first = key not in groups
            grouped.append(entry := replace(entry, group=groups.setdefault(key, len(groups))))
            if is_first and case.quantity in PER_SAMPLE and not entry.skip:
                yardstick = reference(entry, "gradient", "yardstick")
                if known.setdefault(yardstick.case, yardstick) is yardstick:
                    grouped.append(yardstick)
        return sorted(grouped, key=lambda entry: (entry.group, entry.role == "yardstick"))

    def plan(self, settings: Settings, sides: bool = False) -> Plan:
        found = _Found()
        entries = self._entries(settings, found)
        if sides:
            parts = [entries]
        else:
            by_key: dict[Any, list[Entry]] = {}
            for entry in self._with_references(entries):
                key = tuple(getattr(entry.case, axis) for axis in settings.compare_by)
                by_key.setdefault(key, []).append(entry)
            parts = list(by_key.values())
        numbers = iter(range(sum(map(len, parts))))
        comparisons = tuple(
            Comparison(i, tuple(replace(entry, id=next(numbers)) for entry in part), sides)
            for i, part in enumerate(parts)
        )
        code = _methods_code({entry.method.target.rpartition(":")[0] for entry in entries})
        for _, probe in found.probes:
            code |= probe.imports
        return Plan(settings, comparisons, *self.hardware, dict(found.probes), code)


class _Found:
    """What came to light while a job's grids were expanded."""

    def __init__(self) -> None:
        self.probes: list[tuple[str, Probe]] = []
        self.methods: set[str] = set()
        self.quantities: set[str] = set()
