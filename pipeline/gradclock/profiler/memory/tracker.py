"""Following each storage from the operator that makes it to its end."""

import sys
import tracemalloc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gradclock.devices import Device
from gradclock.profiler.charges import Spot
from gradclock.profiler.flow import unseen
from gradclock.profiler.memory.blocks import BEFORE, NEVER, ON_THE_HOST, Block
from gradclock.profiler.operators import is_view, tensors_in
from gradclock.torch_ext import private

_PICKING = "index", "index_select", "gather", "embedding", "take", "masked_select"
_LEAST_HOST_BYTES = 1 << 20  # NumPy's and Python's memory is followed in steps of this


def storages(tensor: Tensor) -> list[UntypedStorage]:
    if tensor.is_sparse:
        return [part.untyped_storage() for part in private.sparse_parts(tensor)]
    is_plain = tensor.layout == torch.strided and not private.is_transformed(tensor)
    return [tensor.untyped_storage()] if is_plain and private.has_storage(tensor) else []


def is_borrowed(storage: UntypedStorage) -> bool:
    """Whether its memory may be an array's, or a file's."""
    return storage.device.type == "cpu" and not (storage.resizable() or storage.is_shared())


def described(tensor: Tensor) -> str:
    shape = "×".join(f"{size:,}" for size in tensor.shape) if not tensor.is_nested else "nested"
    return f"a {shape or 1} tensor of {str(tensor.dtype).removeprefix('torch.')}"


class Tracker(private.OperatorMode):
    """`where` tells which line is running, and in which phase."""

    def __init__(self, device: Callable[[], Device], where: Callable[[], Spot]) -> None:
        super().__init__()
        self.device, self.where = device, where
        self.now, self.extensions = BEFORE, unseen.extensions()
        self.blocks: dict[Block, str] = {}  # each with its kind of device
        self.phases: list[tuple[int, Spot]] = []
        self.ran: dict[int, int] = {}  # by an autograd node's number: when it last ran
        self.failed: tuple[Exception, int, Spot, str] | None = None  # an operator, by its name
        self.held = self.most = self.process_bytes = 0  # the last is from when `most` was held
        self.own_bytes = 0  # that tracemalloc has counted of our records
        self._live: dict[int, tuple[Block, object]] = {}  # by a storage's id, with a weak reference
        self._arrays: list[Block] = []  # that are still held, oldest first
        self._nodes: set[int] = set()  # whose saved tensors are known

    def block_of(self, storage: object) -> Block | None:
        return self._live.get(id(storage), (None,))[0]

    def add(self, block: Block, kind: str, storage: object = None) -> Block:
        self.blocks[block] = kind
        self.held += block.nbytes
        if storage is not None:
            ends = weakref.ref(storage, partial(self._end, id(storage)))
            self._live[id(storage)] = block, ends
        return block

    def _end(self, key: int, *_: object) -> None:
        self._free(self._live.pop(key)[0])

    def _free(self, block: Block) -> None:
        self.now += 1
        block.freed, self.held = self.now, self.held - block.nbytes

    def _new(self, nbytes: int, what: str) -> Block:
        self.now += 1
        spot = self.where()
        if not self.phases or self.phases[-1][1] != spot:
            self.phases.append((self.now, spot))
        return Block(nbytes, self.now, spot=spot, what=what)

    def _note_height(self) -> None:
        if self.held > 1.01 * self.most:
            self.most, self.process_bytes = self.held, self.device().held_bytes()

    def note_host_bytes(self, highest: int, held: int) -> None:
        """What NumPy and Python hold of their new memory, and the most since the last call."""
        for level in (highest, held):
            extra = level - sum(block.nbytes for block in self._arrays)
            while extra <= -_LEAST_HOST_BYTES and self._arrays:
                nearest = min(self._arrays[-16:], key=lambda block: abs(block.nbytes + extra))
                self._arrays.remove(nearest)
                self._free(nearest)
                extra += nearest.nbytes
            if extra >= _LEAST_HOST_BYTES:
                self._arrays.append(self.add(self._new(extra, ON_THE_HOST), "cpu"))
                self._note_height()

    def _blocks_of(self, tensor: Tensor, is_new: bool, maker: str = "") -> Iterator[Block]:
        for storage in storages(tensor):
            block, nbytes = self.block_of(storage), storage.nbytes()
            if block and is_new and block.nbytes < nbytes:  # it was resized
                self._end(id(storage))
                block = None
            if not (block or is_borrowed(storage)):
                what = described(tensor) + (f" from `{maker.strip('_')}`" if maker else "")
                block = self._new(nbytes, what) if is_new else Block(nbytes, what=what)
                self.add(block, tensor.device.type, storage).last_read = block.born
            if block:
                yield block

    def note_exit(self, tensor: Tensor) -> None:
        """Python reads it, and may go on doing so."""
        for block in filter(None, map(self.block_of, storages(tensor))):
            block.last_read = NEVER

    def _all_may_leave(self) -> None:
        for block, _ in list(self._live.values()):
            block.last_read = NEVER

    def note_graph(self, tensor: Tensor) -> None:
        """Enter what its autograd nodes save. That is known only once their operators are over."""
        waiting = [tensor.grad_fn]
        while waiting:
            node = waiting.pop()
            if node is None or (number := private.sequence_number(node)) in self._nodes:
                continue
            self._nodes.add(number)
            for saved in tensors_in(*private.saved_by(node)):
                for block in filter(None, map(self.block_of, storages(saved))):
                    block.savers.append(number)
            waiting += [parent for parent, _ in node.next_functions]

    def _before(self, name: str, given: Sequence[Tensor]) -> None:
        self.now += 1
        if node := private.running_node():
            self.ran[private.sequence_number(node)] = self.now
        for tensor in given:
            if tensor.requires_grad and not node and name != "detach":  # as a node saves it
                self.note_graph(tensor)

    def _after(self, name: str, op: Any, given: Sequence[Tensor], made: Sequence[Tensor]) -> None:
        read = [list(self._blocks_of(tensor, is_new=name == "lift_fresh")) for tensor in given]
        for tensor in made:
            list(self._blocks_of(tensor, is_new=True, maker=name))
        for place, tensor in enumerate(() if is_view(op) else given):
            part = made[0] if name in _PICKING and place == 0 else tensor
            for block in read[place]:
                block.last_read = max(block.last_read, self.now)
                block.read_bytes += part.numel() * tensor.itemsize
        self._note_height()

    def handle(self, name: str, op: Any, args: tuple, kwargs: dict) -> Any:
        tracer, traced = sys.gettrace(), tracemalloc.get_traced_memory()[0]
        sys.settrace(None)
        try:
            self._before(name, given := tensors_in(*args, *kwargs.values()))
            result = op(*args, **kwargs)
            made = tensors_in(*result) if type(result) is tuple else tensors_in(result)
            self._after(name, op, given, made)
            return result
        except RuntimeError as error:
            self.failed = error, self.now, self.where(), name
            raise
        finally:
            self.own_bytes += tracemalloc.get_traced_memory()[0] - traced
            sys.settrace(tracer)

    def fetched(self, tensors: Sequence[Tensor]) -> None:
        """A loader's workers make a batch with no operator of this process."""
        for tensor in tensors:
            list(self._blocks_of(tensor, is_new=True))

    @contextmanager
    def watching(self) -> Iterator[None]:
        def on_read(name: str, tensor: Tensor) -> None:
            if name not in (*unseen.ONE_VALUE, "untyped_storage"):
                self.note_exit(tensor)

        with (
            unseen.python_reads(on_read),
            unseen.watching(self.extensions, self._all_may_leave),
            self,
        ):
            yield

    def forget_the_past(self) -> int:
        """Drop the blocks that have ended. Returns the moment."""
        self.blocks = {block: kind for block, kind in self.blocks.items() if block.freed == NEVER}
        self.phases, self.failed = [], None
        return self.now

    def close(self) -> None:
        """Stop following the storages, and settle what backward needed."""
        self._live.clear()
        for block in (block for block in self.blocks if block.savers):
            runs = [self.ran[node] for node in block.savers if node in self.ran]
            block.is_for_no_backward = not runs
            block.last_read = max([block.last_read, *runs])
