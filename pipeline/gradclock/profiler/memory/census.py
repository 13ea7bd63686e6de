"""What a paused loop's variables keep: tensors, their graphs, arrays and Python's containers."""

import gc
import sys
import tracemalloc
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from gradclock.profiler.memory.tracker import described, is_borrowed, storages
from gradclock.torch_ext import private
from gradclock.torch_ext.frames import HIDDEN, USER, Line, rank, rank_of

Path = tuple[str, ...]  # such as ("agent", ".memory", "[...]")
ITEM = "[...]"
_MOST_OBJECTS = 150_000
_MOST_ITEMS, _MOST_INNER_ITEMS, _NEWEST = 256, 16, 8  # of a container. The others count as these.
_NODE_BYTES, _TENSOR_BYTES = 500, 300  # about what torch takes on the host for each
_PLAIN = str, bytes, bytearray, int, float, complex, bool, type(None)
_CLOSED = ModuleType, FrameType, CodeType
_CACHED = type(cache(len))


class Size(NamedTuple):
    nbytes: float = 0
    on_device: float = 0  # the part of it that is not the host's
    in_graph: float = 0  # the part that only an autograd graph holds
    unviewed: float = 0  # the part of a storage outside the view that keeps it
    items: float = 0  # in containers that were not reached by a sample, and old autograd nodes

    def on(self, device: str) -> float:
        """The bytes that count on that kind of device."""
        return self.nbytes if device == "cpu" else self.on_device


class Piece(NamedTuple):
    """A storage or an array. It stands for `weight` of its like."""

    memory: Any
    nbytes: int
    kind: str  # of its device
    path: Path
    weight: float
    what: str
    in_graph: bool = False
    holder: Any = None  # the first tensor or array that led to it
    viewed: int = 0  # the bytes of it that that one shows
    is_shared: bool = False  # whether another did too


class _Item(NamedTuple):
    value: Any
    path: Path
    weight: float = 1
    in_graph: bool = False
    is_sampled: bool = False


def name_of(path: Path) -> str:
    return "".join(path).removesuffix(ITEM)


def _is_users(module: object) -> bool:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return isinstance(file, str) and rank(file) == USER


def variables(frames: Iterable[FrameType]) -> Iterator[tuple[str, Any]]:
    """Those of the user's frames, outermost first, of their modules, and of libraries' frames."""
    frames = list(frames)
    for frame in (frame for frame in frames if rank_of(frame) == USER):
        yield from [*frame.f_globals.items(), *frame.f_locals.items()]
    for module in filter(_is_users, list(sys.modules.values())):
        yield from ((f"{module.__name__}.{name}", x) for name, x in list(vars(module).items()))
    for frame in (frame for frame in frames if HIDDEN < rank_of(frame) < USER):
        for name, value in frame.f_locals.items():
            yield type(value).__name__ if name == "self" else name, value


@cache
def _is_ours(module: str) -> bool:
    home = module.split(".")
    return home[0] == "greenlet" or home[:2] in (["gradclock", "profiler"], ["gradclock", "runner"])


def _attributes(value: object) -> dict[Any, Any]:
    """Past any `__getattr__` of its own."""
    with suppress(AttributeError):
        return dict(object.__getattribute__(value, "__dict__"))
    return {}


class Census:
    """`made_at` knows the line that made a storage. Nodes numbered below `old_nodes` are old.

    The roots that are named in `last` get only what no other leads to.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, Any]],
        made_at: Callable[[UntypedStorage], Line | None] = lambda storage: None,
        old_nodes: int = 0,
        last: Container[str] = (),
    ) -> None:
        self.made_at, self.old_nodes, self.is_whole = made_at, old_nodes, True
        self.own: dict[Path, np.ndarray] = defaultdict(lambda: np.zeros(len(Size._fields)))
        self.makers: dict[Path, Counter[Line]] = defaultdict(Counter)  # with their bytes
        self.bounds: dict[Path, float] = {}  # how full each container is that has a limit
        self.pieces: dict[int, Piece] = {}  # by the memory's id
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self._seen: dict[int, Any] = {}
        self._counted: dict[int, tuple[Path, np.ndarray, float]] = {}  # of samples, by id
        self._graphs: deque[_Item] = deque()  # they come last, to show what only they hold
        items = [_Item(value, (name,)) for name, value in roots if name[:2] != "__"]
        waiting = deque(item for item in items if item.path[0] not in last)
        postponed = deque(item for item in items if item.path[0] in last)
        while waiting or self._graphs or postponed:
            item = (waiting or self._graphs or postponed).popleft()
            if id(item.value) in self._seen:
                self._count_once(id(item.value))
                continue
            if len(self._seen) > _MOST_OBJECTS:
                self.is_whole = False
                break
            self._seen[id(item.value)] = item.value
            waiting += self._visit(item)
        self._seen.clear()

    def sizes(self, least: float) -> dict[Path, Size]:
        """Each path with all that is under it."""
        totals: dict[Path, Any] = defaultdict(float)
        for path, size in self.own.items():
            for length in range(1, len(path) + 1):
                totals[path[:length]] = totals[path[:length]] + size
        return {path: Size(*size.tolist()) for path, size in totals.items() if size[0] >= least}

    def _count(self, item: _Item, memory: object, nbytes: float, *parts: float) -> None:
        on_device, unviewed = parts or (0, 0)
        size = np.array([nbytes, on_device, nbytes * item.in_graph, unviewed, 0])
        self.own[item.path] += item.weight * size
        if item.weight > 1:
            self._counted[id(memory)] = item.path, size, item.weight
        for frame in reversed(tracemalloc.get_object_traceback(memory) or ()):
            if rank(frame.filename) == USER:
                self.makers[item.path][frame.filename, frame.lineno] += int(nbytes)
                break

    def _count_items(self, item: _Item, count: int) -> None:
        if not item.is_sampled:
            self.own[item.path] += Size(items=count)

    def _some(self, items: list[Any], item: _Item) -> Iterator[_Item]:
        """The newest items, and a sample that stands for the others."""
        self._count_items(item, len(items))
        is_long = len(items) > (_MOST_INNER_ITEMS if item.is_sampled else _MOST_ITEMS)
        inner = item._replace(path=(*item.path, ITEM), is_sampled=item.is_sampled or is_long)
        older, newest = (items[:-_NEWEST], items[-_NEWEST:]) if is_long else ([], items)
        wanted = _MOST_INNER_ITEMS if item.is_sampled else _MOST_ITEMS
        sample = older[:: (2 * len(older) // wanted) | 1]  # odd, as items may come in pairs
        yield from (inner._replace(value=each) for each in newest)
        for each in sample:
            yield inner._replace(value=each, weight=item.weight * len(older) / len(sample))

    def _count_once(self, key: int) -> None:
        """What several items of a sample share stands for nothing but itself."""
        if counted := self._counted.pop(key, None):
            path, size, weight = counted
            self.own[path] -= (weight - 1) * size
            if key in self.pieces:
                self.pieces[key] = self.pieces[key]._replace(weight=1)

    def _piece(self, item: _Item, piece: Piece, viewed: int) -> None:
        if id(piece.memory) in self.pieces:
            self._count_once(key := id(piece.memory))
            self.pieces[key] = self.pieces[key]._replace(is_shared=True)
            return
        piece = piece._replace(in_graph=item.in_graph, holder=item.value, viewed=viewed)
        self.pieces[id(piece.memory)], nbytes = piece, piece.nbytes
        unviewed = 0 if item.in_graph else max(0, nbytes - viewed)
        self._count(item, piece.memory, nbytes, nbytes * (piece.kind != "cpu"), unviewed)

    def _tensor(self, item: _Item) -> Iterator[_Item]:
        tensor = item.value
        self._count(item, tensor, _TENSOR_BYTES)
        for storage in storages(tensor):
            kind, nbytes = tensor.device.type, storage.nbytes()
            if line := self.made_at(storage):
                self.makers[item.path][line] += nbytes
            if kind != "meta" and not storage.filename:
                piece = Piece(storage, nbytes, kind, item.path, item.weight, described(tensor))
                if not (
                    is_borrowed(storage) and self._is_known_address(storage.data_ptr(), nbytes)
                ):
                    self._piece(item, piece, tensor.numel() * tensor.itemsize)
        if tensor.grad_fn is not None:
            self._graphs.append(item._replace(value=tensor.grad_fn, in_graph=True))
        elif (gradient := private.gradient_of(tensor)) is not None:
            yield item._replace(value=gradient, path=(*item.path, ".grad"))

    def _is_known_address(self, address: int, nbytes: int) -> bool:
        """A tensor and an array may share their memory."""
        key = -hash((address, nbytes))
        is_known, self._seen[key] = key in self._seen, None
        return is_known

    def _array(self, item: _Item) -> Iterator[_Item]:
        array = owner = item.value
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if owner.base is not None:  # a tensor, or a mapped file
            yield item._replace(value=owner.base)
        elif id(owner) in self.pieces or not self._is_known_address(
            owner.ctypes.data, owner.nbytes
        ):
            what = f"a {'×'.join(f'{n:,}' for n in owner.shape)} array of {owner.dtype}"
            self._piece(
                item, Piece(owner, owner.nbytes, "cpu", item.path, item.weight, what), array.nbytes
            )
        if array.dtype == object:
            yield from self._some(array.ravel().tolist(), item)

    def _node(self, item: _Item) -> Iterator[_Item]:
        node = item.value
        self._count(item, node, _NODE_BYTES)
        self._count_items(item, private.sequence_number(node) < self.old_nodes)
        parents = [parent for parent, _ in node.next_functions if parent is not None]
        for each in (*parents, *private.saved_by(node), *_attributes(node).values()):
            yield item._replace(value=each)

    def _dict(self, item: _Item) -> Iterator[_Item]:
        table = dict(dict.items(item.value))
        if len(table) > _MOST_ITEMS or not all(type(key) is str for key in table):
            yield from self._some(list(table.values()), item)
            yield from self._some(list(table), item)
        elif item.path[-1][1:] in private.MODULE_TABLES:
            yield from self._named(table, item._replace(path=item.path[:-1]))
        else:
            self._count_items(item, len(table))
            for key, value in table.items():
                yield item._replace(value=value, path=(*item.path, f"[{key!r}]"))

    def _named(self, table: dict[Any, Any], item: _Item) -> Iterator[_Item]:
        for name, value in table.items():
            if type(value) not in (int, float, bool, type(None)) and str(name)[:2] != "__":
                label = f"[{name}]" if str(name).isdigit() else f".{name}"
                yield item._replace(value=value, path=(*item.path, label))

    def _visit(self, item: _Item) -> Iterable[_Item]:
        value, kind = item.value, type(item.value)
        if issubclass(kind, Tensor):
            return self._tensor(item)
        if issubclass(kind, np.ndarray):
            return self._array(item)
        if item.in_graph and hasattr(kind, "next_functions"):
            return self._node(item)
        if issubclass(kind, _CLOSED) or _is_ours(str(kind.__module__)):
            return ()
        if issubclass(kind, type):
            is_users = value.__module__ == "__main__" or _is_users(
                sys.modules.get(value.__module__)
            )
            return self._named(dict(vars(value)), item) if is_users else ()
        if kind is FunctionType:
            if rank(value.__code__.co_filename) != USER:
                return ()
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            return self._named({**vars(value), **dict(cells), "defaults": value.__defaults__}, item)
        if kind in _PLAIN or kind in (dict, list, tuple, set, deque):
            self._count(item, value, sys.getsizeof(value))
        return () if kind in _PLAIN else self._within(item)

    def _within(self, item: _Item) -> Iterator[_Item]:
        value, kind = item.value, type(item.value)
        if issubclass(kind, nn.Module):
            self.modules.append(value)
        elif issubclass(kind, Optimizer):
            self.optimizers.append(value)
        elif issubclass(kind, deque) and value.maxlen:
            self.bounds[item.path] = len(value) / value.maxlen
        elif kind is _CACHED and (info := value.cache_info()).maxsize:
            self.bounds[item.path] = info.currsize / info.maxsize
        attributes = _attributes(value)
        yield from self._named(attributes, item)
        if issubclass(kind, dict):
            yield from self._dict(item)
        elif not attributes or issubclass(kind, list | deque) or kind is _CACHED:
            inside = gc.get_referents(value)
            if kind is _CACHED:  # each entry also leads to its own class
                inside = [each for each in inside if not isinstance(each, type)]
            is_reversed = issubclass(kind, list | tuple)
            yield from self._some(inside[::-1] if is_reversed else inside, item)
