"""A case inside a worker: it is prepared, takes its turns, and is checked again."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gradclock import torch_private
from gradclock.errors import Moved, Skipped, Unsupported
from gradclock.measure import devices, layouts, sides
from gradclock.measure.check import Checker
from gradclock.measure.draws import first_check
from gradclock.measure.heartbeat import beat
from gradclock.measure.instance import Instance
from gradclock.methods.assembly import builder
from gradclock.methods.independence import require_independent, size_of
from gradclock.methods.reasons import OURS
from gradclock.results.records import PER_SAMPLE
from gradclock.specs import Entry, Sampling
from gradclock.workloads import batch
from gradclock.workloads.reads import CountReads


class Trial:
    def __init__(self, entry: Entry, sampling: Sampling, scratch: Path, follows: bool) -> None:
        """With `follows`, the model takes the weights that the comparison's first side exported."""
        if entry.method.graph and entry.case.device == "cpu":
            raise Unsupported("A CUDA graph needs a GPU. Use device=cuda.")
        builder(entry.method)
        self.entry, self.sampling, self.scratch = entry, sampling, scratch
        self._use_own_cache()
        self.instance = Instance(entry)
        if follows:
            sides.take_weights(self.instance, scratch)
        self.clock = self.instance.clock
        self.lacking: dict[str, None] = {}  # notes on what this version of torch cannot tell
        self.compilations = 0
        self._compiled_so_far()

    def _use_own_cache(self) -> None:
        """Empty in the first worker, and reused by the later ones."""
        cache = self.scratch / f"compiled-{self.entry.id}"
        os.environ.update(
            TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=str(cache / "triton")
        )

    def reset(self) -> None:
        self.instance.activate()
        self.restore()

    def restore(self) -> None:
        """Put back the weights and optimizer state that a trainer changed."""
        getattr(self.instance.call, "reset", int)()

    def prepare(self, first: bool) -> dict[str, Any]:
        """Make the first call. In the `first` worker, check it and return the row's facts."""
        instance = self.instance
        if not first:
            instance.start().allow_compiling()
            instance()
            return {}
        checker = Checker(instance)  # its forward pass also spares the first case torch's set-up
        self._refuse_early(checker)
        instance.start()
        self._skip_if_absurd()
        instance.allow_compiling()
        first_call_s = self.clock.block(instance)
        self.reset()
        checked, on_draws = first_check(checker)
        beat()
        self.reset()
        facts = self._memory() | {
            "first_call_s": first_call_s,
            "rel_error": checked.rel_error,
            "tolerance": checked.tolerance,
            "mode": instance.mode(),
            "samples_per_call": getattr(instance.call, "samples", self._batch_size()),
            "note": " ".join(filter(None, (checked.note, on_draws, *self._notes()))),
        }
        if self.sampling.phases and not self.entry.method.compile and not self.entry.method.graph:
            with CountReads() as reads:
                instance()
            facts["scalar_reads"] = reads.count
        return facts

    def _memory(self) -> dict[str, Any]:
        held = getattr(self.instance.call, "held_bytes", int)()  # pools and captured graphs
        try:
            peak, allocations = devices.memory_of(self.instance, self.instance.device)
        except Moved as error:
            self.lacking[f"Memory was not measured. {error}"] = None
            return {"peak_bytes": None, "allocations": None}
        return {"peak_bytes": peak + held, "allocations": allocations}

    def _compiled_so_far(self) -> int:
        try:
            return torch_private.compilations()
        except Moved as error:
            self.lacking[str(error)] = None
            return 0

    def _batch_size(self) -> int | None:
        """None where the factory ignored it, as samples per second would then be wrong."""
        work, size = self.instance.work, self.entry.case.batch_size
        return (
            size
            if any(size in t.shape for t in batch.tensors((work.inputs, work.targets)))
            else None
        )

    def _notes(self) -> list[str]:
        work, notes = self.instance.work, list(self.lacking)
        if self.instance.training and work.optimizer is None:
            notes.append("The workload has no optimizer, so SGD ran.")
        if self.instance.training and work.loader is None:
            notes.append("The workload has no loader, so its one batch was the data.")
        if not self.instance.training and self._batch_size() is None:
            notes.append("No tensor has a dimension of this batch size: the factory may ignore it.")
        if self.entry.method.base == "auto":
            notes.append(f"auto chose {getattr(self.instance.inner, 'method', 'auto')}.")
            notes += [r for r in getattr(self.instance.inner, "refusals", {}).values() if OURS in r]
        return notes

    def _refuse_early(self, checker: Checker) -> None:
        problem, case = self.instance.problem, self.entry.case
        if case.quantity not in PER_SAMPLE:
            return
        if (size := size_of(problem.work.inputs, problem.work.targets)) != case.batch_size:
            raise Unsupported(
                f"The batch's first dimension is {size}, not the batch size {case.batch_size}, so "
                "it cannot be cut into samples. Put the batch first, and transpose in the model."
            )
        need = size * sum(p.nbytes for p in problem.trainable().values())
        free = devices.free_bytes(self.instance.device)
        if case.quantity == "per_sample" and need > 0.8 * free:
            raise MemoryError(
                f"the result alone takes {need / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free"
            )
        plain = checker.reference
        require_independent(plain.problem, plain.work.inputs, plain.work.targets)
        self.instance.activate()

    def _skip_if_absurd(self) -> None:
        instance = self.instance
        if not hasattr(instance.inner, "part"):
            return
        part, count = instance.inner.part(instance.work.inputs, instance.work.targets)
        estimate = count * min(self.clock.block(part) for _ in range(2))
        named = self.entry.named
        if estimate > (self.sampling.timeout / 10 if named else self.sampling.seconds / 4):
            remedy = "raise timeout= to ten times that" if named else "name it in method="
            if estimate > 3600:
                raise Skipped(f"One call would take about {estimate / 3600:,.0f} h. Use backward.")
            raise Skipped(f"One call would take about {estimate:,.2f} s. To run it, {remedy}.")

    def calibrate(self, block_s: float) -> float:
        self.reset()
        return self.clock.calibrate(self.instance, block_s)

    def turn(self, calls: int, warm: bool, tries: int, detail: bool) -> dict[str, float]:
        """Time one block. With `detail`, also its phases and the layout's conversion."""
        instance, work = self.instance, self.instance.work
        call, inputs, targets = instance.call, work.inputs, work.targets
        compilations = self._compiled_so_far()
        instance.activate()
        if warm:
            self.restore()
            call(inputs, targets)

        def take() -> float:
            self.restore()
            return self.clock.block(lambda: call(inputs, targets), calls)

        *spoilt, total = self.clock.unpreempted(take, tries)
        times = {"total": total} | {f"preempted_{i}": s for i, s in enumerate(spoilt, 1)}
        self.compilations += self._compiled_so_far() - compilations
        if detail and hasattr(call, "phases") and (instance.training or self.sampling.phases):
            for waiting in (True, False) if self.entry.case.quantity == "step" else (True,):
                beat()
                self.reset()
                phases = self.clock.phases(lambda: call.phases(inputs, targets), calls, waiting)
                times |= {name if waiting else f"unwaited_{name}": s for name, s in phases.items()}
        if detail and (layout := self.entry.case.layout) != "as_built":
            times["convert"] = self.clock.block(
                lambda: layouts.convert(layout, instance.as_built), 2
            )
        return times

    def series(self, calls: int, blocks: int) -> list[float]:
        """As in a training run: nothing is restored between the calls."""
        self.reset()
        self.instance()
        return self.clock.series(self.instance, calls, blocks)

    def recompilations(self) -> int:
        return self.compilations

    def recheck(self) -> None:
        self._use_own_cache()
        self.reset()
        Checker(self.instance).again()

    def export(self, float64: bool) -> None:
        sides.export(self.entry, self.scratch, float64)

    def match(self, float64: bool) -> dict[str, Any] | None:
        match = sides.match(self.entry, self.scratch, float64)
        return asdict(match) if match else None
