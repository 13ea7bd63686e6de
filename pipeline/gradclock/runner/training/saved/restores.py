"""What a script does with its weights once it has trained: it casts them, or loads them anew."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from gradclock.runner.training.saved.files import FileComparison
from gradclock.runner.training.saved.history import are_alike
from gradclock.runner.training.saved.saves import Sample, can_be_sampled, sample_of, samples_in
from gradclock.runner.training.state import State, Values, norm, values_of
from gradclock.torch_ext.patching import around
from gradclock.torch_ext.private import local_part

_SAME = 1e-5  # relative


def is_cast(tensor: Tensor, values: Values, most: int | None, rounding: float) -> bool:
    """Whether it has these values, in a type that rounds more than any did in training."""
    own = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
    if own <= rounding or len(ours := values_of(tensor, most)) != len(values):
        return False
    return norm(ours, values) <= own * norm(values)


class FinalTensors(NamedTuple):
    """The tensors that a script ends with."""

    by_name: dict[str, Sample]
    of_other_models: list[Sample]
    loose: dict[str, Sample]  # in no model, as an average may be
    tests_restored: bool  # whether it loaded weights into the trained model, and then ran one


class Restores:
    """What is loaded into a model after the latest update. Its hooks stay until `stack` closes."""

    def __init__(self, stack: ExitStack) -> None:
        self.filled: list[nn.Module] = []
        self.ran: list[nn.Module] = []  # those that had been filled when a model last ran
        self.watch = ExitStack()
        for name in ("load_state_dict", "__setstate__"):
            stack.enter_context(around(nn.Module, name, self._fill))

    def _fill(self, plain: Any, module: nn.Module, *more: Any, **named: Any) -> Any:
        result = plain(module, *more, **named)
        self.filled.append(module)
        self.watch.close()
        self.watch.enter_context(register_module_forward_pre_hook(self._run))
        return result

    def _run(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.ran = [*self.filled]
            self.watch.close()

    def forget(self) -> None:
        self.filled, self.ran = [], []
        self.watch.close()

    def held(self, state: State, trained: set[str]) -> FinalTensors:
        own = {
            name: tensor
            for name, tensor in state.tensors.items()
            if name in trained or state.variables[name].is_registered
        }
        taken = {id(own.get(name)) for name in trained}
        others = (t for t in (*own.values(), *_weights(self.filled)) if id(t) not in taken)
        loose = ((name, tensor) for name, tensor in state.tensors.items() if name not in own)
        return FinalTensors(
            {name: sample_of(tensor) for name, tensor in own.items() if can_be_sampled(tensor)},
            [sample_of(tensor) for tensor in others if can_be_sampled(tensor)],
            {name: sample_of(t) for name, t in loose if can_be_sampled(t)},
            any(id(weight) in taken for weight in _weights(self.ran)),
        )


def _weights(modules: Iterable[nn.Module]) -> set[Tensor]:
    return {local_part(weight) for module in modules for weight in module.parameters()}


def held_elsewhere(
    ours: FinalTensors, theirs: FinalTensors, partners: Mapping[str, str], files: FileComparison
) -> str:
    """If two sides end with other weights, why that may be as good. Or else nothing."""
    tolerance = files.history.tolerance
    pairs = ((ours.by_name.get(own), theirs.by_name.get(other)) for own, other in partners.items())
    unlike = [(a, b) for a, b in pairs if a and b and not are_alike(a, b, tolerance)]
    places = {"a second model": (theirs.of_other_models, ours.of_other_models)}
    if not (ours.tests_restored or theirs.tests_restored):
        places["a file"] = samples_in(files.theirs.values()), samples_in(files.ours.values())
    for place, held in places.items():
        sought = (each for both in unlike for each in zip(both, held, strict=True))
        trained = ((each, some) for each, some in sought if files.history.update_of(each) != 0)
        if any(are_alike(sample, other, tolerance) for sample, some in trained for other in some):
            return f"one side ends with weights that the other has only in {place}"
    return ""


def missing_at_end(
    ours: FinalTensors, theirs: FinalTensors, partners: Mapping[str, str], files: FileComparison
) -> frozenset[str]:
    """The names of the original's tensors whose last values the edit lacks.

    The edit may have them anywhere, even in a file. They must be in the tensor's own partner if
    that is part of a model, which may be run, or if the original has the same values twice.
    """
    own, other = ours.by_name | ours.loose, theirs.by_name | theirs.loose
    counterparts = {partners[name]: [each] for name, each in own.items() if name in partners}
    in_models = {partners.get(name) for name in ours.by_name}
    anywhere = [*own.values(), *ours.of_other_models, *samples_in(files.ours.values())]

    def count(sample: Sample, among: Iterable[Sample]) -> int:
        return sum(are_alike(sample, each, _SAME) for each in among)

    def is_held(name: str, sample: Sample) -> bool:
        if count(sample, counterparts.get(name, [])):
            return True
        if name in in_models:
            return False
        is_copy = count(sample, theirs.by_name.values()) > (name in theirs.by_name)
        return not is_copy and count(sample, anywhere) > 0

    return frozenset(name for name, sample in other.items() if not is_held(name, sample))
