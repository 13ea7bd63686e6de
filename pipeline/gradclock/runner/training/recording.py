"""Noticing each update of a loop, which is the moment when it first uses a new gradient."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from gradclock import devices
from gradclock.runner.loops.steps import Backward, Listener, Steps, held_by_any
from gradclock.runner.training import batches, branches, draws, limits, rewriting, scores, settings
from gradclock.runner.training.clamps import Clamps
from gradclock.runner.training.clipping import Clips
from gradclock.runner.training.loops import Loops, Skip
from gradclock.runner.training.messages import Bounds, KeptWeights, Place, Strictness
from gradclock.runner.training.precision import Precision
from gradclock.runner.training.readouts import Readouts
from gradclock.runner.training.saved.restores import FinalTensors, Restores
from gradclock.runner.training.saved.saves import Changes, Saves
from gradclock.runner.training.saved.unread import Unread
from gradclock.runner.training.seeds import Seeds
from gradclock.runner.training.settings import Schedule, Settings
from gradclock.runner.training.state import State, Values, values_of
from gradclock.torch_ext import batch, private
from gradclock.torch_ext.gradient_reads import gradient_reads

_MOST_UNSEEN = 300  # steps in a row without an update, as when gradients accumulate
_TYPED_PASSES = 4  # the backward passes whose types are looked at


class Use(NamedTuple):
    """A tensor that is about to be updated."""

    tensor: Tensor
    gradient: Tensor
    scale: float = 1.0  # by which a GradScaler has left the gradient multiplied
    settings: Settings = {}  # of its optimizer's group


class Weight(NamedTuple):
    values: Values
    gradient: Values
    settings: Settings
    replacement: Values | None  # that every side goes on from instead


@dataclass
class Update:
    """What a loop did since its last update, and what it holds at this one."""

    place: Place
    loss: float
    batch: Values | None  # a sample of what a loader last gave
    dropouts: draws.Dropouts | None  # compiled code does not show them
    precisions: frozenset[str]
    rounding: float
    settings: Settings  # beside the optimizers', by their descriptions
    clipped: dict[str, float]  # the largest size that each of torch's clipping functions found
    schedules: list[Schedule] = field(default_factory=list)
    library_limits: Settings = field(default_factory=dict)
    counts: Settings = field(default_factory=dict)  # of the counters that a skip has moved
    thresholds: dict[str, object] = field(default_factory=dict)  # that no test has reached so far
    scores: dict[str, float] = field(default_factory=dict)  # that choose the best weights
    has_searched: bool = False
    weights: dict[str, Weight] = field(default_factory=dict)
    watched: dict[str, Values] = field(default_factory=dict)  # samples of the other state
    optional: frozenset[str] = frozenset()  # those of `watched` that an edit may do without
    copies: dict[str, bool] = field(default_factory=dict)  # of those: whether it is put aside
    skips_made: list[Skip] = field(default_factory=list)
    skip: Skip | None = None  # that the leader orders now


class Ending(NamedTuple):
    """What a loop holds when its script has ended."""

    place: Place
    weights: dict[str, Values]
    watched: dict[str, Values]
    counts: Settings
    held: FinalTensors
    readouts: dict[str, Values]
    dropped: int  # the elements that went through dropout since the last update
    unread: dict[Path, Unread]  # the files that hold no checkpoint


class Stretch(NamedTuple):
    """What the leader did before it waited, and leaves for the followers."""

    updates: list[Update]
    ending: Ending | None
    files: Changes
    kept_weights: KeptWeights


class Recorder(Listener):
    """What a leader and a follower share. Its hooks stay for the rest of the process."""

    def __init__(self, steps: Steps, strictness: Strictness) -> None:
        self.steps, self.stack, self.backward = steps, ExitStack(), ExitStack()
        seeds = Seeds(self.stack, lambda: self.count)
        self.state, self.draws = State(), draws.Draws(seeds)
        self.loops = Loops(steps)
        self.precision = Precision(self.stack, strictness >= Strictness.WITH_AUTOCAST)
        self.count = self.passes = 0  # of updates, and of backward passes
        self.is_waiting = False  # for the coordinator
        self.is_due = False  # whether there is a gradient that no update has used
        self.used: set[int] = set()  # the tensors of this update
        self.unnamed: dict[int, str] = {}
        self.losses: list[Tensor] = []
        self.batch: Values | None = None
        self.limits: dict[str, object] = {}  # of this update's clipping
        self.held: set[Tensor] = set()
        self.optimizer: Optimizer | None = None
        self.targets: tuple[Any, ...] = ()
        self._is_inside = False
        self._is_stepping = False  # whether an optimizer has stepped within this backward pass
        private.compile_for_checking()
        if strictness < Strictness.WITHOUT_REWRITING:
            rewriting.follow_loops(self.stack)
        self.stack.enter_context(steps.watching())
        self.batch_seeder = batches.BatchSeeder(self.stack, seeds, self.draws.note_loader_draw)
        self.stack.enter_context(gradient_reads(self._read))
        self.loops.watch_loaders(self.stack)
        self.clips = Clips(lambda name, limit: self.limits.setdefault(name, limit))
        self.clamps = Clamps(lambda: self.count)
        self.saves, self.restores = Saves(steps.world), Restores(self.stack)
        self.readouts = Readouts(self.stack, self._is_in_plain_code)

    def _is_in_plain_code(self) -> bool:
        return self.steps.is_in_the_loop and self.steps.is_between_phases and not self._is_inside

    def _place(self, step: int = 1, epochs: int = 0, is_end: bool = False) -> Place:
        world = self.steps.world
        rank = world.rank if world.size > 1 else -1
        return Place(self.count, step, epochs, self.loops.skipped, is_end, rank)

    @property
    def bounds(self) -> Bounds:
        return self.clamps.seen(bool(private.compilations()) or self.batch_seeder.notes.has_workers)

    def _own(self, file: Path) -> Path:
        """Each rank follows the leader's rank of the same number."""
        rank = self.steps.world.rank
        return file.with_name(f"{file.name}.rank{rank}") if rank else file

    def begin_update(self, update: Update, uses: list[Use]) -> None:
        raise NotImplementedError

    def use(self, uses: dict[str, Use]) -> None:
        raise NotImplementedError

    def wait(self) -> None:
        """Hand control back to the worker, until its next request."""
        self.is_waiting = True
        self.steps.suspend()

    def run(self) -> bool:
        """Let the loop go on until it waits. Returns false if its steps make no update."""
        self.is_waiting, unseen = False, 0
        while not self.is_waiting and unseen < _MOST_UNSEEN:
            count = self.count
            self.steps.resume(self)
            unseen = unseen + 1 if count == self.count else 0
        return self.is_waiting

    def note_model(self, number: int, model: nn.Module) -> None:
        self.state.note_model(number, model)
        self.precision.turn_tf32_off(devices.at(next(model.parameters()).device))

    def enter(self, phase: str, subject: Any) -> None:
        if isinstance(subject, Backward):
            if not self.passes:
                self.held = held_by_any()
            if self.passes < _TYPED_PASSES:
                self.precision.note_types(subject.roots)
            self.passes, self.targets = self.passes + 1, subject.targets
            self.losses += [
                root.detach().real.sum().cpu() for root in map(private.local_part, subject.roots)
            ]
            self.backward.enter_context(draws.in_backward())
        elif phase == "optimizer":
            self.optimizer = subject
            if not self.steps.has_closure:
                self._step(subject)

    def leave(self, phase: str, result: Any) -> None:
        if phase == "backward":
            self.backward.close()
            self.is_due, self._is_stepping = not self._is_stepping, False
            if result and not self.steps.has_optimizer:
                pairs = zip(self.targets, result, strict=False)
                self._use([Use(t, g) for t, g in pairs if isinstance(t, Tensor) and g is not None])
        elif phase == "closure" and self.optimizer:
            self._step(self.optimizer)
        elif phase == "data" and (tensors := batch.tensors(result)):
            self.batch = values_of(tensors[0], 32)

    def steps_in_backward(self, optimizer: Optimizer) -> None:
        self.is_due, self._is_stepping = not self._is_stepping, True
        self._step(optimizer)

    def _step(self, optimizer: Optimizer) -> None:
        """A fused optimizer is called even after an overflow, and unscales by itself."""
        if getattr(optimizer, "found_inf", None):
            return
        scale = getattr(optimizer, "grad_scale", None)
        factor, uses = 1.0 if scale is None else float(scale), []
        self._is_inside = True
        for group in optimizer.param_groups:
            chosen = settings.of_group(optimizer, group)
            uses += [Use(p, p.grad, factor, chosen) for p in group["params"] if p.grad is not None]
        self._use(uses)

    def _read(self, tensor: Tensor, gradient: Tensor) -> None:
        """Without an optimizer, the loop's own code updates the tensors whose gradient it reads."""
        if self._is_inside or not (self.steps.is_between_phases and self.passes):
            return
        self.clips.note_read()
        if not self.steps.has_optimizer and tensor not in self.held:
            self._use([Use(tensor, gradient)])

    def _use(self, uses: list[Use]) -> None:
        self._is_inside, local = True, private.local_part
        uses = [
            use._replace(tensor=local(use.tensor), gradient=local(use.gradient)) for use in uses
        ]
        try:
            if self.is_due and uses:
                self.is_due, self.used = False, set()
                if not self.count:
                    self.saves.begin()
                self.begin_update(self._update(), uses)
                self.count += 1
            if uses := [use for use in uses if id(use.tensor) not in self.used]:
                self.used.update(id(use.tensor) for use in uses)
                self.use(self._named(uses))
        finally:
            self._is_inside = False

    def look(self, update: Update, uses: list[Use], searches: bool) -> None:
        """Bring the state up to date, and note the schedulers and the limits in `update`."""
        if searches:
            self.state.find(use.tensor for use in uses)
        self.state.refresh()
        update.schedules = [settings.of_scheduler(n, s) for s, n in self.state.schedulers.items()]
        update.library_limits = self.state.library_limits
        update.scores = scores.values(self.state.numbers, self.state.best_scores)
        update.thresholds = limits.unreached(self.state.first_values) | branches.idle_settings()
        if not self.clips.called:
            update.thresholds["the number of clamps on its gradients"] = limits.gradient_clamps()
        update.thresholds["the number of early exits from its loop"] = self.loops.exits

    def _named(self, uses: list[Use]) -> dict[str, Use]:
        """A tensor that no variable leads to is named by its shape and its place in the update."""
        tensors = [use.tensor for use in uses]
        if any(not self.state.name_of(t) and id(t) not in self.unnamed for t in tensors):
            self.state.find(tensors)
            self.state.refresh()
        named = {}
        for number, use in enumerate(uses, len(self.used) - len(uses) + 1):
            if not (name := self.state.name_of(use.tensor)):
                described = f"weight {number} of the update, of shape {tuple(use.tensor.shape)}"
                name = self.unnamed.setdefault(id(use.tensor), described)
            named[name] = use
        return named

    def _update(self) -> Update:
        self.precision.turn_tf32_off(self.steps.device)
        self.loops.note_update(self.state.numbers)
        if finished := self.loops.finished:
            self.limits["the number of updates in an epoch or a round"] = finished[0].updates
        step = len(self.steps.history) + (self.steps.has_optimizer or self._is_stepping)
        update = Update(
            place=self._place(step, self.loops.epochs),
            loss=sum(float(loss) for loss in self.losses),
            batch=self.batch,
            dropouts=None if private.compilations() else self.draws.counts,
            precisions=frozenset(self.precision.asked),
            rounding=self.precision.rounding,
            settings=self.limits,
            clipped=self.clips.sizes,
            counts=self.loops.counts,
            skips_made=self.loops.carried_out,
        )
        self.losses, self.batch, self.limits, self.loops.carried_out = [], None, {}, []
        self.clips.sizes = {}
        self.draws.count_anew()
        self.readouts.found.clear()
        self.restores.forget()
        return update
