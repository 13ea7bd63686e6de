"""An edit's or a control's side of the check: it measures itself against the leader's updates."""

import math
import pickle
from collections import deque
from pathlib import Path

import numpy as np

from gradclock.errors import BadInput
from gradclock.runner import edits
from gradclock.runner.loops.steps import Ended, Finished, Steps
from gradclock.runner.training import branches, kept, scores, settings
from gradclock.runner.training.loops import Skip
from gradclock.runner.training.messages import (
    Followed,
    Part,
    Strictness,
)
from gradclock.runner.training.notes import Notes, relative
from gradclock.runner.training.other_ranks import OtherRank
from gradclock.runner.training.pairing import pair
from gradclock.runner.training.precision import FLOAT32
from gradclock.runner.training.recording import Ending, Recorder, Stretch, Update, Use, Weight
from gradclock.runner.training.saved.contents import Severity
from gradclock.runner.training.saved.files import FileComparison
from gradclock.runner.training.saved.restores import held_elsewhere, missing_at_end
from gradclock.runner.training.scaling import Scaling
from gradclock.runner.training.settings import Settings
from gradclock.runner.training.state import Values, norm, shaped_like, values_of
from gradclock.runner.training.tensors import TensorComparison
from gradclock.torch_ext import private
from gradclock.torch_ext.batch import is_writable

_NUDGE = 8 * FLOAT32  # more than another kernel's rounding, so that a control errs more than it
_SMALL = 1e-3  # of the whole gradient. A smaller tensor's error is measured against this.
_CANCELLED = 0.1  # of a gradient. If a nudge moves it that far, it is nothing but rounding.
_CANCELLED_ERROR = 1e-4  # of the whole gradient. Another kernel may round such a one that far.
_LEAST_READOUT = 1e-3  # a smaller one may be a rounding error itself
_SAVED_ALIKE = 1e-4  # relative


class Follower(Recorder):
    """A control also has its weights nudged, to show how far rounding alone moves each result."""

    def __init__(self, steps: Steps, strictness: Strictness, is_control: bool) -> None:
        super().__init__(steps, strictness)
        self.is_control = is_control
        self.coming: deque[Update] = deque()
        self.ending: Ending | None = None  # the leader's, once it has ended
        self.update: Update | None = None  # the leader's, for the update in progress
        self.notes = Notes()
        self.tensors = TensorComparison(self.state, self.notes)
        self.unused: set[str] = set()  # the leader's weights that this update has not yet met
        self.nudges: dict[str, Values] = {}
        self.first_rates: dict[str, object] = {}
        self.rates_change = False
        self.other_threshold = ""  # it stops counting once a test has reached it
        self.other_choice = ""
        self.began_alike: dict[str, bool] = {}  # for each counter that both sides have
        self.largest_loss = self.whole = 0.0
        self.scaling, self.files = Scaling(), FileComparison()
        self.other_rank: OtherRank | None = None  # from its first update, when its rank is known

    def _compare_settings(self, ours: Update, theirs: Update) -> None:
        """A scheduler that only one side has is vouched for once the rates have changed alike."""
        self.notes.differ(settings.difference(ours.settings, theirs.settings))
        difference, alone = settings.compare_schedules(ours.schedules, theirs.schedules)
        self.notes.differ(difference)
        for name, weight in theirs.weights.items():
            rate = weight.settings.get("lr")
            self.rates_change |= self.first_rates.setdefault(name, rate) != rate
        self.notes.found.lone_scheduler = "" if self.rates_change else alone
        self.other_threshold = settings.difference(ours.thresholds, theirs.thresholds)
        self._note_latent(settings.difference(ours.library_limits, theirs.library_limits))
        self.other_choice = self.other_choice or scores.difference(ours.scores, theirs.scores)
        self._note_latent(settings.other_metric(ours.schedules, theirs.schedules))

    def _note_latent(self, reason: str) -> None:
        self.notes.found.latent = self.notes.found.latent or reason

    def _compare_counts(self, theirs: Settings) -> None:
        """Two counters that differ from the first only share their name."""
        for name in sorted(self.loops.counts.keys() & theirs.keys()):
            difference = settings.difference({name: self.loops.counts[name]}, theirs)
            if self.began_alike.setdefault(name, not difference):
                self._note_latent(difference)

    def _compare_ending(self, ending: Ending) -> None:
        self.notes.place = ending.place
        self.tensors.compare_ending(ending, self.precision.rounding)
        self._compare_counts(ending.counts)
        if self.is_control or edits.sources:  # a user's own edit may mean to change what it prints
            self._compare_outputs(ending)

    def _note_history(self, uses: list[Use]) -> None:
        history, is_lasting = self.files.history, self.state.is_lasting
        history.trained.update(self.state.name_of(use.tensor) or "" for use in uses)
        history.tolerance = max(_SAVED_ALIKE, 3 * self.precision.rounding)
        tensors = self.state.tensors.items()
        lasting = {name: t for name, t in tensors if name in history.trained or is_lasting(name)}
        history.note(self.count + self.loops.skipped, lasting)

    def _compare_files(self, stretch: Stretch) -> None:
        """Both sides stand before the same update, or at their ends."""
        if self.steps.ended:
            self.saves.wait_for_writers()
        self._note_history([])
        alias = "" if stretch.kept_weights.alias else kept.weights().alias
        if alias:
            self._note_latent(f"`{alias}` is no copy of the weights")
        has_ended = isinstance(self.steps.ended, Finished)
        if mismatch := self.files.compare(self.saves.changes(), stretch.files, has_ended, alias):
            severity, reason = mismatch
            if severity is Severity.UNSURE and not self.notes.found.difference:
                self.notes.doubt(reason)
            self.notes.differ(reason)
        elif self.steps.ended and stretch.ending:
            held = self.restores.held(self.state, self.files.history.trained)
            ends = held, stretch.ending.held, self.tensors.partners, self.files
            if reason := held_elsewhere(*ends):
                self.notes.doubt(reason)
            self.notes.found.missing_at_end = missing_at_end(*ends)
            self.files.compare_unread(self.saves, stretch.ending.unread)

    def _compare_outputs(self, ending: Ending) -> None:
        readouts = self.readouts.by_code()
        for code in readouts.keys() & ending.readouts.keys():
            ours, theirs = readouts[code], ending.readouts[code]
            error = norm(ours, theirs) if len(ours) == len(theirs) else math.inf
            self.notes.measure(Part.READOUT, code, relative(error, norm(theirs) + _LEAST_READOUT))
        if self.draws.counts.elements < ending.dropped and not private.compilations():
            self.notes.differ("it draws fewer masks for dropout than the original does")

    def _compare_loss(self, ours: float, theirs: float) -> None:
        """A GradScaler multiplies it by a power of two."""
        if ours * theirs > 0 and math.isfinite(ours / theirs):
            ours /= 2 ** round(math.log2(ours / theirs))
        if math.isfinite(theirs):
            self.largest_loss = max(self.largest_loss, abs(theirs))
        size = max(abs(theirs), self.largest_loss / 100)
        self.notes.measure(Part.LOSS, "", relative(abs(ours - theirs), size))

    def _skip(self, theirs: Skip) -> None:
        loop = self.loops.to_skip(theirs.is_outer)
        is_lost = not loop or loop.is_endless != theirs.is_endless
        if self.steps.world.on_any(is_lost) or not loop:
            self.notes.found.lost_at = self.notes.found.lost_at or self.count
            return
        if theirs.is_trial:
            self.notes.found.trial_at = self.count
        count = theirs.count if theirs.taken is None else theirs.taken + theirs.reached_end
        ours = self.loops.order(loop, count, theirs.is_outer, is_timed=theirs.taken is None)
        if not ours.is_surely_like(theirs):
            self.notes.found.unsure_at = self.notes.found.unsure_at or self.count

    def _compare_skip(self, ours: Skip, theirs: Skip) -> None:
        if (ours.taken, ours.reached_end) == (theirs.taken, theirs.reached_end):
            return
        if ours.nesting != theirs.nesting or not (ours.reached_end or theirs.reached_end):
            self.notes.found.lost_at = self.notes.found.lost_at or self.count
        else:
            is_longer = (ours.taken or 0) >= (theirs.taken or 0)
            what = "epochs" if ours.is_outer else "steps"
            self.notes.differ(f"its loop has {'more' if is_longer else 'fewer'} {what} to go")

    def _end_update(self) -> None:
        for name in sorted(self.unused) if self.update else ():
            assert self.update is not None
            size = norm(self.update.weights[name].gradient)
            error = relative(size, max(size, _SMALL * self.whole))
            self.notes.measure(Part.GRADIENT, name, error, is_absent=True)
        if self.scaling.elements:
            self.notes.measure(Part.SCALE, "", self.scaling.end())
        self.unused = set()

    def begin_update(self, update: Update, uses: list[Use]) -> None:
        self._end_update()
        while not self.coming:
            if self.ending:
                self.notes.differ("it goes on training after the original has ended")
            self.wait()
        if self.steps.world.rank and not self.other_rank:
            self.other_rank = OtherRank(self.state, self.tensors.partners, self.stack)
        self.update = theirs = self.coming.popleft()
        self.notes.place, self.unused = theirs.place, set(theirs.weights)
        for skips in zip(update.skips_made, theirs.skips_made, strict=False):
            self._compare_skip(*skips)
        self.whole = math.hypot(*(norm(weight.gradient) for weight in theirs.weights.values()))
        self.notes.found.informative += math.isfinite(self.whole) and self.whole > 0
        searches = self.tensors.should_search(theirs) or theirs.has_searched
        self.look(update, uses, searches)
        self._note_history(uses)
        if searches:
            self.tensors.pair_state(theirs, uses)
        self._compare_settings(update, theirs)
        self._compare_counts(theirs.counts)
        if update.dropouts and theirs.dropouts:
            self.notes.differ(update.dropouts.difference(theirs.dropouts))
            self.notes.found.draws_otherwise |= update.dropouts.falls_otherwise(theirs.dropouts)
            if update.dropouts.is_made_otherwise(theirs.dropouts):
                self.notes.doubt(
                    "one side draws a mask by hand, where the other calls torch's dropout"
                )
        self.notes.found.precision = _precision_change(update.precisions, theirs.precisions)
        self.tensors.compare_state(theirs)
        self._compare_loss(update.loss, theirs.loss)
        for function in update.clipped.keys() & theirs.clipped.keys():
            error = abs(update.clipped[function] - theirs.clipped[function])
            self.notes.measure(Part.CLIPPED, function, relative(error, theirs.clipped[function]))
        if update.batch is not None and theirs.batch is not None:
            is_sized = len(update.batch) == len(theirs.batch)
            error = (
                relative(norm(update.batch, theirs.batch), norm(theirs.batch)) if is_sized else 0
            )
            self.notes.measure(Part.BATCH, "", error)
        if theirs.skip:
            self._skip(theirs.skip)

    def _nudged(self, name: str, values: Values) -> Values:
        assert self.update is not None
        if len(self.nudges.get(name, ())) != len(values):
            signs = np.random.default_rng(len(self.nudges)).choice([-1, 1], len(values))
            self.nudges[name] = (1 + signs * max(_NUDGE, self.update.rounding)).astype(values.dtype)
        return values * self.nudges[name]

    def _follow(self, name: str, use: Use, theirs: Weight) -> None:
        """Compare one weight and its gradient with the leader's, and then take the leader's."""
        tensor, gradient, ours = use.tensor, use.gradient, values_of(use.tensor)
        if use.settings.get("optimizer") == theirs.settings.get("optimizer"):
            self.notes.differ(settings.difference(use.settings, theirs.settings, f"`{name}`"))
        if (Part.WEIGHT, name) in self.tensors.previous:
            self.tensors.compare_change(Part.WEIGHT, name, ours, theirs.values)
        else:
            self.notes.measure(
                Part.START, name, relative(norm(ours, theirs.values), norm(theirs.values))
            )
        unscaled = values_of(gradient) / use.scale
        self.scaling.add(unscaled, theirs.gradient)
        error = norm(unscaled, theirs.gradient)
        if (size := norm(theirs.gradient)) or error:  # two zeros show nothing
            if self.is_control and error > _CANCELLED * size:  # as for a bias before BatchNorm
                error = max(error, _CANCELLED_ERROR * self.whole)
            self.notes.measure(Part.GRADIENT, name, relative(error, max(size, _SMALL * self.whole)))
        values = theirs.values if theirs.replacement is None else theirs.replacement
        taken = self._nudged(name, values) if self.is_control else values
        tensor.data.copy_(shaped_like(tensor, taken))
        self.tensors.previous[Part.WEIGHT, name] = values_of(tensor), values
        replayed = shaped_like(gradient, theirs.gradient * use.scale)
        if gradient.is_sparse:
            gradient.data = replayed.sparse_mask(gradient.coalesce())
        elif is_writable(gradient):
            gradient.data.copy_(replayed)

    def use(self, uses: dict[str, Use]) -> None:
        assert self.update is not None
        weights = self.update.weights
        if new := [name for name in uses if self.tensors.partners.get(name) not in weights]:
            taken = {
                self.tensors.partners.get(name) for name in uses
            } | weights.keys() - self.unused
            free = {name: weight.values for name, weight in weights.items() if name not in taken}
            ours = {
                name: values_of(uses[name].tensor)
                for name in new
                if name not in self.tensors.partners
            }
            self.tensors.partners |= pair(ours, free)
        unpaired = []
        for own, use in uses.items():
            name, size = (
                self.tensors.partners.get(own),
                use.tensor.numel() * (1 + use.tensor.is_complex()),
            )
            if name in weights and len(weights[name].values) == size:
                self.unused.discard(name)
                self._follow(name, use, weights[name])
            elif norm(values_of(use.gradient)) / use.scale > 1e-6 * self.whole:
                unpaired.append(own)
        if unpaired:
            self.notes.differ(
                f"it trains `{unpaired[0]}`, which this update of the original does not"
            )
            lacking = sorted(self.unused - set(self.tensors.partners.values()))
            own_size = sum(uses[own].tensor.numel() for own in unpaired)
            if own_size == sum(len(weights[name].values) for name in lacking):  # fused, or split
                self.notes.doubt(f"its `{unpaired[0]}` cannot be paired with `{lacking[0]}`")

    def _end(self) -> None:
        self._end_update()
        self._note_history([])
        self.state.refresh_at_the_end()
        if self.coming:
            self.notes.place = self.coming[0].place
        if not self.count:
            self.notes.differ("it updates no weight, where the original does")
        elif self.coming or not self.ending:
            self.notes.differ("it has ended, and the original goes on training")
        else:
            self._compare_ending(self.ending)

    def _fail(self, error: BadInput) -> None:
        """The script may count on the steps that were skipped."""
        self._end_update()
        self.notes.place = self.coming[0].place if self.coming else self.notes.place
        self.notes.found.unsure_at = self.notes.found.unsure_at or self.notes.place.update
        self.notes.differ(f"it fails with {str(error).splitlines()[-1]}")

    def follow(self, file: Path) -> Followed:
        """Go through the updates that the leader left in `file`."""
        with self._own(file).open("rb") as stream:
            stretch: Stretch = pickle.load(stream)
        self.ending = stretch.ending
        self.coming.extend(stretch.updates)
        try:
            if not self.run() and self.coming:
                self.notes.differ("it updates no weight, where the original does")
        except Ended:
            self._end()
        except BadInput as error:
            if not self.loops.skipped:
                raise
            self._fail(error)
        self._compare_files(stretch)
        found = self.notes.found
        if self.other_rank:
            found.measures = self.other_rank.in_use(found.measures)
            if name := self.other_rank.outdated:
                found.outdated = f"only rank 0 has `{name}` as the original does"
        self.notes.found = Followed(
            precision=found.precision, lone_scheduler=found.lone_scheduler, latent=found.latent
        )
        found.saves_otherwise = tuple(self.files.remarks.values())
        found.deviations, found.other_copy = self.files.deviations, self.tensors.other_copy
        found.other_choice = self.other_choice
        found.steps, found.clipping = len(self.steps.history), self.clips.seen
        found.bounds, found.kept_weights = self.bounds, kept.weights()
        found.dataset_draws = self.batch_seeder.notes.read()
        found.branches = branches.by_code(with_what_it_uses=False)
        found.stops, found.latent = self.loops.stops, found.latent or self.other_threshold
        return found


def _precision_change(ours: frozenset[str], theirs: frozenset[str]) -> str:
    if ours == theirs:
        return ""
    own, other = (" and ".join(sorted(some)) or "plain float32" for some in (ours, theirs))
    return f"it computes with {own}, and the original with {other}"
