"""One live copy of a case: its own model and batch, on its device and in its layout."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from gradclock.errors import Unsupported
from gradclock.measure import layouts
from gradclock.measure.devices import Switches, clock_for
from gradclock.measure.heartbeat import beat
from gradclock.methods.assembly import builder, wrap
from gradclock.methods.problem import Call, Problem
from gradclock.results.records import TRAINING
from gradclock.specs import Entry, Source
from gradclock.workloads import batch
from gradclock.workloads.fixes import weights_to_channels_last
from gradclock.workloads.importing import find_factory
from gradclock.workloads.loading import build
from gradclock.workloads.randomness import PYTHON_DRAWS, Frozen, python_states, undisturbed


@cache
def _at_start() -> Switches:
    return Switches.read()


@cache
def _after_import(source: Source) -> Switches:
    _at_start().apply()
    find_factory(source)
    return Switches.read()


class Instance:
    call: Call

    def __init__(self, entry: Entry, float64: bool = False) -> None:
        case = entry.case
        self.entry, self.float64, self.device = entry, float64, torch.device(case.device)
        self.training = case.quantity in TRAINING
        self.clock = clock_for(self.device)
        beat()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)
        elif case.precision == "tf32":
            raise Unsupported("TF32 is a GPU format. Use device=cuda, or precision=bf16.")
        replace(_after_import(entry.source), threads=case.threads).apply()
        work = self.work = build(entry.source, case.batch_size, case.args, entry.seed)
        self.switches = replace(Switches.read(), threads=case.threads)
        if case.precision == "tf32":
            self.switches = self.switches.with_tf32()
        for module in (work.model, work.loss_fn):
            if isinstance(module, nn.Module):
                module.to(self.device)
                if float64:
                    module.double()
        reducible = any(p.dtype == torch.float32 for p in work.model.parameters())
        if case.precision != "as_built" and not reducible:
            raise Unsupported(f"{case.precision} changes only float32 models. Use as_built.")
        layouts.require_applicable(case.layout, work.inputs)
        if case.layout == "channels_last":
            weights_to_channels_last(work.model)
        moved = batch.map_tensors(
            lambda t: batch.moved(t, self.device), (work.inputs, work.targets)
        )
        self.as_built = moved[0]
        work.inputs, work.targets = self.place(*moved)
        autocast = self.device.type if case.precision == "bf16" else ""
        self.problem = Problem(work, case.quantity, autocast, case.batch_size, self.place)
        self._quiet: Call | None = None

    def place(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        def move(tensor: Tensor) -> Tensor:
            tensor = tensor.to(self.device)
            return batch.widen(tensor) if self.float64 else tensor

        return layouts.arranged(self.entry.case.layout, *batch.map_tensors(move, (inputs, targets)))

    def activate(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)
        self.switches.apply()

    def start(self) -> "Instance":
        """Make the method's callable. Nothing is compiled until its first call."""
        self.activate()
        self.inner = builder(self.entry.method)(self.problem)
        self.call = wrap(self.entry.method, self.problem, self.inner, reuse_buffers=True)
        return self

    def __call__(self) -> Any:
        return self.call(self.work.inputs, self.work.targets)

    def allow_compiling(self) -> None:
        beat(compiling=self.entry.method.compile)

    def mode(self) -> str:
        modes = {module.training for module in self.work.model.modules()}
        return "mixed" if len(modes) > 1 else "train" if True in modes else "eval"

    def draws(self) -> list[str]:
        """The kinds of randomness in a forward pass, in words."""
        with undisturbed(self.work.model), Frozen() as frozen:
            before = python_states()
            self.problem.loss(*batch.cloned((self.work.inputs, self.work.targets)))
        return sorted(frozen.draws) + [PYTHON_DRAWS] * (python_states() != before)

    def without_randomness(self, random: bool) -> Any:
        """One call of the timed callable, or of its twin where dropout is compiled in."""
        self.activate()
        self.allow_compiling()
        if not random:
            return self()

        def frozen(inputs: Any, targets: Any) -> Any:
            with Frozen():
                return self.inner(inputs, targets)

        self._quiet = self._quiet or wrap(self.entry.method, self.problem, frozen)
        return self._quiet(self.work.inputs, self.work.targets)

    def state(self) -> list[Tensor]:
        model, data = self.work.model, (self.work.inputs, self.work.targets)
        return [*model.parameters(), *model.buffers(), *batch.tensors(data)]

    def adopt(self, other: "Instance") -> "Instance":
        """Take the values of another copy's weights, buffers and batch."""
        for ours, theirs in zip(self.state(), other.state(), strict=False):
            if ours.shape == theirs.shape and is_writable(ours):
                ours.detach().copy_(theirs.detach())
        return self


def is_writable(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    return all(step or size == 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
