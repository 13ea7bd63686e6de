"""Holding one factory's gradient against another's. They share files, never a process.

Each side keeps one model through all the rounds, so that what it cached in one shows in the next.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from gradclock.errors import Wrong
from gradclock.measure.check import WITHOUT_FLOAT64, expected
from gradclock.measure.instance import Instance
from gradclock.measure.pairing import Pairing, State, state_of
from gradclock.measure.shaking import Shake
from gradclock.methods.discrepancy import DOUBLE, ROUGH, SINGLE, Discrepancy, Tolerance, discrepancy
from gradclock.methods.problem import Gradients
from gradclock.specs import Entry
from gradclock.workloads import batch

_CHANGES = {"weights": "on changed weights", "batch": "on changed inputs"}


class Mismatch(Wrong):
    opening = "Not the first side's gradient"


class Unpaired(Wrong):
    """The sides' parameters, batches or random draws differ, so that no match can be expected."""

    opening = "It could not be matched with the first side"


@dataclass
class Match:
    """The sides' gradients agree, without their randomness."""

    rel_error: float
    tolerance: float
    differences: list[str] = field(default_factory=list)  # in mode or randomness
    gaps: list[str] = field(default_factory=list)  # what was not compared
    notes: list[str] = field(default_factory=list)  # what the comparison took as given


def _plain(entry: Entry, float64: bool = False) -> Instance:
    quantity = "input_gradient" if entry.case.quantity == "input_gradient" else "gradient"
    source = (
        replace(entry.source, fix=()) if float64 and "float32" in entry.source.fix else entry.source
    )
    case = replace(entry.case, quantity=quantity, precision="as_built")
    return Instance(replace(entry, case=case, source=source), float64)


def _gradient(instance: Instance, seed: int = 0) -> Gradients:
    """Without a seed, without randomness. A model may write to its batch, so it gets a copy."""
    work = instance.work
    data = work.inputs, work.targets
    work.inputs, work.targets = batch.cloned(data)
    try:
        [gradients] = expected(instance, not seed, seed)
    finally:
        work.inputs, work.targets = data
    return {name: g if g is None else g.to_dense().cpu() for name, g in gradients.items()}


def _seeds(draws: list[str]) -> range:
    """Dropout's rate is compared by name. A coin that is flipped once a call needs many flips."""
    return range(1, 41 if any("dropout" not in kind for kind in draws) else 4 * bool(draws))


def _thinned(gradients: Gradients) -> Gradients:
    return {
        name: g if g is None else g.flatten()[:: 1 + 2 * (g.numel() >> 14)].clone()
        for name, g in gradients.items()
    }


def _load(folder: Path, name: str) -> Any:
    return torch.load(folder / f"{name}.pt", map_location="cpu", mmap=True)


def _change(plain: Instance, group: str, folder: Path) -> Gradients | None:
    """Make and write the largest change that leaves a gradient to compare, if there is one."""
    now = state_of(plain)[group]
    if group == "weights":  # caching what frozen weights give is no mistake
        now = {name: now[name] for name in plain.problem.trainable()}
    before = batch.map_tensors(torch.clone, now)
    for shake in (Shake(0.2, True), Shake(0.002, True), Shake(0, True)):
        if group == "weights":
            shake.weights(list(plain.problem.trainable().values()))
        else:
            shake.batch(plain)
        changed = [n for n, t in now.items() if not t.is_sparse and not torch.equal(t, before[n])]
        torch.save({group: {name: now[name] for name in changed}}, folder / f"{group}.pt")
        with suppress(ValueError, AssertionError, RuntimeError):  # it may validate its values
            gradient = _gradient(plain) if changed else {}
            if gradient and not discrepancy([gradient], [gradient]).blindness():
                return gradient
        for name in changed:
            now[name].copy_(before[name])
    return None


def _replay(pairing: Pairing, folder: Path) -> Iterator[tuple[str, Gradients]]:
    """The gradient in each round that the first side played, and this one can follow."""
    yield "built", _gradient(pairing.instance)
    for group in _load(folder, "facts")["changes"]:
        if group == "batch" and not pairing.same_batch:
            return
        if not pairing.take(_load(folder, group)):
            return
        yield group, _gradient(pairing.instance)


def take_weights(instance: Instance, folder: Path) -> Pairing:
    state: State = _load(folder, "state")
    return Pairing(instance, state)


def export(entry: Entry, folder: Path, float64: bool) -> None:
    """Write the first side's gradients, and the weights and batches that they came from."""
    if float64:
        with suppress(Exception):  # `match` does without
            for name, gradient in _replay(take_weights(_plain(entry, True), folder), folder):
                torch.save(gradient, folder / f"gradient-{name}-True.pt")
        return
    plain, changes = _plain(entry), []
    torch.save(state_of(plain), folder / "state.pt")
    torch.save(_gradient(plain), folder / "gradient-built-False.pt")
    for group in _CHANGES:
        if changed := _change(plain, group, folder):
            torch.save(changed, folder / f"gradient-{group}-False.pt")
            changes.append(group)
    draws, trains = plain.draws(), bool(plain.problem.trainable())
    for seed in _seeds(draws):
        torch.save(_thinned(_gradient(plain, seed)), folder / f"gradient-{seed}-False.pt")
    facts = {"changes": changes, "mode": plain.mode(), "draws": draws, "trains": trains}
    torch.save(facts, folder / "facts.pt")


class _Follower:
    def __init__(self, entry: Entry, folder: Path, float64: bool) -> None:
        self.folder, self.plain = folder, _plain(entry, float64)
        self.pairing = take_weights(self.plain, folder)
        self.by_input = self.plain.problem.quantity == "input_gradient"
        self.rounding = 0.0  # of the coarsest gradient
        if self.pairing.names["weights"] is None and not self.by_input:
            raise Unpaired("its parameters match neither by name, by value nor by order")

    def _against(self, name: str, ours: Gradients) -> Discrepancy:
        theirs = _load(self.folder, f"gradient-{name}-{self.plain.float64}")
        if not self.by_input and (names := self.pairing.names["weights"]):
            ours = {names[own]: gradient for own, gradient in ours.items()}
        for gradient in batch.tensors((ours, theirs)):
            self.rounding = max(self.rounding, torch.finfo(gradient.dtype).eps)
        return discrepancy([ours], [dict.fromkeys(ours) | theirs])

    def rounds(self) -> dict[str, Discrepancy]:
        return {name: self._against(name, g) for name, g in _replay(self.pairing, self.folder)}

    def loosest(self) -> Tolerance:
        rounding = self.rounding
        return WITHOUT_FLOAT64 if rounding < 1e-6 else Tolerance(4 * rounding, rounding)

    def _other_draws(self) -> str:
        both = _load(self.folder, "facts")["draws"], self.plain.draws()
        return " against ".join(" and ".join(d) or "none" for d in both) * (both[0] != both[1])

    def mismatch(self, name: str, difference: Discrepancy, tolerance: Tolerance) -> Wrong:
        pairing, text = self.pairing, difference.worst(tolerance)
        if name in _CHANGES:
            return Mismatch(
                f"it matches at first, but {_CHANGES[name]}, {text}. Look for a cached result"
            )
        if not pairing.same_batch:
            return Unpaired(f"{text}. The two batches differ: if they should not, seed them alike")
        if (names := pairing.names["weights"]) is None:
            return Unpaired(f"{text}, and the two have other parameters")
        if draws := self._other_draws():
            return Unpaired(f"{text}, and their randomness differs: {draws}")
        if any(own != other for own, other in names.items()):
            text += ". The parameters were paired by value or by order: if wrongly, name them alike"
        elif pairing.constants and not pairing.takes_constants:
            text += f". Its {pairing.constants[0]} holds other values"
        return Mismatch(text)

    def caveats(self, played: list[str]) -> tuple[list[str], list[str], list[str]]:
        first, mode = _load(self.folder, "facts"), self.plain.mode()
        differences = []
        if mode != first["mode"]:
            differences.append(f"The first is in {first['mode']} mode, and the second in {mode}.")
        due = [group for group in _CHANGES if first["trains"] or group == "batch"]
        gaps = [f"They could not be compared {_CHANGES[g]}." for g in due if g not in played]
        if self.pairing.takes_constants and (constants := self.pairing.constants):
            gaps.append(f"Constants such as {constants[0]} differed, and took the first's values.")
        if draws := self._other_draws():
            differences.append(f"Their randomness differs, and was left out: {draws}.")
        elif first["draws"]:
            seeded = (
                self._against(str(seed), _thinned(_gradient(self.plain, seed)))
                for seed in _seeds(first["draws"])
            )
            if played[1:] != first["changes"] or any(
                d.whole > self.loosest().close for d in seeded
            ):
                gaps.append(
                    "They agree only without their randomness: one seed gives them different "
                    "gradients."
                )
        return differences, gaps, self._fixed_inputs() if "batch" in played else []

    def _fixed_inputs(self) -> list[str]:
        changed, data = _load(self.folder, "batch")["batch"], _load(self.folder, "state")["batch"]
        shapes = [str(tuple(t.shape)) for name, t in data.items() if name not in changed]
        return [f"The batch's tensor of shape {s} kept its values throughout." for s in shapes[:3]]


def match(entry: Entry, folder: Path, float64: bool) -> Match | None:
    """Raises `Wrong` unless the gradient is the first side's. None if float64 must settle it."""
    follower, tolerance = _Follower(entry, folder, False), SINGLE
    rounds = found = follower.rounds()
    if blindness := rounds["built"].blindness():
        raise Unpaired(f"the first side's gradient {blindness}, so that nothing can match it")
    for name, difference in rounds.items():
        if difference.whole > ROUGH:
            raise follower.mismatch(name, difference, SINGLE)
    if not all(difference.within(SINGLE) for difference in rounds.values()):
        if not float64:
            return None
        try:
            rounds, tolerance = _Follower(entry, folder, True).rounds(), DOUBLE
        except Exception:  # one side cannot run in float64
            tolerance = follower.loosest()
    for name, difference in rounds.items():
        if not difference.within(tolerance):
            raise follower.mismatch(name, difference, tolerance)
    error = max(difference.whole for difference in found.values())
    return Match(error, tolerance.close, *follower.caveats(list(found)))
