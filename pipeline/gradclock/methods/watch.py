"""Noticing a change to anything that a model and its loss can read, between two calls.

Parameters, buffers, layers and hooks always count. Any other attribute counts if the code that a
call can reach names it, so that a log or a trainer hung on the model does not.
"""

import dis
import inspect
import io
import logging
import pickle
import random
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum
from functools import cache, partial
from itertools import chain
from operator import call, is_
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn

from gradclock.torch_ext import private
from gradclock.torch_ext.frames import LIBRARY, USER, rank

_ALWAYS = {"forward", "__call__", "__getattr__", "__getitem__"}
_ALWAYS |= {name for name in vars(nn.Module()) if "state_dict" not in name}
PLAIN = int | float | complex | str | bytes | None | torch.dtype | torch.device
_COLLECTIONS = np.ndarray | dict | list | deque | set | tuple
_INERT = logging.Logger, type(threading.Lock()), type(threading.RLock()), CodeType
_SIZES = {"len", "shape", "size", "numel", "nelement"}
_ABSENT = object()


class Sight(Enum):
    """How far a watch looks, and how many items a list, dict or array may have to be read."""

    LAYERS = 100_000  # the modules, with their modes, hooks, parameters and buffers
    OBJECTS = 10_000  # also what their code names
    ALL = 2_000_000  # also libraries' settings and native objects, for a call that is recorded


class Change(NamedTuple):
    slot: tuple[int, Any]  # the holder's id, and the key
    old: Any
    new: Any

    @property
    def is_state(self) -> bool:
        """A number that moved, or a collection that grew or shrank."""
        return isinstance(self.new, PLAIN) or self.old is _ABSENT or self.new is _ABSENT


@cache
def _names(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """Every name that the code may look up, those that are globals, and those that it imports."""
    names = {*code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
    steps = list(dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    imported = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    for inner in (_names(c) for c in code.co_consts if isinstance(c, CodeType)):
        names, loaded, imported = names | inner[0], loaded | inner[1], imported | inner[2]
    return names, loaded, imported


def items_of(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, Mapping):
        return dict(holder)
    return (
        dict(enumerate(holder)) if isinstance(holder, list | deque) else {id(v): v for v in holder}
    )


def refill(holder: dict | list | deque | set, items: dict[Any, Any]) -> None:
    """Make it hold what `items_of` once gave."""
    holder.clear()
    if isinstance(holder, dict):
        for key, value in items.items():
            holder[key] = value
    elif isinstance(holder, set):
        holder.update(items.values())
    else:
        holder.extend(items.values())


def _count(collection: Any) -> int:
    return collection.size if isinstance(collection, np.ndarray) else len(collection)


def _same(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, PLAIN) and old == new


def has_memory(tensor: Tensor) -> bool:
    unborn = nn.parameter.is_lazy(tensor) or private.is_transformed(tensor)
    return not unborn and tensor.layout == torch.strided and not tensor.is_nested


def takes_a_label(tensor: Tensor) -> bool:
    return has_memory(tensor) and private.has_storage(tensor)


def home(tensor: Tensor) -> Any:
    """A key to the tensor's memory, which does not keep it alive."""
    return ref(tensor.untyped_storage()) if takes_a_label(tensor) else None


class _Reach:
    """Everything that a call of the roots can read."""

    def __init__(self, roots: Iterable[Any], logs: dict[int, Any], sight: Sight) -> None:
        self.sight = sight
        self.hidden: list[Any] = []  # what may change unseen
        self.native: list[Any] = []  # what only pickling shows
        self.any_name = False  # whether the user's code computes the names that it looks up
        self.iterators: list[Any] = []  # native ones, whose place cannot be put back
        self.generators: list[Any] = []
        self.torch_generators: list[torch.Generator] = []
        self.sees_all = True  # false if something is too large, or a library's, and may hide state
        self.names = set(_ALWAYS)
        self.holders: list[Any] = []  # dicts, lists and sets
        self.by_name: set[int] = set()  # the holders that are an object's attributes
        self.variables: dict[tuple[int, Any], Callable[[], Any]] = {}  # globals and closures
        self.setters: dict[tuple[int, Any], Callable[[Any], None]] = {}  # of those, the user's
        self.may_catch = False  # whether the user's code handles any exception
        self.reads_sizes = False  # whether the user's code may learn the size of a batch
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        self._todo, seen = list(roots), dict(logs)
        while self._todo:
            value = self._todo.pop()
            if not isinstance(value, PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                if sight is not Sight.LAYERS or isinstance(value, nn.Module | Tensor | dict):
                    self._visit(value)

    def _visit(self, value: Any) -> None:
        if isinstance(value, private.OperatorMode):  # ours, behind a method that it wrapped
            return
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, _COLLECTIONS) and _count(value) > self.sight.value:
            self.hidden.append(value)
            self.sees_all = False
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
            self._todo += value.flat if value.dtype == object else ()
        elif isinstance(value, torch.Generator):
            self.torch_generators.append(value)
        elif isinstance(value, dict | list | deque | set | tuple):
            if not isinstance(value, tuple):
                self.holders.append(value)
            self._todo += value.values() if isinstance(value, dict) else value
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            if not isinstance(value, random.SystemRandom):
                self.generators.append(value)
        elif isinstance(value, torch.jit.ScriptModule):  # its attributes are not Python's
            self.variables[id(value), "training"] = partial(getattr, value, "training")
            self.sees_all = False
            self._todo += [*value.children(), *value.parameters(False), *value.buffers(False)]
        elif isinstance(value, ContextVar):
            self.variables[id(value), value.name] = partial(value.get, None)
            self._todo.append(value.get(None))
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType):
            self._todo += value.__self__, value.__func__
        elif isinstance(value, staticmethod | classmethod):
            self._todo.append(value.__func__)
        elif isinstance(value, property):
            self._todo.append(value.fget)
        elif isinstance(value, partial):
            self._todo += value.func, value.args, value.keywords
        elif isinstance(value, ModuleType):
            if rank(vars(value).get("__file__") or "<frozen>") == USER:
                self._attributes(vars(value))
            elif value.__name__.partition(".")[0] not in ("torch", "math", "numpy"):
                self.sees_all = False
                if self.sight is Sight.ALL:
                    self._attributes(vars(value))
        elif isinstance(value, type):
            if value not in nn.Module.__mro__ and value.__module__ != "builtins":
                self._attributes(vars(value))
                self._todo += value.__bases__
        elif hasattr(value, "__dict__") and not isinstance(value, logging.Logger):
            self._attributes(vars(value))
            self._todo.append(type(value))
            home = vars(sys.modules.get(type(value).__module__, sys)).get("__file__") or "<frozen>"
            self.sees_all &= isinstance(value, nn.Module) or rank(home) == USER
        elif hasattr(value, "__slots__"):
            fields = inspect.getmembers(type(value), inspect.ismemberdescriptor)
            found = {(id(value), name): partial(getattr, value, name, None) for name, _ in fields}
            self.variables |= found
            self._todo += [type(value), *map(call, found.values())]
            self.sees_all = False
        else:
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                self.iterators.append(value)
            is_function = isinstance(value, BuiltinFunctionType)
            self.sees_all &= is_function and isinstance(value.__self__, ModuleType | None)
            if self.sight is Sight.ALL:
                self._native(value)

    def _native(self, value: Any) -> None:
        """An object whose contents are not Python's."""
        if isinstance(value, BuiltinFunctionType):
            self._todo.append(value.__self__)
        elif not (callable(value) or hasattr(value, "__get__") or isinstance(value, _INERT)):
            try:
                pickle.dumps(value)
            except (TypeError, AttributeError, pickle.PicklingError):
                self.hidden.append(value)
            else:
                self.native.append(value)

    def _attributes(self, holder: Mapping[str, Any]) -> None:
        self.holders.append(holder)
        self.by_name.add(id(holder))
        for name, value in holder.items():
            (self._todo if name in self.names else self._unnamed[name]).append(value)

    def _function(self, function: FunctionType) -> None:
        names, loaded, imported = _names(function.__code__)
        for name in names - self.names:
            self._todo += self._unnamed.pop(name, [])
        self.names |= names
        cells = list(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        found = {(id(c), name): partial(getattr, c, "cell_contents", None) for name, c in cells}
        scope, kind = function.__globals__, rank(function.__code__.co_filename)
        if kind == USER:
            found |= {(id(scope), name): partial(scope.get, name) for name in loaded}
            package = f"{scope.get('__package__')}."  # for a relative import
            for name in (*imported, *((package + name).rstrip(".") for name in imported)):
                found[id(sys.modules), name] = partial(sys.modules.get, name)
            self.variables |= found
            self.setters |= {(id(scope), n): partial(scope.__setitem__, n) for n in loaded}
            self.setters |= {(id(c), n): partial(setattr, c, "cell_contents") for n, c in cells}
            self.may_catch |= bool(function.__code__.co_exceptiontable)
            self.reads_sizes |= not _SIZES.isdisjoint(names)
            self._attributes(vars(function))
            self.any_name |= "getattr" in loaded
        elif kind == LIBRARY:
            followed = _COLLECTIONS | Tensor if self.sight is Sight.ALL else ()
            self._todo += [
                v for v in map(scope.get, loaded) if isinstance(v, (FunctionType, followed))
            ]
            if self.sight is Sight.ALL:
                self.variables |= found | {(id(scope), n): partial(scope.get, n) for n in loaded}
        self._todo += [function.__defaults__, *map(call, found.values())]


class Watch:
    def __init__(self, roots: list[Any], sight: Sight) -> None:
        self.roots, self.sight = roots, sight
        self.excused: set[tuple[int, Any]] = set()
        self._logs: dict[int, Any] = {}
        self._reach: _Reach | None = None

    @property
    def generators(self) -> list[Any]:
        return self._reach.generators if self._reach else []

    @property
    def tensors(self) -> list[Tensor]:
        return self._reach.tensors if self._reach else []

    @property
    def torch_generators(self) -> list[torch.Generator]:
        return self._reach.torch_generators if self._reach else []

    @property
    def iterators(self) -> list[Any]:
        return self._reach.iterators if self._reach else []

    @property
    def sees_all(self) -> bool:
        return self._reach is not None and self._reach.sees_all

    @property
    def may_catch(self) -> bool:
        return self._reach is not None and self._reach.may_catch

    @property
    def reads_sizes(self) -> bool:
        return self._reach is not None and self._reach.reads_sizes

    @property
    def hidden(self) -> list[Any]:
        return self._reach.hidden if self._reach else []

    def start(self) -> "Watch":
        """Take things as they stand."""
        roots = [*self.roots, *private.global_hooks()]
        reach = self._reach = _Reach(roots, self._logs, self.sight)
        self._native = reach.native
        self._views = [h.values() if isinstance(h, Mapping) else h for h in reach.holders]
        self._getters, self._arrays = list(reach.variables.values()), reach.arrays
        self._dense = list(filter(has_memory, reach.tensors))
        self.homes = set(map(home, self._dense))
        self._array_copies = list(map(np.copy, reach.arrays))
        self._copies = list(map(items_of, reach.holders))
        self._variables = {slot: read() for slot, read in reach.variables.items()}
        self._first = self._objects = self._look()
        self._facts = self._measure()
        return self

    def _look(self) -> list[Any]:
        return [*chain.from_iterable(self._views), *map(call, self._getters)]

    def _are(self, objects: list[Any]) -> bool:
        """Whether the slots hold these very objects."""
        now = self._look()
        return len(now) == len(objects) and all(map(is_, now, objects))

    def _measure(self) -> list[Any]:
        contents = *map(np.ndarray.tobytes, self._arrays), *map(pickle.dumps, self._native)
        return [*private.tensor_facts(self._dense), *contents]

    def changes(self) -> list[Change]:
        """The slots that hold something else than at the start."""
        assert self._reach is not None
        reach, found = self._reach, list[Change]()
        if self._are(self._first):
            return found
        for holder, old in zip(reach.holders, self._copies, strict=True):
            new = items_of(holder) if holder or old else old
            for key in old.keys() | new.keys():
                if id(holder) not in reach.by_name or key in reach.names or reach.any_name:
                    # A list or a set is one slot, as its items move.
                    slot = id(holder), key if isinstance(holder, Mapping) else None
                    found.append(Change(slot, old.get(key, _ABSENT), new.get(key, _ABSENT)))
        found += [Change(s, old, reach.variables[s]()) for s, old in self._variables.items()]
        return [change for change in found if not _same(change.old, change.new)]

    def excuse_changes(self) -> None:
        """Overlook what has changed since the start. A collection that grew is a log or a cache."""
        assert self._reach is not None
        changes = self.changes()
        self.excused = {change.slot for change in changes}
        grown = {c.slot[0] for c in changes if c.old is _ABSENT} - self._reach.by_name
        for holder in (holder for holder in self._reach.holders if id(holder) in grown):
            if not any(isinstance(v, nn.Module | nn.Parameter) for v in items_of(holder).values()):
                self._logs[id(holder)] = holder
        if grown:
            self.start()

    def is_untouched(self) -> bool:
        """Whether every slot, named or not, still holds the very object that it started with."""
        return self._are(self._first) and self._measure() == self._facts

    def changed(self) -> bool:
        """Whether anything but an excused slot differs from the start, or nothing was started."""
        if self._reach is None or self._measure() != self._facts:
            return True
        if self._are(self._objects):
            return False
        if any(change.slot not in self.excused for change in self.changes()):
            return True
        self._objects = self._look()
        return False

    def undo(self) -> None:
        """Put back the containers, variables and arrays. Layers that were made meanwhile stay."""
        assert self._reach is not None
        changes, reach = self.changes(), self._reach
        if any(c.old is _ABSENT and isinstance(c.new, nn.Module | nn.Parameter) for c in changes):
            return
        touched = {change.slot[0] for change in changes}
        for holder, old in zip(reach.holders, self._copies, strict=True):
            if id(holder) in touched and isinstance(holder, dict | list | deque | set):
                refill(holder, old)
        for change in (change for change in changes if change.slot in reach.setters):
            reach.setters[change.slot](change.old)
        for array, values in zip(self._arrays, self._array_copies, strict=True):
            if array.flags.writeable and array.shape == values.shape:
                array[...] = values
