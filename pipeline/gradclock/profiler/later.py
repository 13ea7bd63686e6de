"""Reading the code that a script has yet to run, for what could make a change unsafe by then."""

import ast
import inspect
import re
from collections.abc import Collection, Container, Iterator, Sequence
from functools import cached_property
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from gradclock.profiler.upcoming import (
    Mention,
    Upcoming,
    is_users,
    mentions,
    users_frames,
    word_of,
)
from gradclock.torch_ext.frames import Line

_TRAINING_MORE = {"add_param_group", "requires_grad", "requires_grad_", "fit", "unfreeze"}
_WRITING_WEIGHTS = _TRAINING_MORE | {"load_state_dict", "copy_", "lerp_", "parameters", "deepcopy"}
_AS_OBSERVED = "__init__", "forward"
_FOR_PLAIN_WEIGHTS = {"save_file", "safetensors", "parameters_to_vector"}
_WEIGHTS = {"weight", "grad", "p", "w", "param", "parameter"}
_IMMUTABLE = str, bytes, int, float, type(None)
_DEEPEST, _MOST_ITEMS = 4, 16  # of the objects within a dataset
_IN_A_LIBRARY = "the loop is a library's, whose later steps cannot be read"


def _subclass_names(kind: type) -> set[str]:
    return {kind.__name__}.union(*map(_subclass_names, kind.__subclasses__()))


def _users_functions(value: object) -> list[FunctionType]:
    """Itself, or the methods of its class but for the constructor."""
    members = [m for kind in type(value).__mro__ for m in vars(kind).values()]
    functions = [f for f in (value, *members) if isinstance(f, FunctionType)]
    return [f for f in functions if f.__name__ != "__init__" and is_users(f.__code__.co_filename)]


def _declared_outer(node: ast.AST) -> list[str]:
    return node.names if isinstance(node, ast.Global | ast.Nonlocal) else []


def _attributes(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _within(value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The objects that a dataset's items may depend on. Outer variables come with their names."""
    if depth > _DEEPEST or isinstance(value, (*_IMMUTABLE, type, ModuleType)):
        return
    yield "", value
    parts = list(_attributes(value).values())
    if isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
        parts += value.values() if isinstance(value, dict) else value
    for function in _users_functions(value):
        outer = inspect.getclosurevars(function)
        for name, part in {**outer.globals, **outer.nonlocals}.items():
            parts.append(part)
            yield name, part
    for part in parts:
        yield from _within(part, depth + 1)


class Later(Upcoming):
    """With the loop's variables. Each answer is a doubt, or empty."""

    def __init__(self, frame: FrameType | None) -> None:
        super().__init__(frame)
        self.scopes = [dict(each.f_locals) for each in users_frames(frame)]  # of the `lines`
        self.variables: list[tuple[str, Any]] = []
        for each in users_frames(frame):
            self.variables += [*each.f_globals.items(), *each.f_locals.items()]

    @cached_property
    def _mentions(self) -> list[Mention]:
        return self.mentions_in(self.statements)

    def _first(self, doubts: Iterator[Mention]) -> str:
        return str(next(doubts, "")) if self.has_own_loop else _IN_A_LIBRARY

    def may_train(self, frozen: Collection[int]) -> str:
        """Whether the tensors of these ids may get an optimizer, or have their gradients read."""
        optimizers = _subclass_names(Optimizer)
        others = {n for n, v in self.variables if isinstance(v, Tensor) and id(v) not in frozen}

        def is_doubtful(mention: Mention) -> bool:
            if mention.word == "grad" and isinstance(mention.node, ast.Attribute):
                return word_of(mention.node.value) not in others
            makes_one = mention.is_called and "optim" in mention.word.lower()
            return makes_one or mention.word in optimizers | _TRAINING_MORE

        return self._first(filter(is_doubtful, self._mentions))

    def may_step(self, stepped: Container[Optimizer]) -> Line | None:
        """A line of the loop that steps an optimizer which has not `stepped` so far."""
        idle = {n for n, v in self.variables if isinstance(v, Optimizer) and v not in stepped}
        for mention in self.mentions_in(self.loops):
            if (
                mention.word == "step"
                and word_of(getattr(mention.node, "value", mention.node)) in idle
            ):
                return mention.line
        return None

    def may_vary(self, ran: Container[Line]) -> str:
        """Whether the loop branches at random, or a line that never `ran` may change weights."""
        return str(next(self.not_yet_run(_WRITING_WEIGHTS | {"random", "rand"}, ran), ""))

    def may_write(self, ran: Container[Line]) -> str:
        """Whether a line of the loop that never `ran` may change an array, or what it is given."""
        arrays = {name for name, value in self.variables if isinstance(value, Tensor | np.ndarray)}
        for code, file in self.with_callees(self.loops, are_sure=True):
            given = {node.arg for node in ast.walk(code) if isinstance(node, ast.arg)}
            outer = {name for node in ast.walk(code) for name in _declared_outer(node)}
            for each in (m for m in mentions(code, file) if m.may_not_have_run(ran)):
                is_rebound = each.word in outer & arrays and isinstance(each.node.ctx, ast.Store)
                names = set(map(word_of, ast.walk(each.node)))
                if is_rebound or (each.is_changed and names & (arrays | given)):
                    return str(each)
        return ""

    def may_validate(self, ran: Container[Line]) -> str:
        """Whether a line of the loop that never `ran` may begin a validation."""
        return self._first(self.not_yet_run({"eval"}, ran))

    def may_read(self, attributes: Collection[str], of: object) -> str:
        """Whether one of these attributes may be read from that object."""
        others = {name for name, value in self.variables if value is not of}
        others -= {name for name, value in self.variables if value is of}

        def is_doubtful(mention: Mention) -> bool:
            if not (isinstance(mention.node, ast.Attribute) and mention.word in attributes):
                return False
            return word_of(mention.node.value) not in others

        return str(next(filter(is_doubtful, self._mentions), ""))

    def may_alter(self, models: Sequence[nn.Module]) -> str:
        """Whether one of their modules may get a hook, another setting or another part."""
        modules = [module for model in models for module in model.modules()]
        settings = {name for each in modules for name in vars(each) | dict(each.named_children())}
        code = self.with_callees(self.statements)
        later = [each for each in code if getattr(each[0], "name", "") not in _AS_OBSERVED]

        def is_doubtful(mention: Mention) -> bool:
            if isinstance(mention.node, ast.Attribute) and isinstance(mention.node.ctx, ast.Store):
                return mention.word in settings
            return bool(
                re.fullmatch(r"register_\w*hook|setattr|quantize\w*|get_peft_model", mention.word)
            )

        return str(next(filter(is_doubtful, (m for each in later for m in mentions(*each))), ""))

    def may_reset(self, words: Container[str]) -> str:
        """Whether the loop assigns to a plain setting, such as a rate, that has such a name."""
        plain = {name for name, value in self.variables if isinstance(value, _IMMUTABLE)}

        def is_doubtful(mention: Mention) -> bool:
            if isinstance(mention.node.ctx, ast.Store):
                return isinstance(mention.node, ast.Attribute) or mention.word in plain
            return isinstance(mention.parent, ast.Subscript) and mention.is_changed

        named = (each for each in self.mentions_in(self.loops) if each.word in words)
        return str(next(filter(is_doubtful, named), ""))

    def may_freeze(self) -> str:
        """Whether it may change which weights are trained."""
        return str(next((m for m in self._mentions if m.word.startswith("requires_grad")), ""))

    def may_need_plain_weights(self) -> str:
        """Whether weights may be saved or viewed in a way that needs their usual layout."""

        def is_doubtful(mention: Mention) -> bool:
            if mention.word == "view" and isinstance(mention.node, ast.Attribute):
                return not _WEIGHTS.isdisjoint(map(word_of, ast.walk(mention.node.value)))
            return mention.word in _FOR_PLAIN_WEIGHTS

        return str(next(filter(is_doubtful, self._mentions), ""))

    def _names_of(self, parts: Sequence[tuple[str, Any]]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The variables that hold one of these, and the attributes that do."""
        held = {id(part) for _, part in parts if not isinstance(part, (*_IMMUTABLE, ModuleType))}
        owners = [value for _, value in self.variables if _users_functions(value)]
        attributes = [item for owner in owners for item in _attributes(owner).items()]
        names = {name: value for name, value in self.variables if id(value) in held}
        names |= {name: part for name, part in parts if isinstance(part, _IMMUTABLE) and name}
        return names, {name: value for name, value in attributes if id(value) in held}

    def may_change(self, dataset: object) -> str:
        """Whether the dataset may come to give other items."""
        variables, attributes = self._names_of(list(_within(dataset)))
        variables["dataset"] = dataset

        def is_doubtful(mention: Mention) -> bool:
            names = attributes | variables if isinstance(mention.node, ast.Attribute) else variables
            if mention.word not in names or mention.asks_for_size:
                return False
            value = names[mention.word]
            if isinstance(value, (*_IMMUTABLE, FunctionType)):
                return not isinstance(mention.node.ctx, ast.Load)
            return not (mention.reads_items and isinstance(value, Tensor | np.ndarray | list))

        return self._first(filter(is_doubtful, self._mentions))
