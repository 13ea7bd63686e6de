"""A case inside a worker: it is prepared, takes its turns, and is checked again."""

import os

from gradclock import devices
from gradclock.checks.independence import require_independent
from gradclock.errors import Moved, Skipped, Unsupported
from gradclock.results.records import WORKS_AHEAD, Row
from gradclock.runner.clock import Clock
from gradclock.runner.factories.assembly import builder
from gradclock.runner.factories.built import BuiltCase
from gradclock.runner.gradients.compare import take_weights
from gradclock.runner.gradients.draws import verify_with_draws
from gradclock.runner.gradients.runs import CaseVerifier
from gradclock.runner.workers.requests import Prepare
from gradclock.torch_ext import batch, layouts, private
from gradclock.torch_ext.heartbeat import beat
from gradclock.torch_ext.reads import CountReads
from gradclock.torch_ext.samples import size_of


class TimedCase:
    def __init__(self, request: Prepare) -> None:
        self.planned = planned = request.slot.planned
        self.sampling, self.scratch = request.sampling, request.scratch
        self.isolated = request.isolated
        self.device = devices.named(planned.case.device)
        if planned.method.graph and not self.device.captures:
            raise Unsupported("A CUDA graph needs a GPU. Use device=cuda.")
        builder(planned.method, planned.case.quantity)
        self._use_own_cache()
        self.built, self.clock = BuiltCase(planned), Clock(self.device.wait)
        overlaps = self.device.queues_work and planned.case.quantity == "step"
        self.in_a_row = Clock(self.device.wait, mark=self.device.mark if overlaps else None)
        if request.follows:
            take_weights(self.built, self.scratch)
        self.lacking: dict[str, None] = {}  # notes on what this version of torch cannot tell
        self.compilations = 0
        self._compiled_so_far()

    def _use_own_cache(self) -> None:
        """Empty in the first worker, and reused by the later ones."""
        cache = self.scratch / f"compiled-{self.planned.id}"
        os.environ.update(
            TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=str(cache / "triton")
        )

    def _reset(self) -> None:
        self.built.activate()
        self.built.method.reset()

    def rest(self) -> None:
        """After each request. Other workers may be waiting to use the same device."""
        if self.isolated:
            self.device.release()

    def prepare(self, verify: bool) -> Row:
        built, row = self.built, self.planned.row()
        if not verify:
            built.start().allow_compiling()
            built()
            return row
        verifier = CaseVerifier(built)  # its forward pass also spares the first case torch's set-up
        doubts = self._refuse_early(verifier.reference)
        built.start()
        self._skip_if_absurd()
        built.allow_compiling()
        row.first_call_s = self.clock.block(built)
        self._reset()
        agreement = verify_with_draws(verifier)
        row.rel_error, row.tolerance = agreement.rel_error, agreement.tolerance
        row.mode = built.mode()
        beat()
        self._reset()
        row.peak_bytes, row.allocations = self._memory() or (None, None)
        notes = [*doubts, *agreement.notes, *self.lacking, *built.inner.notes()]
        if built.inner.calls_ahead():
            notes.append(WORKS_AHEAD)
        row.samples_per_call = built.method.samples() or row.batch_size
        if not (
            built.goal.trains
            or any(row.batch_size in t.shape for t in batch.tensors(built.problem.data))
        ):
            row.samples_per_call = None
            notes.append("No tensor has a dimension of this batch size: the factory may ignore it.")
        row.note = " ".join(notes)
        if self.sampling.phases and built.method is built.inner:
            with CountReads() as reads:
                built()
            row.scalar_reads = reads.count
        return row

    def _memory(self) -> tuple[int, int] | None:
        held = self.built.method.held_bytes()
        try:
            found = self.device.memory_of(self.built)
        except Moved as error:
            self.lacking[f"Memory was not measured. {error}"] = None
            return None
        return found and (found[0] + held, found[1])

    def _compiled_so_far(self) -> int:
        try:
            return private.compilations()
        except Moved as error:
            self.lacking[str(error)] = None
            return 0

    def _refuse_early(self, plain: BuiltCase) -> list[str]:
        problem = self.built.problem
        if problem.goal.per_sample and (size := size_of(*problem.data)) != problem.batch_size:
            raise Unsupported(
                f"The batch's first dimension is {size}, not the batch size {problem.batch_size}, "
                "so it cannot be cut into samples. Put the batch first, and transpose in the model."
            )
        need = self.built.goal.result_bytes(problem)
        if need and need > 0.8 * (free := self.device.free_bytes()):
            raise MemoryError(
                f"the result alone takes {need / 1e9:.3g} GB, and {free / 1e9:.3g} GB are free"
            )
        if problem.goal.per_sample:
            require_independent(plain.problem, *plain.problem.data)
        return self.built.goal.require_defined(plain.problem, *plain.problem.data)

    def _skip_if_absurd(self) -> None:
        if not (found := self.built.inner.part(*self.built.problem.data)):
            return
        part, count = found
        estimate = count * min(self.clock.block(part) for _ in range(2))
        named = self.planned.named
        if estimate > (self.sampling.timeout / 10 if named else self.sampling.seconds / 4):
            remedy = "raise timeout= to ten times that" if named else "name it in method="
            if estimate > 3600:
                raise Skipped(f"One call would take about {estimate / 3600:,.0f} h. Use backward.")
            raise Skipped(f"One call would take about {estimate:,.2f} s. To run it, {remedy}.")

    def calibrate(self, block_s: float) -> float:
        self._reset()
        before, seconds = self._compiled_so_far(), self.in_a_row.calibrate(self.built, block_s)
        if self._compiled_so_far() > before:  # counting another case's graph breaks undid its own
            self._reset()
            return self.in_a_row.calibrate(self.built, block_s)
        return seconds

    def turn(self, calls: int, warm: bool, tries: int, detail: bool) -> dict[str, float]:
        built, method, (inputs, targets) = self.built, self.built.method, self.built.problem.data
        compilations = self._compiled_so_far()
        built.activate()
        if warm or (self.isolated and self.device.queues_work):  # `rest` gave its memory away
            method.reset()
            method(inputs, targets)

        def take() -> float:
            method.reset()
            return self.in_a_row.block(lambda: method(inputs, targets), calls)

        *spoilt, total = self.clock.unpreempted(take, tries)
        times = {"total": total} | {f"preempted_{i}": s for i, s in enumerate(spoilt, 1)}
        self.compilations += self._compiled_so_far() - compilations
        if detail and method.has_phases and (built.goal.trains or self.sampling.phases):
            for waiting in built.goal.waits:
                beat()
                self._reset()
                phases = self.clock.phases(lambda: method.phases(inputs, targets), calls, waiting)
                times |= {name if waiting else f"unwaited_{name}": s for name, s in phases.items()}
        if detail and (layout := self.planned.case.layout) != "as_built":
            times["convert"] = self.clock.block(lambda: layouts.convert(layout, built.as_built), 2)
        return times

    def series(self, calls: int, blocks: int) -> list[float]:
        self._reset()
        for _ in range(1 + 2 * self.built.inner.calls_ahead()):  # until none is left in store
            self.built()
        return self.in_a_row.series(self.built, calls, blocks)

    def finish(self, verify: bool) -> bool:
        if verify:
            self._use_own_cache()
            self._reset()
            CaseVerifier(self.built).again()
        return self.compilations > 0
