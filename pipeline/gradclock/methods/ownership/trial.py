"""Passes of a batch and of its samples alone, without randomness, to be held against each other."""

import cmath
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradclock.methods.layerwise.flow import OWN_FUNCTIONS
from gradclock.methods.ownership.outcomes import Kind, kind_of
from gradclock.methods.ownership.places import Site
from gradclock.methods.ownership.refusals import refusing_uncut
from gradclock.methods.ownership.totals import Replay, as_used, hidden
from gradclock.methods.ownership.trace import Number, Trace
from gradclock.methods.problem import Problem
from gradclock.methods.reverse import hand_written
from gradclock.methods.snapshot import generator_states
from gradclock.torch_ext import batch
from gradclock.torch_ext.randomness import PYTHON_DRAWS, PatternedDropout, python_states

SCALED = "scales by the batch's size before a term's last sum"
_OTHER_NUMBER = "uses a number that is another for a sample alone"
_OTHER_OPTION = "gives an operator other arguments for a sample alone"
_DRAWS = f"draws {PYTHON_DRAWS} for each sample, which cannot be followed"
_MOVING = {"copy", "cat", "repeat", "constant_pad_nd"}
_MOVING |= {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv"}  # the batch's size chooses among them
_MASKING = {"masked_fill", "where", *_MOVING}


class Traced(NamedTuple):
    """A pass. Its result has a row for each sample, or is one number for the batch."""

    trace: Trace
    result: Tensor

    def rows(self, replay: Replay) -> Tensor:
        """The result that each sample has alone."""
        trace, result = self
        if result.dim() or trace.size == 1:
            return result if result.dim() else result[None]
        if total := trace.total(result):
            return as_used(replay(total), result.requires_grad)
        if kind_of(trace.labels.owners(result)) is Kind.SHARED:
            return result.expand(trace.size)
        raise hidden("is made in steps that cannot be repeated for each sample")

    def has_own_backward(self) -> bool:
        """Whether backward runs code of the model's, which may use a value that Python read."""
        functions = {f".{name}Backward" for name in hand_written(self.result)}
        return self.trace.has_hooks or bool(functions - {*OWN_FUNCTIONS})


Run = Callable[[Problem, Any, Any], Traced]


def _power(number: Any, alone: list[list[Number]], size: int) -> int | None:
    """Of the batch's size, that a number holds. Each sample has its candidates."""

    def fits(own: Any, power: int) -> bool:
        return (
            cmath.isclose(own * size**power, number, rel_tol=1e-6)
            or own != own
            and number != number
        )

    for power in (0, 1, -1):
        if all(any(fits(own.value, power) for own in candidates) for candidates in alone):
            return power
    return None


class Trial:
    """Make and use it inside `problem.restored()`."""

    def __init__(
        self,
        problem: Problem,
        run: Run,
        data: Any,
        samples: Iterable[int],
        has_slopes: bool = False,
    ) -> None:
        """With `has_slopes`, gradients are held against each other too."""
        self.problem, self.size, self.has_slopes = problem, batch.batch_size(*data), has_slopes
        self.state = problem.state()
        seeds, own = generator_states(self.state.watch), self.state.watch.generators
        before = python_states(*own)

        def tried(part: Any) -> Traced:
            for set_state, seed in seeds:
                set_state(seed)
            self.state.restore()
            traced = run(problem, *batch.cloned(part))
            traced.trace.read_numbers()
            return traced

        self.alone: dict[int, Traced] = {}
        self.slopes: Tensor | None = None  # the sum over those samples
        rows = problem.with_rows(data, self.size)
        with PatternedDropout() as frozen:
            for i in samples:
                part = batch.cut_out(rows, slice(i, i + 1), self.size)
                with refusing_uncut():
                    trace, result = tried(batch.replaced(data, rows, part))
                if has_slopes:
                    found = self._slopes(trace, result.reshape(1, -1), [i])
                    self.slopes = found if self.slopes is None else self.slopes + found
                self.alone[i] = Traced(trace, result.detach())
            drawn_alone = python_states(*own)
            self.whole = tried(data)
        # What Python draws for each sample, it may also sum or test over the batch, unseen.
        self.draws_by_sample = python_states(*own) != drawn_alone
        self.draws = frozen.draws | ({PYTHON_DRAWS} if python_states(*own) != before else set())

    def _slopes(self, trace: Trace, rows: Tensor, places: Any) -> Tensor:
        """A gradient of these rows, flat. By inputs, each of their rows goes to its place."""
        by_inputs = self.problem.goal.of_inputs
        inputs = [tensor for tensor, _ in trace.inputs if tensor.requires_grad]
        wanted = inputs if by_inputs else list(self.problem.trainable().values())
        found: Any = list(map(torch.zeros_like, wanted))
        if rows.requires_grad:
            pattern = torch.arange(rows.shape[1], device=rows.device).cos().to(rows.dtype)
            total = (rows * pattern).sum()
            found = torch.autograd.grad(total, wanted, retain_graph=True, materialize_grads=True)
        if by_inputs:
            places = torch.as_tensor(places, device=found[0].device)
            found = [g.new_zeros(self.size, *g.shape[1:]).index_copy(0, places, g) for g in found]
        return torch.cat([g.to_dense().flatten() for g in found]).nan_to_num(0, 0, 0)

    def _slopes_differ(self, rows: Tensor, tolerance: float) -> bool:
        if self.slopes is None:
            return False
        tried = rows[list(self.alone)].reshape(len(self.alone), -1)
        with PatternedDropout():
            inside = self._slopes(self.whole.trace, tried, range(self.size))
        return bool((inside - self.slopes).norm() > tolerance * self.slopes.norm())

    def learn_powers(self) -> str:
        """Returns what is amiss, if the numbers cannot be made those of a sample alone."""
        whole, amiss = self.whole.trace, {_DRAWS} if self.draws_by_sample else set()
        for site, i, number in whole.counting():
            lists = [t.numbers[site] for t, _ in self.alone.values() if site in t.numbers]
            if number.on_total and not lists:
                continue
            paired = [own[i : i + 1] for own in lists if len(own) == len(whole.numbers[site])]
            power = _power(number.value, paired or lists * number.on_total, self.size)
            self.problem.powers[site, i] = power or 0
            if power is None or (power and not number.on_total):
                amiss.add(SCALED if power else _OTHER_NUMBER)
        for alone, _ in self.alone.values():
            shared = whole.path & alone.path
            if any(whole.options.get(site) != alone.options.get(site) for site in shared):
                amiss.add(_OTHER_OPTION)
        return SCALED if SCALED in amiss else min(amiss, default="")

    def differing(self, tolerance: float) -> list[int]:
        """The samples whose result in the batch is not the one that they have alone."""
        rows = self.whole.rows(Replay(self.size, self.problem.powers))
        own = {i: traced.result.flatten() for i, traced in self.alone.items()}
        if uneven := [i for i, result in own.items() if len(result) != rows[i].numel()]:
            return uneven
        inside = rows.detach()[list(own)].reshape(len(own), -1).cpu().double()
        alone = torch.stack(list(own.values())).cpu().double()
        same_gaps = (inside.isfinite() == alone.isfinite()).all(1)
        inside, alone = (t.nan_to_num(0, 0, 0) for t in (inside, alone))
        sizes = alone.norm(dim=1)
        agree = same_gaps & ((inside - alone).norm(dim=1) <= tolerance * (sizes + sizes.median()))
        if agree.all():
            return list(own) if self._slopes_differ(rows, tolerance) else []
        return [i for i, agrees in zip(own, agree.tolist(), strict=True) if not agrees]

    def may_differ_in_backward(self) -> bool:
        """Whether a sample alone may have other gradients, which its result would hardly show."""
        whole = self.whole.trace.with_gradient
        return self.whole.has_own_backward() or any(
            trace.with_gradient != whole or self.other_operators(sample)
            for sample, (trace, _) in self.alone.items()
        )

    def other_operators(self, sample: int) -> set[str]:
        """Those in which its way alone differs from the batch's, apart from the use of a mask."""
        whole, alone = self.whole.trace, self.alone[sample].trace
        reads = {doubt.site for doubt in alone.doubts} - {doubt.site for doubt in whole.doubts}
        numbered = whole.numbers.keys() | alone.numbers.keys()

        def masks(site: Site) -> bool:
            return (
                site.operator in _MASKING
                or "scaled_dot_product" in site.operator
                or (site.operator in ("add", "mul") and site not in numbered)
            )

        others = {site for site in whole.path ^ alone.path if site.on_values and not masks(site)}
        return {site.operator for site in reads | others}

    def has_doubt_at(self, site: Site) -> bool:
        return any(doubt.site == site for doubt in self.whole.trace.doubts)

    def only_masks_by_shared_values(self) -> bool:
        """Whether all that the batch does beyond its samples is to use a mask of no sample's."""
        return all(
            operands <= (3 if "scaled_dot_product" in site.operator else 1)
            for alone in self.alone.values()
            for site, operands in self.whole.trace.uses ^ alone.trace.uses
            if site.operator not in _MOVING
        )
