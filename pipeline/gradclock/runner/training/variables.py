"""A running loop's tensors, schedulers and counters, under the user's own names for them."""

import ctypes
import re
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from inspect import signature
from operator import setitem
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from numpy import ndarray
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from gradclock.torch_ext.frames import USER, rank, rank_of

_DEEPEST = 5  # objects within objects. A model's own parts do not count.
_LONGEST = 2000  # a longer container holds data
_MOST_COUNTERS = 32  # a longer dict of numbers is a table
_LEAST_CAPACITY = 100
_MOST_VISITED = 30_000
_NOT_ENTERED = type, FunctionType, MethodType, Optimizer, DataLoader, Dataset
_PLAIN = str, bytes, int, float, type(None)
BEST_SCORE = re.compile("best.*(score|loss|acc|metric)", re.IGNORECASE)
EARLY_STOPPING = "a library's early stopping"
Scope = tuple[CodeType | None, bool]  # a running function, and whether its globals are meant


class _Link(NamedTuple):
    """One step of a path: an attribute, or else an item."""

    key: Any
    is_attribute: bool

    def text(self) -> str:
        if not self.is_attribute:
            return f"[{self.key!r}]"
        if self.key == "_orig_mod":  # torch.compile's wrapper
            return ""
        return f"[{self.key}]" if self.key.isdigit() else f".{self.key}"


class Variable(NamedTuple):
    """The way to an object, which still holds after the loop has put another in its place."""

    scope: Scope
    root: str
    path: tuple[_Link, ...] = ()
    is_registered: bool = False  # as a module's parameter or buffer

    @property
    def name(self) -> str:
        return self.root + "".join(link.text() for link in self.path)

    @property
    def last_name(self) -> Any:
        return self.path[-1].key if self.path else self.root

    def then(self, key: Any, is_attribute: bool, is_registered: bool = False) -> "Variable":
        path = (*self.path, _Link(key, is_attribute))
        return Variable(self.scope, self.root, path, is_registered)

    def value(self, scopes: Mapping[Scope, Mapping[str, Any]]) -> Any:
        """None if the way no longer leads anywhere."""
        try:
            found = scopes[self.scope][self.root]
            for key, is_attribute in self.path:
                found = getattr(found, key) if is_attribute else found[key]
        except (AttributeError, LookupError, TypeError):
            return None
        return found

    def assign(self, value: object) -> None:
        if self.path:
            holder = self._replace(path=self.path[:-1]).value(user_scopes({}))
            (setattr if self.path[-1].is_attribute else setitem)(holder, self.path[-1].key, value)
            return
        code, is_global = self.scope
        frame = next(frame for frame in user_frames() if frame.f_code is code)
        (frame.f_globals if is_global else frame.f_locals)[self.root] = value
        if sys.version_info < (3, 13) and not is_global:  # until then, f_locals is only a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


class LibraryLimit(NamedTuple):
    """Of a library's object: the length of one of its arrays, or how it stops training early."""

    description: str
    value: object


class BestScore:
    """Marks a variable that is named as one, and that may not be set yet."""


def _best_scores(parts: list[tuple[Variable, Any]]) -> list[tuple[Variable, Any]]:
    named = (place for place, _ in parts if _is(place.last_name, str))
    return [(place, BestScore()) for place in named if BEST_SCORE.search(place.last_name)]


def user_frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if rank_of(frame) == USER:
            yield frame
        frame = frame.f_back


def user_scopes(
    models: Mapping[str, nn.Module], frames: Sequence[FrameType] = ()
) -> dict[Scope, Mapping[str, Any]]:
    """The variables of the user's code, outermost first, and then these `models`.

    Without `frames`, it is the code that is running.
    """
    scopes: dict[Scope, Mapping[str, Any]] = {}
    for frame in reversed(frames or list(user_frames())):
        scopes[frame.f_code, True], scopes[frame.f_code, False] = frame.f_globals, frame.f_locals
    scopes[None, False] = models
    return scopes


def _is(value: object, kinds: Any) -> bool:
    """Unlike `isinstance`, it wakes no lazy object."""
    return issubclass(type(value), kinds)


def _parts(variable: Variable, value: Any) -> Iterator[tuple[Variable, Any]]:
    if _is(value, dict | list | tuple | deque):
        if len(value) <= _LONGEST:
            items = list(value.items() if _is(value, dict) else enumerate(value))
            yield from ((variable.then(k, False), item) for k, item in items if _is(k, _PLAIN))
        return
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return
    if _is(value, ModuleType) and rank(attributes.get("__file__") or "<frozen") != USER:
        return
    for key, item in attributes.items():
        if _is(key, str) and not key.startswith("__"):
            yield variable.then(key, True), item


def _may_hold_counters(value: Any) -> bool:
    """A library keeps its own counts, which must go on fitting each other."""
    if _is(value, dict):
        return len(value) <= _MOST_COUNTERS
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None) or "<frozen"
    return _is(value, Namespace | SimpleNamespace | ModuleType) or rank(file) == USER


def _as_made(holder: Any, attributes: Mapping[Any, Any]) -> str:
    """The call that made it, with the plain arguments that it has kept."""
    names = [n for n in signature(type(holder).__init__).parameters if n in attributes]
    given = [f"{n}={attributes[n]!r}" for n in names if _is(attributes[n], (int, float, str))]
    return f"{type(holder).__name__}({', '.join(given)})"


def _numbers(holder: Any, parts: list[tuple[Variable, Any]]) -> list[tuple[Variable, Any]]:
    """Its numbers and lists. Of a library's object, only the limits."""
    if _may_hold_counters(holder):
        return [part for part in parts if _is_countable(part[1])]
    lengths = {len(item) for _, item in parts if _is(item, ndarray | Tensor) and item.ndim}
    found = []
    for place, item in parts:
        key, is_attribute = place.path[-1]
        if type(item) is int and item >= _LEAST_CAPACITY and item in lengths:
            found.append((place, LibraryLimit(f"the {key} of its {type(holder).__name__}", item)))
        elif type(item) is int and is_attribute and "patience" in key:
            made = _as_made(holder, {part.last_name: value for part, value in parts})
            found.append((place, LibraryLimit(EARLY_STOPPING, made)))
    return found


def _is_countable(value: object) -> bool:
    return type(value) in (int, float) or _is(value, list | deque)


def _of_model(variable: Variable, model: nn.Module) -> Iterator[tuple[Variable, Any]]:
    for path, module in model.named_modules():
        place = variable
        for key in filter(None, path.split(".")):
            place = place.then(key, True)
        yield place, module
        for key, tensor in (*module.named_parameters("", False), *module.named_buffers("", False)):
            yield place.then(key, True, is_registered=True), tensor


def _size(value: object) -> int:
    return len(list(value.modules())) if _is(value, nn.Module) else 0  # type: ignore[attr-defined]


def search(scopes: Mapping[Scope, Mapping[str, Any]]) -> list[tuple[Variable, Any]]:
    """Every tensor, scheduler, number, list and best score, by the shortest way through a model."""
    roots = [
        (Variable(scope, name), value)
        for scope, names in scopes.items()
        for name, value in list(names.items())
        if not name.startswith("__")
    ]
    roots.sort(key=lambda root: (root[0].scope[0] is None, -_size(root[1])))
    # A lone tensor comes last, as it may only be what a loop over a container left behind.
    lone = [root for root in roots if _is(root[1], Tensor)]
    unnamed = [root for root in roots if root[0].scope[0] is None]
    found, seen = [root for root in roots if _is_countable(root[1])], dict[int, object]()
    found += _best_scores(roots)
    for some in ([r for r in roots if not _is(r[1], Tensor) and r[0].scope[0]], lone, unnamed):
        waiting = deque((variable, value, 0) for variable, value in some)
        while waiting:
            variable, value, depth = waiting.popleft()
            if id(value) in seen or _is(value, _PLAIN + _NOT_ENTERED):
                continue
            whole = _of_model(variable, value) if _is(value, nn.Module) else [(variable, value)]
            for place, part in whole:
                if id(part) in seen:
                    continue
                seen[id(part)] = part
                if _is(part, Tensor | LRScheduler):
                    found.append((place, part))
                elif depth < _DEEPEST and len(seen) < _MOST_VISITED:
                    parts = list(_parts(place, part))
                    waiting.extend((*inner, depth + 1) for inner in parts)
                    found += _numbers(part, parts) + _best_scores(parts) if parts else []
    taken = {variable.name for variable, _ in found if variable.scope[0]}  # as by a later fold
    return [(each, value) for each, value in found if each.scope[0] or each.name not in taken]
