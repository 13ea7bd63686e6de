"""Running a model without its randomness, so that two ways to its gradient can be compared."""

import pickle
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradclock.errors import Unsupported
from gradclock.torch_ext.private import OperatorMode, active_modes, named_arguments

PYTHON_DRAWS = "Python's or NumPy's random numbers"
OTHER_DRAWS = "random integers, orders or choices"
WITHOUT_A_CONSTANT = {PYTHON_DRAWS, OTHER_DRAWS}  # `ConstantDraws` has no constant for these
_OTHERS = {"randint", "random", "randperm", "multinomial", "poisson", "binomial", "geometric"}
_IS_RANDOM: dict[int, bool] = {}  # by operator
_MOST_TESTS = 3000
_UNIFORM = 0.55  # not a half, where `rand() > 0.5` would drop everything
_NORMAL = 0.5  # not zero, where a scale's gradient would vanish


def python_states(*generators: Any) -> bytes:
    """It changes with each draw from them, or from the global generators."""
    return pickle.dumps((random.getstate(), np.random.get_state(), generators))


class ConstantDraws(OperatorMode):
    """Replaces random draws by constants, so that dropout is the identity. `draws` names them."""

    draws: frozenset[str] = frozenset()
    _has_drawn, _tests = False, 0  # how often Python has read a value after a draw

    @staticmethod
    def is_active() -> bool:
        return any(isinstance(mode, ConstantDraws) for mode in active_modes())

    def dropped(self, tensor: Tensor, rate: float) -> Tensor:
        """Apply the stand-in for dropout to this new tensor, in place."""
        return tensor

    def _note_read(self) -> None:
        """A loop that draws until it likes the result would never end."""
        self._tests, self._has_drawn = self._tests + self._has_drawn, False
        if self._tests > _MOST_TESTS:
            raise Unsupported(
                "The model draws again and again until the result passes a test, so it cannot be "
                "checked with constant draws. Mend the first draw instead, or use method=loop."
            )

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        if name == "_local_scalar_dense":
            self._note_read()
        if name == "native_dropout_backward":
            return args[0].clone()
        if name == "native_dropout":
            # Where backward is itself differentiable, it is the gradient times mask / (1 - rate).
            rate = args[1] if args[2] is not False else 0
            self.draws |= {_dropout(rate)} if rate else set()
            return self.dropped(args[0].clone(), rate), torch.full_like(args[0], 1 - rate)
        if id(op) not in _IS_RANDOM:
            _IS_RANDOM[id(op)] = torch.Tag.nondeterministic_seeded in op.tags
        is_random = _IS_RANDOM[id(op)]
        self._has_drawn |= is_random
        # cuDNN's dropout state only holds a seed, and refuses a rate of 0.
        if name == "_cudnn_init_dropout_state" or not (is_random or "backward" in name):
            return op(*args, **kwargs)
        given = named_arguments(op, args, kwargs)
        for rate in ("dropout_p", "dropout"):  # fused attention and recurrent kernels
            if given.get(rate):
                self.draws |= {_dropout(given[rate])}
                position = list(given).index(rate)
                if position < len(args):
                    found = op(*args[:position], 0.0, *args[position + 1 :], **kwargs)
                else:
                    found = op(*args, **{**kwargs, rate: 0.0})
                if is_random and "backward" not in name:
                    self.dropped(found if isinstance(found, Tensor) else found[0], given[rate])
                return found
        if name.rstrip("_") == "rrelu_with_noise" and given["training"]:
            self.draws |= {"noise from rrelu"}
            return op(*args[:2], *[(given["lower"] + given["upper"]) / 2] * 2, True)
        result = op(*args, **kwargs)
        kind = name.removesuffix("_like").rstrip("_")
        value = _constant(kind, given)
        seeds = kind == "random" and "to" not in given  # cuDNN and loaders seed themselves so
        self.draws |= {OTHER_DRAWS} if kind in _OTHERS and not seeds else set()
        if value is None or not is_random:
            return result
        masks = kind == "bernoulli" and not isinstance(value, Tensor)
        self.draws |= {_dropout(1 - value) if masks else f"noise from {kind}"}
        if isinstance(value, Tensor):
            return result.copy_(value)
        result.fill_(value if result.is_floating_point() else value > 0)
        return self.dropped(result, 1 - value) if masks and result.is_floating_point() else result


class PatternedDropout(ConstantDraws):
    """Here dropout scales by a fixed pattern, so that its rate and its place show in a result."""

    def dropped(self, tensor: Tensor, rate: float) -> Tensor:
        if tensor.dim() < 2:  # its one axis may be the batch's
            return tensor.mul_(1 + rate)
        return tensor.mul_(1 + rate * torch.arange(tensor.shape[-1]).cos().to(tensor) / 2)


def _dropout(rate: float) -> str:
    return f"dropout at {rate:.3g}"


def _constant(name: str, given: dict[str, Any]) -> Any:
    if name == "bernoulli":
        return given.get("p", given["self"])
    if name in ("rand", "uniform"):
        return given.get("from", 0) * (1 - _UNIFORM) + given.get("to", 1) * _UNIFORM
    if name in ("randn", "normal"):
        return given.get("mean", 0) + given.get("std", 1) * _NORMAL
    if name == "_standard_gamma":
        return given["self"].detach()
    if name == "_sample_dirichlet":
        return (given["self"] / given["self"].sum(-1, keepdim=True)).detach()
    return 1.0 if name == "exponential" else None


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
