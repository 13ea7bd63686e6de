"""`tune`: try edits in rounds, each on top of the last one's winners, and prove them together."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from gradclock.errors import BadInput
from gradclock.profiler import trials
from gradclock.profiler.budget import Budget
from gradclock.profiler.explain import by_default
from gradclock.profiler.gains import SMALL_GAIN, Trial, if_unchecked
from gradclock.profiler.patches import diffs
from gradclock.profiler.patches.rewrites import Uneditable
from gradclock.profiler.requests import Diagnosis, Proposal
from gradclock.results.findings import Change
from gradclock.results.journal import Measured
from gradclock.results.records import Row, Run, Sample
from gradclock.runner.cases import PlannedCase
from gradclock.runner.jobs.job import Job
from gradclock.runner.progress import say
from gradclock.runner.scheduler.repeats import LEAST_REPEATS, OUT_OF_BUDGET

LEAST_SAVING = 0.03  # of the time, that a change must be able to save
_CLEAR_GAIN = 1.6  # at the low end of a trial's interval, as trials flatter their winners
_MOST_ON_TRIAL = 5  # repeats
_FOR_THE_REPORT_S = 8


class Candidate(NamedTuple):
    """A set of fixes that may become the patch, and the case that has them."""

    fixes: list[Proposal]
    case: PlannedCase
    late: Proposal | None = None  # the last of them, if it has had no trial of its own


def _names(fixes: Sequence[Proposal]) -> str:
    return ", ".join(fix.name for fix in fixes)


def _is_proved(candidate: Candidate, row: Row, tried: Measured) -> bool:
    """A factory that needed no check of its training has no likeness."""
    if (like := tried.likeness.get(row.case)) and (like["difference"] or like["unchecked"]):
        return False
    frees = any(fix.frees for fix in candidate.fixes)
    return trials.gains(row) or (frees and row.ok and (row.ratio_low or 9) <= 1)


class _Rungs:
    """The candidates that are still being timed, which follow the original among the cases."""

    def __init__(self, count: int, late: Sequence[Proposal], budget: Budget) -> None:
        self.count, self.budget, self.ends = count, budget, list[float]()
        self.repeat_s = budget.repeat_s(count + 2, late)  # the first also compiles, so cannot tell

    def dropped(self, cases: Sequence[PlannedCase], samples: list[Sample]) -> dict[int, str]:
        """The top one goes if it loses, or if it would leave the others too few repeats."""
        self.ends.append(time.monotonic())
        done, top = len(self.ends) - 1, self.count
        if top < 2 or not 0 < done < LEAST_REPEATS:
            return {}
        found = trials.losers(cases[top - 1 : top + 1], samples)
        repeat_s = self.ends[-1] - self.ends[-2] if done > 1 else self.repeat_s
        if (LEAST_REPEATS + 1 - done) * repeat_s > self.budget.left_s():
            found.setdefault(cases[top].id, OUT_OF_BUDGET)
        self.count -= len(found)
        return found


class Tuning:
    def __init__(self, job: Job, run: Run, planned: PlannedCase, budget: Budget) -> None:
        self.job, self.run, self.original, self.budget = job, run, planned, budget
        self.explained = planned  # as last explained: the waiting fixes refer to its lines
        self.since: list[Proposal] = []  # the winners since then
        self.winners = budget.adopted  # each round's best comes first
        self.waiting: list[Proposal] = []
        self.changes: dict[str, Change] = {}
        self.needed_s = 0  # a budget that would have done for the first fixes
        self.is_undecided = False  # whether more repeats might have proved a gain

    def _with(self, name: str, *fixes: Proposal) -> PlannedCase:
        """These and the winners so far. Raises `Uneditable`."""
        return trials.edited(self.explained, name, [*self.since, *fixes])

    def _change(self, fix: Proposal) -> Change:
        """As yet untried."""
        where, code, outcome = "", fix.advice if fix.method else "", OUT_OF_BUDGET
        try:
            sides = self._with(""), self._with("", fix)
            if fix.rewrites:
                where, code = diffs.described(*(dict(s.target.edit.sources) for s in sides))
        except Uneditable as error:
            outcome = f"It cannot be made safely, as {error}. {fix.advice}".strip()
        change = Change(
            name=fix.name,
            where=where,
            code=code,
            keeps_result=fix.keeps_result,
            recommended=False,
            speedup=None,
            interval=None,
            outcome=outcome,
        )
        if fix.frees:
            change["frees_bytes"] = fix.frees
        return change

    def _wait_for(self, fixes: Sequence[Proposal]) -> None:
        """In place of those that wait: the ones that are new, can be made and are worth a try."""
        for fix in self.waiting:
            del self.changes[fix.name]
        taken = {winner.rivals for winner in self.winners}
        fixes = [
            fix
            for fix in fixes
            if fix.name not in self.changes and fix.rivals not in taken
            if fix.saves >= LEAST_SAVING or fix.frees
        ]
        fixes.sort(key=lambda fix: (not fix.keeps_result, fix.compiles, -fix.saves))
        self.changes |= {fix.name: self._change(fix) for fix in fixes}
        self.waiting = [fix for fix in fixes if self.changes[fix.name].outcome == OUT_OF_BUDGET]

    def _joins(self, trial: Trial) -> bool:
        trial.enter(change := self.changes[trial.fix.name])
        self.waiting.remove(trial.fix)
        return trial.joins(change)

    def _round(self, fixes: Sequence[Proposal], end: float) -> list[Proposal]:
        """Returns those that won."""
        say(f"Trying {_names(fixes)}")
        first = self._with(f"with {len(self.winners)} kept" if self.winners else "original")
        cases = [first, *(self._with(fix.name, fix) for fix in fixes)]
        sampling = replace(self.job.plan.settings.sampling, workers=_MOST_ON_TRIAL)
        before = len(self.winners)
        trial_s = self.budget.for_a_trial(fixes, self.exact())
        tried = trials.try_cases(
            self.job, cases, sampling, self.run.rows, end, drop=trials.losers, trial_s=trial_s
        )
        trials.enter(self.run, tried)
        rows = zip(fixes, tried.rows[1:], strict=True)
        for fix, row in sorted(rows, key=lambda each: each[1].ratio or 9):
            if self._joins(Trial(fix, row, tried.rows[0], tried)):
                with suppress(Uneditable):  # a better one may have edited its place
                    self._with("", fix)
                    self.since.append(fix)
                    self.winners.append(fix)
        if won := self.winners[before:]:
            self._wait_for(self.waiting)
        return won

    def _has_a_sure_one(self, fixes: Sequence[Proposal]) -> bool:
        return any(self.changes[fix.name].outcome == "faster" or fix.frees for fix in fixes)

    def _explain_again(self) -> None:
        say("Explaining it again, with those changes")
        with suppress(BadInput):  # the time ran out
            found = trials.diagnosis(self.job, case := self._with(""), self.budget.end_of_trials())
            self.explained, self.since = case, []
            self._wait_for(list(found.proposals.values()))

    def search(self, found: Diagnosis) -> None:
        self._wait_for(list(found.proposals.values()))
        self._warn()
        while fixes := self.budget.next_round(self.exact(), is_first=not self.run.rows):
            won = self._round(fixes, self.budget.end_of_trials())
            if self._has_a_sure_one(won) and self.budget.allows_another_look(self.exact()):
                self._explain_again()

    def exact(self) -> list[Proposal]:
        """The waiting fixes that keep the result."""
        return [fix for fix in self.waiting if fix.keeps_result]

    def try_rounding(self) -> None:
        """With the time that is left, as these are never recommended."""
        if fixes := self.budget.last_round([fix for fix in self.waiting if not fix.keeps_result]):
            self._round(fixes, self.budget.end)

    def _warn(self) -> None:
        fixes, budget = self.exact(), self.budget
        self.needed_s = budget.needed_for(list({fix.rivals: fix for fix in fixes[::-1]}.values()))
        if fixes and not (budget.next_round(fixes, is_first=True) or budget.late(fixes)):
            say(f"The budget is too short to try any change. budget={self.needed_s} would do.")
        elif fixes and self.needed_s > 1.2 * budget.seconds:
            say(f"The budget may be too short for every change. budget={self.needed_s} would do.")

    def _ladder(self) -> list[Candidate]:
        """The winners, and on top of those, one after another, the fixes that start slowly."""
        ladder = [Candidate([*self.winners], self._with("combined"))] if self.winners else []
        late: list[Proposal] = []
        for fix in self.budget.late(self.exact()):
            with suppress(Uneditable):
                case = self._with(f"{'and ' * bool(ladder)}{fix.name}", *late, fix)
                late.append(fix)
                ladder.append(Candidate([*self.winners, *late], case, fix))
        return ladder

    def _climb(self, ladder: Sequence[Candidate], tried: Measured) -> list[tuple[Candidate, Row]]:
        """The candidates and their rows, up to one that is no better than the one below it."""
        reached, gains = [], True
        for candidate, (below, row) in zip(ladder, pairwise(tried.rows), strict=False):
            if candidate.late:
                gains &= self._joins(Trial(candidate.late, row, below, tried))
            if gains:
                reached.append((candidate, row))
        return reached

    def _standby(self, late: Sequence[Proposal]) -> list[Candidate]:
        """Fewer edits that may do as well, as winners may be lucky or undo each other."""
        if not (self.winners and self.budget.allows_a_standby(late)):
            return []
        uncompiled = [fix for fix in late[:1] if not fix.compiles]
        if uncompiled and not self._has_a_sure_one(self.winners):
            name, fixes = f"{uncompiled[0].name} alone", uncompiled
        else:
            name, fixes = "best alone", self.winners[:1] * (len(self.winners) > 1)
        return [Candidate(fixes, trials.edited(self.original, name, fixes))] if fixes else []

    def _ranked(
        self, ladder: Sequence[Candidate], standby: Sequence[Candidate], tried: Measured
    ) -> list[tuple[Candidate, Row]]:
        """The best first. Fewer edits win where the others add no speed and free no memory."""
        reached = self._climb(ladder, tried)[::-1]
        if not standby:
            return reached
        [fewer], row, (top, its_row) = standby, tried.rows[-1], reached[0]
        if fewer.fixes[0] not in top.fixes:  # it is a late fix, which lost
            return reached
        frees = any(fix.frees for fix in top.fixes if fix not in fewer.fixes)
        if frees or (its_row.ratio or 1) <= SMALL_GAIN * (row.ratio or 1):
            return [*reached, (fewer, row)]
        return [(fewer, row), *reached]

    def decide(self) -> tuple[Candidate, Row] | None:
        """Measure afresh."""
        if not (ladder := self._ladder()):
            return None
        say(f"Measuring afresh: {_names(ladder[-1].fixes)}")
        late = ladder[-1].fixes[len(self.winners) :]
        standby = self._standby(late)
        cases = [self.original.changed(method="original again" if self.run.rows else "original")]
        cases += [each.case for each in (*ladder, *standby)]
        gain = max((min(self.changes[fix.name].interval or [1]) for fix in self.winners), default=1)
        sampling, timing_s = self.budget.deciding(len(cases), late, is_close=gain < _CLEAR_GAIN)
        peaks = int(self.original.target.is_script)
        drop = _Rungs(len(ladder), late, self.budget).dropped
        tried = trials.try_cases(
            self.job, cases, sampling, self.run.rows, self.budget.end, timing_s, peaks, drop
        )
        trials.enter(self.run, tried)
        ranked = self._ranked(ladder, standby, tried)
        proved = next((each for each in ranked if _is_proved(*each, tried)), None)
        is_promising = any(trials.may_gain(row) and not trials.gains(row) for _, row in ranked)
        repeats = len({sample.worker for sample in tried.samples})
        self.is_undecided = not proved and is_promising and repeats < sampling.workers
        if proved and (like := tried.likeness.get(proved[1].case)):
            self.run.meta.update({"check": like, "timed": tried.timed})
        if not proved:
            self._note_doubts(ranked, tried)
        return proved

    def _note_doubts(self, ranked: Sequence[tuple[Candidate, Row]], tried: Measured) -> None:
        """What the whole check found, where the brief one had passed."""
        for candidate, row in ranked:
            if (like := tried.likeness.get(row.case)) and like["unchecked"]:
                for fix in candidate.fixes:
                    self.changes[fix.name]["condition"] = if_unchecked(like)


def run_tune(job: Job, began: float) -> Run:
    """Tune the job's one case. The budget counts from `began`."""
    [planned], run, sampling = job.plan.cases, job.begin("tune"), job.plan.settings.sampling
    if planned.case.method not in trials.TRAINING:
        raise BadInput(
            f"tune changes plain training, not method={planned.case.method} of "
            f"quantity={planned.case.quantity}. Use gradclock run to choose among those."
        )
    planned = by_default(job, planned)
    end = began + max(sampling.budget - _FOR_THE_REPORT_S, 0.8 * sampling.budget)
    run.meta.update({"methods": {}, "caveats": []})
    looked = time.monotonic()
    found = trials.diagnosis(job, planned, end)
    look_s = time.monotonic() - looked
    budget = Budget(sampling, found, began, end, look_s, planned.target.is_script)
    run.meta["warnings"], tuning = found.warnings, Tuning(job, run, planned, budget)
    tuning.search(found)
    run.explanation = explained = found.settled()
    explained["combined_speedup"] = None
    if proved := tuning.decide():
        (fixes, case, _), row = proved
        for fix in fixes:
            tuning.changes[fix.name]["recommended"] = True
        explained["combined_speedup"] = 1 / (row.ratio or 1)
        if diffs.can_be_patched(sources := dict(case.target.edit.sources)):
            run.patch, explained["patch_folder"] = diffs.patch(sources), diffs.shown_folder(sources)
    is_cut_short = tuning.is_undecided or any(row.reason == OUT_OF_BUDGET for row in run.rows)
    if run.rows or not tuning.exact():  # or the budget was too short for what matters more
        tuning.try_rounding()
    taken = {fix.rivals for fix in proved[0].fixes} if proved else set()
    untried = [fix for fix in tuning.exact() if fix.rivals not in taken]
    beaten = {fix.name for fix in tuning.waiting if fix.rivals in taken}
    explained["changes"] = [each for each in tuning.changes.values() if each.name not in beaten]
    if untried or is_cut_short:
        explained["budget_needed"] = max(tuning.needed_s, budget.needed_for(untried))
    return run
