"""The loss that each sample would have alone, from one forward pass on the whole batch."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradclock.errors import Unsupported
from gradclock.methods.layerwise import replay, scalars, terms
from gradclock.methods.layerwise.orders import disturbed
from gradclock.methods.layerwise.scalars import Scalars, Step
from gradclock.methods.problem import Problem
from gradclock.torch_private import has_hooks, is_tracing
from gradclock.workloads import batch
from gradclock.workloads.samples import flags

_KNOWN = nn.MSELoss, nn.CrossEntropyLoss


def _by_row(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).sum(1) if tensor.dim() > 1 else tensor


class SampleLosses:
    """Rescaling the batch's loss would be wrong wherever padding or class weights enter it."""

    def __init__(self, problem: Problem, captured: bool = False) -> None:
        self.problem, self.captured, self.vectorised = problem, captured, True
        self.loss_fn: Any = problem.work.loss_fn

    def __call__(self, forward: Callable[[Any], Any], inputs: Any, targets: Any) -> Tensor:
        """Shape (B,)."""
        problem, size = self.problem, batch.batch_size(inputs, targets)
        if size == 1:
            return problem.loss_from(forward(inputs), targets)[None]
        learnt, noted = problem.learnt, Scalars(size)
        with noted if learnt.get("scalars", True) else nullcontext():
            output = forward(inputs)
        if "joined" not in learnt:  # with no row for each sample, the loss must show them
            made = (t for t in batch.tensors(output) if t.requires_grad and t.dim())
            learnt["joined"] = self.loss_fn is None or not batch.batched(list(made), size)
        numbers = self._numbers(output, targets, noted)
        learnt.setdefault("scalars", bool(numbers))
        rows = self._each_alone(noted, numbers, inputs, targets) if numbers else []
        return rows[0] if learnt["joined"] else self.of_output(output, targets, size, numbers, rows)

    def _numbers(self, output: Any, targets: Any, noted: Scalars) -> list[Tensor]:
        """The results that are one number for the whole batch."""
        if joined := self.problem.learnt["joined"]:
            with noted:
                made = [self.problem.loss_from(output, targets)]
        else:
            made = [t for t in batch.distinct(output) if not t.dim()]
        numbers = [t for t in made if type(noted.step_of(t)) is Step]
        if len([t for t in made if t.requires_grad or joined]) > len(numbers):
            raise Unsupported(
                "The model returns a number for the whole batch, whose making could not be "
                "followed. Have it return one for each sample, or use method=vmap."
            )
        return numbers

    def _each_alone(self, noted: Scalars, numbers: list[Tensor], *data: Any) -> list[Tensor]:
        problem, size = self.problem, batch.batch_size(*data)
        learnt, wanted = problem.learnt, list(map(noted.step_of, numbers))
        steps, form, known = self._read(wanted + noted.fed_back, *data)
        idle = terms.idle(terms.terms_of(steps, known), form, learnt) if problem.varying else []
        if not (self.captured or is_tracing()):
            learnt |= {(form, "moved", i): True for i in disturbed(noted.orders)}
            learnt |= terms.woken(idle, form, size, known.interleaved)
        elif idle:
            raise Unsupported(
                "A term of the loss is zero for all samples, or all but one. A compiled or "
                "captured pass could not check it when that changes. Use method=layerwise."
            )
        rows = problem.cast(replay.each_alone, noted, wanted, known, size)
        if noted.read or noted.branched:  # alone, a sample may have been steered past its 0/0
            for i, sample in (~torch.stack(rows).flatten(1).isfinite()).nonzero().tolist():
                if self._alone(sample, *data)[1][i].isfinite().all():
                    raise replay.refusal("branches on a value of the whole batch")
        return rows

    def _read(self, roots: list[Step], *data: Any) -> tuple[list[Step], int, replay.Known]:
        """The steps, a key for their form, and how to repeat them for one sample."""
        learnt, size, steps = self.problem.learnt, batch.batch_size(*data), replay.ordered(roots)
        form = hash((replay.form(steps), flags(data)))
        known = learnt.get((form, True)) or learnt.get((form, False))
        if not known or not (known := learnt.get((form, replay.is_folded(steps, known, size)))):
            known = replay.learn(steps, self._twins(roots, 0, *data), size)
            learnt[form, replay.is_folded(steps, known, size)] = known
        return steps, form, known

    def _twins(self, roots: list[Step], sample: int, *data: Any) -> dict[Step, Step]:
        noted, numbers = self._alone(sample, *data)
        return replay.paired(roots, [*map(noted.step_of, numbers), *noted.fed_back])

    def require_same_terms(self, inputs: Any, targets: Any) -> None:
        """For a check, after a call on this batch. It must run without randomness."""
        data, size = (inputs, targets), batch.batch_size(inputs, targets)
        noted, numbers = self._noted(size, *batch.cloned(data))
        roots = [*map(noted.step_of, numbers), *noted.fed_back]
        steps, _, known = self._read(roots, *data)
        found, twins = terms.terms_of(steps, known), {}
        for sample in terms.telling(found, size, known.interleaved):
            twins[sample] = self._twins(roots, sample, *data)
        terms.require_same(found, twins, size, known.interleaved)

    def _alone(self, sample: int, *data: Any) -> tuple[Scalars, list[Tensor]]:
        size = batch.batch_size(*data)
        return self._noted(1, *batch.cloned(batch.cut_out(data, slice(sample, sample + 1), size)))

    def _noted(self, size: int, inputs: Any, targets: Any) -> tuple[Scalars, list[Tensor]]:
        with self.problem.restored():
            with (noted := Scalars(size)):
                output = self.problem.forward(inputs)
            return noted, self._numbers(output, targets, noted)

    def of_output(
        self, output: Any, targets: Any, size: int, numbers: list[Tensor], own: list[Tensor]
    ) -> Tensor:
        """`own` holds each sample's value of the `numbers` in the output."""
        known = self.problem.cast(self._known, output, targets)
        if known is not None:
            return known
        made = batch.tensors(output)
        rows, cut = (
            batch.batched((output, targets), size),
            [batch.is_batched(t, size) for t in made],
        )
        if self.problem.learnt.setdefault(("outputs", len(made)), cut) != cut:
            raise Unsupported(
                f"An output that the samples shared so far now seems to have a row for each of the "
                f"{size}. Use method=vmap."
            )

        def alone(sample: list[Tensor]) -> Tensor:
            data = batch.sample_of((output, targets), sample, size)
            return self.problem.loss_from(*batch.replaced(data, numbers, sample[len(rows) :]))

        if self.vectorised:
            try:
                return torch.vmap(alone, randomness="different")(rows + own)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                self.vectorised = False
        return self._one_by_one(alone, rows + own)

    def _one_by_one(self, alone: Callable[[list[Tensor]], Tensor], rows: list[Tensor]) -> Tensor:
        """Losses with the right values and slopes, whose graph still has a row for each sample."""
        leaves = [batch.as_leaf(t, t) for t in rows]
        losses = torch.stack(
            [alone(list(s)) for s in zip(*(t.unbind() for t in leaves), strict=True)]
        )
        pairs = [(t, leaf) for t, leaf in zip(rows, leaves, strict=True) if t.requires_grad]
        wanted = [*(leaf for _, leaf in pairs), *self.problem.trainable().values()]
        slopes = torch.autograd.grad(losses.sum(), wanted, allow_unused=True)
        if any(slope is not None for slope in slopes[len(pairs) :]):
            raise Unsupported("The loss uses a weight, and vmap cannot run it. Use method=loop.")
        used = ((t, s) for (t, _), s in zip(pairs, slopes, strict=False) if s is not None)
        zeros = (_by_row((t - t.detach()).where(t.isfinite(), 0) * slope) for t, slope in used)
        return sum(zeros, losses.detach())

    def total(self, output: Tensor, targets: Any) -> Tensor:
        """Their sum, in one operator where that can be."""
        loss_fn, kind = self.loss_fn, type(self.loss_fn)
        if kind in _KNOWN and isinstance(targets, Tensor) and not has_hooks([loss_fn]):
            if kind is nn.MSELoss and output.shape == targets.shape == (len(output), 1):
                return F.mse_loss(output, targets, reduction="sum")
            if kind is nn.CrossEntropyLoss and output.dim() == 2 and loss_fn.weight is None:
                settings = loss_fn.ignore_index, None, "sum", loss_fn.label_smoothing
                return F.cross_entropy(output, targets, None, None, *settings)
        return self.of_output(output, targets, len(output), [], []).sum()

    def _known(self, output: Any, targets: Any) -> Tensor | None:
        """The commonest losses, without the fixed cost of `vmap`."""
        loss_fn, kind = self.loss_fn, type(self.loss_fn)
        if not (isinstance(output, Tensor) and isinstance(targets, Tensor)):
            return None
        if kind not in _KNOWN or has_hooks([loss_fn]):
            return None
        if kind is nn.MSELoss and output.shape == targets.shape and loss_fn.reduction != "none":
            each = F.mse_loss(output, targets, reduction="none").reshape(len(output), -1)
            return each.mean(1) if loss_fn.reduction == "mean" else each.sum(1)
        if kind is nn.CrossEntropyLoss and output.dim() > 1:
            settings = loss_fn.weight, None, loss_fn.ignore_index, None, loss_fn.reduction
            parts = scalars.class_terms(output, targets, *settings, loss_fn.label_smoothing)
            if parts:
                return _by_row(parts[0]) / (1 if parts[1] is None else _by_row(parts[1]))
        return None
