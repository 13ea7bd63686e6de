"""Taking the steps that show a loop's memory, and a census between some others."""

import tracemalloc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor, UntypedStorage

from gradclock.profiler.allocations import tracing_python
from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.following import Following
from gradclock.profiler.length import Length, length_of
from gradclock.profiler.memory import lasting, uses
from gradclock.profiler.memory.blocks import BEFORE, NEVER, NOWHERE, ON_THE_HOST, Block, Window
from gradclock.profiler.memory.census import Census, Path, Size, name_of, variables
from gradclock.profiler.memory.findings import Waste
from gradclock.profiler.memory.growth import LEAST_BYTES, WORKERS, Count
from gradclock.profiler.memory.tracker import Tracker, described, storages
from gradclock.profiler.stepper import Stepper
from gradclock.profiler.timeline import Timeline
from gradclock.profiler.upcoming import Upcoming
from gradclock.runner.loops import limits
from gradclock.torch_ext import batch, private
from gradclock.torch_ext.frames import Line
from gradclock.torch_ext.weights import held_by

SPACING = 1.4  # times the steps so far, from one census to the next
_FRAMES = 4  # of the stack, that are kept with an object of Python's
_ROLE_OF_PHASE = {"data": "data", "transfer": "data", "optimizer": "optimizer", "backward": "other"}


class _Lines(Timeline):
    """It tells the tracker of NumPy's and Python's memory, line by line."""

    tracker: Tracker
    held = 0  # by tracemalloc's count, at the latest mark

    def _mark(self, ours: bool = False) -> None:
        tracker, (held, highest) = self.tracker, tracemalloc.get_traced_memory()
        if self.places and self.places[-1]:
            tracker.note_host_bytes(highest - tracker.own_bytes, held - tracker.own_bytes)
            held_before = held
        else:  # we were at work
            held_before = self.held if self.places else held
        super()._mark(ours)
        tracemalloc.reset_peak()
        self.held = tracemalloc.get_traced_memory()[0]
        tracker.own_bytes += self.held - held_before

    def leave(self) -> None:
        super().leave()
        self.graph, self.fresh = {}, []  # or we would keep what the loop lets go of

    def here(self) -> Spot:
        """As yet its node holds the mark, from which the step's end tells the phase."""
        site = (self.places[-1] or (self.site,))[0] if self.places else self.site
        return Spot(site, "", str(len(self.places) - 1))


def frames_of(frame: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    return [*frames_of(frame.f_back), frame] if frame else []


class MemoryWatch:
    """`named` gives what a factory holds, which is in no frame of the user's."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self.steps = stepper, stepper.steps
        self.named: Callable[[], Iterable[tuple[str, Any]]] = tuple
        self.windows: list[Window] = []
        self.counts: list[Count] = []
        self.uncut = 0  # of those, before an epoch was cut short
        self.makers: dict[Path, Counter[Line]] = defaultdict(Counter)
        self.is_too_much = False  # for a census
        self.code = Upcoming(None)
        self.length = Length()
        self.lasting: list[Waste] = []
        self.old_nodes = 0  # the number of the first autograd node since the latest count
        self.unkept_rate = 0.0  # the bytes that each step adds, and that no census sees
        self.limits: dict[str, float] = {}  # that the user gave, by kind of device
        self._before = len(self.steps.history)

    @property
    def step(self) -> int:
        """Counted from the start of this watch."""
        return len(self.steps.history) - self._before

    def _roots(self, frames: Iterable[FrameType]) -> list[tuple[str, Any]]:
        loaders = [("a loader", loader) for loader in self.steps.iterations.loaders]
        named = variables(frames or frames_of(self.steps.loop.gr_frame))
        return [*self.named(), *named, *loaders]

    def census(self, tracker: Tracker | None = None, frames: Iterable[FrameType] = ()) -> Census:
        """Of the loop as it stands, or of these frames."""

        def made_at(storage: UntypedStorage) -> Line | None:
            block = tracker and tracker.block_of(storage)
            return block.spot.site[:2] if block and block.is_new else None

        census = Census(self._roots(frames), made_at, self.old_nodes)
        self.is_too_much |= not census.is_whole
        for path, lines in census.makers.items():
            for length in range(1, len(path) + 1):
                self.makers[path[:length]] += lines
        if census.is_whole and not (self.counts and self.counts[-1].step == self.step):
            self.counts.append(
                Count(self.step, census.sizes(LEAST_BYTES) | self._workers(), census.bounds)
            )
            self.old_nodes = private.next_sequence_number()
            self.uncut += not self.steps.iterations.was_cut
        return census

    def _workers(self) -> dict[Path, Size]:
        return {WORKERS: Size(limits.in_workers())} if self.steps.iterations.workers[0] else {}

    def read_the_code(self) -> None:
        """While the loop is paused in a usual step."""
        self.code = Upcoming(self.steps.loop.gr_frame)
        if self.steps.finds_ends:
            self.length = length_of(self.steps, self.code)

    def look(self, now: bool = False, tracker: Tracker | None = None) -> None:
        """Take a census if one is due, or else `now`."""
        is_due = self.counts and self.step >= SPACING * self.counts[-1].step
        if (
            (now or is_due)
            and (self.windows or tracker)
            and not (self.is_too_much or self.steps.ended)
        ):
            self.census(tracker)

    def _roles(self, census: Census) -> Iterator[tuple[Tensor, str, Site]]:
        stepper = self.stepper
        homes = {}
        for module in census.modules:
            site = stepper.modules.get(id(module)) or stepper.makers.site(module, NOWHERE.site)
            for tensor in (*module.parameters(False), *module.buffers(False)):
                homes[id(tensor)] = tensor, site
        for optimizer in {*census.optimizers, *self.steps.optimizers}:
            site = stepper.makers.site(optimizer, NOWHERE.site)
            homes = {id(weight): (weight, site) for weight in held_by(optimizer)} | homes
            yield from ((x, "optimizer", site) for x in batch.tensors([*optimizer.state.values()]))
        for tensor, site in homes.values():
            yield tensor, "weights", site
            if tensor.is_leaf and (gradient := private.gradient_of(tensor)) is not None:
                yield gradient, "gradients", site

    def adopt(self, tracker: Tracker, census: Census, are_missing: bool = True) -> set[Block]:
        """Give blocks their roles and keepers, and add any that `are_missing`. Returns them all."""
        found = set()
        for tensor, role, site in self._roles(census):
            for storage in storages(tensor):
                if not (block := tracker.block_of(storage)):
                    block = Block(storage.nbytes(), what=described(tensor), last_read=BEFORE)
                    tracker.add(block, tensor.device.type, storage)
                block.role, block.spot = role, block.spot if block.is_new else Spot(site, "")
                found.add(block)
        for piece in census.pieces.values():
            is_storage = isinstance(piece.memory, UntypedStorage)
            if not (block := tracker.block_of(piece.memory)) and are_missing:
                role = "activations" if piece.in_graph else "data"
                block = Block(piece.nbytes, role=role, what=piece.what)
                block.last_read = BEFORE if is_storage else NEVER
                tracker.add(block, piece.kind, piece.memory)
            if block:
                block.keeper = block.keeper or name_of(piece.path)
                found.add(block)
                if piece.weight > 1 and are_missing and block.role in ("data", "activations"):
                    others = int((piece.weight - 1) * piece.nbytes)
                    found.add(
                        tracker.add(Block(others, role=block.role, keeper=block.keeper), piece.kind)
                    )
        return found

    def _step(self, tracker: Tracker) -> Timeline:
        stepper = self.stepper
        timeline = _Lines(stepper.modules, stepper.default, usual=stepper.usual_lines)
        timeline.tracker, timeline.on_loss, tracker.where = (
            tracker,
            tracker.note_graph,
            timeline.here,
        )
        following, first = Following(timeline, stepper.makers, self.steps), tracker.now
        following.on_batch = lambda item: tracker.fetched(batch.tensors(item))
        following.on_update = lambda: self._note_gradients(tracker)
        with stepper.anomaly.held_off(), tracker.watching():
            stepper.advance(following)

        def placed(spot: Spot) -> Spot:
            return timeline.spot(int(spot.node)) or Spot(spot.site, "other")

        for block in (block for block in tracker.blocks if block.born > first):
            block.spot = placed(block.spot)
        tracker.phases = [
            (moment, placed(spot)) for moment, spot in tracker.phases if moment > first
        ]
        return timeline

    def _note_gradients(self, tracker: Tracker) -> None:
        for weight in (w for optimizer in self.steps.optimizers for w in held_by(optimizer)):
            if (gradient := private.gradient_of(weight)) is not None:
                for block in filter(None, map(tracker.block_of, storages(gradient))):
                    block.role = "gradients"

    def window(self, tracker: Tracker, first: int, last: int) -> Window:
        tracker.close()
        kind = self.steps.device.kind
        blocks = [b for b, place in tracker.blocks.items() if place == kind and b.freed > first]
        for block in (block for block in blocks if not block.role):
            is_tensor = block.is_new and block.what != ON_THE_HOST
            otherwise = "activations" if is_tensor else "other" if block.is_new else "data"
            block.role = _ROLE_OF_PHASE.get(block.spot.phase, otherwise)
        return Window(blocks, first, last, self.step, tracker.phases, tracker.process_bytes)

    def look_at_what_lasts(self) -> None:
        """Once, early on."""
        dead = uses.unnamed(self.code, self.steps.loop.gr_frame)
        self.lasting = lasting.wastes(self._roots(()), self.code, dead, self.steps.device.kind)

    def track(self, lead_in: bool) -> list[Timeline]:
        """Follow one step. One more before it, as a `lead_in`, shows who made what is left over."""
        if not self.windows:
            self.read_the_code()
        tracker, timelines = Tracker(lambda: self.steps.device, lambda: NOWHERE), []
        held = self.adopt(tracker, self.census())
        with tracing_python(_FRAMES):
            if lead_in:
                timelines.append(self._step(tracker))
            first, tracker.most = tracker.now, 0
            timelines.append(self._step(tracker))
            last, census = tracker.now, self.census(tracker)
        still_held = self.adopt(tracker, census, are_missing=False)
        if lead_in and census.is_whole:  # our own look at a frame keeps its variables
            for block in (b for b in held - still_held if b.freed > last and b.what):
                block.freed = first
        _end_as_their_forerunners(list(tracker.blocks), first, last)
        self.windows.append(self.window(tracker, first, last))
        return timelines


def _end_as_their_forerunners(blocks: list[Block], first: int, last: int) -> None:
    """What the step leaves over is not read again, if its like from the step before was not."""
    left_over = [block for block in blocks if BEFORE < block.born <= first < block.freed]
    unread = {(b.spot, b.nbytes) for b in left_over if b.last_read <= first and b.freed <= last}
    unread -= {(b.spot, b.nbytes) for b in left_over if b.last_read > first or b.freed > last}
    for block in (block for block in blocks if block.born > first and block.freed == NEVER):
        block.freed = last + 1 if (block.spot, block.nbytes) in unread else NEVER
