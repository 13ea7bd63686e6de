"""Holding one factory's gradient against another's. They share files, never a process."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradclock.errors import Wrong
from gradclock.measure.check import WITHOUT_FLOAT64, expected
from gradclock.measure.instance import Instance, is_writable
from gradclock.methods.discrepancy import DOUBLE, ROUGH, SINGLE, Tolerance, discrepancy
from gradclock.workloads import batch

Tensors = dict[str, Tensor]


def _plain(subject: Instance, float64: bool) -> Instance:
    entry = subject.entry
    quantity = "input_gradient" if entry.case.quantity == "input_gradient" else "gradient"
    source = (
        replace(entry.source, fix=()) if float64 and "float32" in entry.source.fix else entry.source
    )
    case = replace(entry.case, quantity=quantity, precision="as_built")
    return Instance(replace(entry, case=case, source=source), float64)


def _gradient(instance: Instance) -> dict[str, Any]:
    [gradients] = expected(instance, random=True)
    return {name: g if g is None else g.to_dense().cpu() for name, g in gradients.items()}


def _tensors(instance: Instance) -> dict[str, Tensors]:
    work = instance.work
    data = batch.tensors((work.inputs, work.targets))
    groups = {
        "weights": work.model.named_parameters(),
        "buffers": work.model.named_buffers(),
        "batch": ((str(i), tensor) for i, tensor in enumerate(data)),
    }
    return {group: {name: t.detach() for name, t in named} for group, named in groups.items()}


def export(subject: Instance, folder: Path, float64: bool) -> None:
    """Write the first side's gradient, and the weights and batch that it came from."""
    if float64:
        with suppress(Exception):  # `match` does without
            torch.save(_gradient(_adopting(subject, folder, True)), folder / "gradient-True.pt")
        return
    plain = _plain(subject, False)
    torch.save(_tensors(plain), folder / "state.pt")
    torch.save(_gradient(plain), folder / "gradient-False.pt")


def _pairing(ours: Tensors, theirs: Tensors) -> dict[str, str] | None:
    """Their name for each of ours: the same name, else by equal values, else by order."""
    if len(ours) != len(theirs):
        return None
    if all(name in theirs and theirs[name].shape == t.shape for name, t in ours.items()):
        return {name: name for name in ours}
    left, by_value = dict(theirs), {}
    for name, tensor in ours.items():
        twin = next((n for n, t in left.items() if _same_values(tensor, t)), None)
        if twin is not None:
            by_value[name] = twin
            del left[twin]
    if not left:
        return by_value
    if [t.shape for t in ours.values()] == [t.shape for t in theirs.values()]:
        return dict(zip(ours, theirs, strict=True))
    return None


def _same_values(a: Tensor, b: Tensor, rounding: float = 0) -> bool:
    """Equal but for the rounding of the coarser type, or for `rounding` if that is larger."""
    if a.shape != b.shape:
        return False
    eps = max((torch.finfo(t.dtype).eps for t in (a, b) if t.is_floating_point()), default=0)
    a, b = (t.to_dense().cpu().double() for t in (a, b))
    return bool((a - b).norm() <= (eps and max(eps, rounding)) * b.norm())


def take_weights(instance: Instance, folder: Path) -> dict[str, str] | None:
    """Copy the first side's weights in, and return its name for each, or None if they differ."""
    theirs = torch.load(folder / "state.pt", map_location="cpu", mmap=True)
    ours = _tensors(instance)
    names = {group: _pairing(ours[group], theirs[group]) for group in ours}
    for group, pairing in names.items():
        for own, other in (pairing or {}).items():
            tensor, value = ours[group][own], theirs[group][other]
            # A batch is copied only to undo its rounding: another one is the user's to mend.
            rounded = instance.float64 and _same_values(tensor, value, 2**-8)
            if is_writable(tensor) and (group != "batch" or rounded):
                tensor.copy_(value)
    return names["weights"]


def _adopting(subject: Instance, folder: Path, float64: bool) -> Instance:
    plain = _plain(subject, float64)
    take_weights(plain, folder)
    return plain


def _coarsest(tensors: Any) -> float:
    return max((torch.finfo(t.dtype).eps for t in tensors if t is not None), default=0.0)


def match(subject: Instance, folder: Path, float64: bool) -> dict[str, Any] | None:
    """The second side's facts if its gradient is the first's; None if float64 must settle it."""
    plain = _plain(subject, False)
    names = take_weights(plain, folder)
    state = torch.load(folder / "state.pt", map_location="cpu", mmap=True)
    by_input = plain.problem.quantity == "input_gradient"
    if names is None and not by_input:
        raise Wrong("its parameters match the first side's neither by name, by value nor by order")
    batches = zip(_tensors(plain)["batch"].values(), state["batch"].values(), strict=False)
    same_batch = all(a.shape != b.shape or _same_values(a, b) for a, b in batches)
    hint = "" if same_batch else ". The two factories make different batches: seed them alike"

    def against(wide: bool) -> Any:
        ours = _gradient(_adopting(subject, folder, True) if wide else plain)
        theirs = torch.load(folder / f"gradient-{wide}.pt", mmap=True)
        ours = ours if by_input or names is None else {names[n]: g for n, g in ours.items()}
        theirs = dict.fromkeys(ours) | theirs
        return discrepancy([ours], [theirs]), _coarsest([*ours.values(), *theirs.values()])

    difference, rounding = against(False)
    facts = {"rel_error": difference.whole, "tolerance": SINGLE.close}
    if difference.within(SINGLE):
        return facts
    if difference.whole > ROUGH:
        raise Wrong(f"against the first side, {difference.worst(SINGLE)}{hint}")
    if not float64:
        return None
    try:
        difference, tolerance = against(True)[0], DOUBLE
    except Exception:  # one side cannot run in float64
        tolerance = WITHOUT_FLOAT64 if rounding < 1e-6 else Tolerance(4 * rounding, rounding)
    if not difference.within(tolerance):
        raise Wrong(f"against the first side, {difference.worst(tolerance)}{hint}")
    return facts | {"tolerance": tolerance.close}
