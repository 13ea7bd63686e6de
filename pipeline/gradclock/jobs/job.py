"""One job: each comparison is measured, summarised, journalled and written in turn."""

import shlex
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gradclock import tracking
from gradclock.config.plan import Plan
from gradclock.core.cases import Comparison, PlannedCase
from gradclock.core.outcomes import Role
from gradclock.errors import BadInput
from gradclock.jobs import provenance
from gradclock.measure import locks
from gradclock.measure.coordinator import Coordinator
from gradclock.report.pages import Page, fill
from gradclock.report.progress import Progress, say
from gradclock.report.view import View
from gradclock.results import files
from gradclock.results.journal import Journal, Measured, discard, journal_folder
from gradclock.results.records import UNTIMED, Run
from gradclock.results.stats import summarise
from gradclock.workers.processes import Zygote, ask_once
from gradclock.workers.requests import Preload, Reply, Request
from gradclock.workloads.code import require_unchanged


@dataclass
class Job:
    plan: Plan
    zygote: Zygote
    command: str
    out: Path | None = None
    number: int = 0
    journal: Path | None = None  # a sweep's, which outlives the job
    sweep: str = ""
    first_args: dict[str, str] = field(default_factory=dict)  # of a sweep, by workload
    commits: dict[str, str] = field(default_factory=dict)  # of the sides that are revisions

    def exclusive(self, cases: Iterable[PlannedCase]) -> AbstractContextManager[None]:
        used = (self.plan.inventory.device(c.case.device) for c in cases if not c.skip)
        return locks.exclusive({d.lock for d in used if d and d.lock}, self.command, say)

    def ask(self, planned: PlannedCase, request: Request[Reply], preload: bool = True) -> Reply:
        """One request about a case, in a fresh worker that has the case's device to itself."""
        with self.exclusive([planned]):
            sampling, label = self.plan.settings.sampling, planned.source.label
            return ask_once(
                self.zygote, sampling, label, request, Preload.of(planned) if preload else None
            )

    def compare(self, comparison: Comparison, progress: Progress) -> Measured:
        settings = self.plan.settings

        def advance() -> None:
            require_unchanged(self.plan.code)
            progress.step()

        with self.exclusive(comparison.cases):
            measured = Coordinator(self.zygote, comparison, settings.sampling, advance).run()
        require_unchanged(self.plan.code)  # an edit may be why no worker got to its end
        for row in measured.rows:
            row.study, row.job = settings.study, self.number
            row.machine = self.plan.inventory.machine["id"]
        measured.samples = [sample._replace(job=self.number) for sample in measured.samples]
        measured.warnings += summarise(measured.rows, measured.samples)
        return measured

    def begin(self, kind: str) -> Run:
        meta = provenance.describe(self.plan, kind, self.number, self.command)
        if self.sweep:
            meta["sweep"] = self.sweep
        if self.commits:
            meta["revisions"] = self.commits
        if given := self.plan.settings.of_quantities:
            meta["settings"] = given
        return Run(meta)

    def open_journal(self, run: Run) -> Journal | None:
        """Where the run's finished parts are kept, if it has a folder."""
        if not self.out:
            return None
        folder = self.journal or journal_folder(self.out)
        journal = Journal(folder, provenance.fingerprint(self.plan))
        run.meta["id"] = journal.run_id
        return journal

    def measure(self, run: Run) -> Run:
        plan, journal = self.plan, self.open_journal(run)
        todo = []
        for comparison in plan.comparisons:
            if journal and (earlier := journal.read(comparison.id)):
                _extend(run, earlier)
            else:
                todo.append(comparison)
        if run.rows:
            say(f"Resuming: {len(run.rows)} of {len(plan.cases)} cases are already measured.")
        next_save = 0.0
        try:
            with Progress(plan.settings.name, todo, plan.settings.sampling) as progress:
                for comparison in todo:
                    progress.begin(comparison)
                    measured = self.compare(comparison, progress)
                    if journal:
                        journal.write(comparison.id, measured)
                    _extend(run, measured)
                    if self.out and (start := time.monotonic()) >= next_save:
                        files.save(run, self.out)
                        # Rewriting a huge run after every comparison would take quadratic time.
                        cost = time.monotonic() - start
                        next_save = start + 20 * cost if len(run.rows) > 200 else 0
        except (KeyboardInterrupt, BadInput):
            if self.out and run.rows:
                with suppress(OSError):
                    files.save(run, self.out)
            raise
        return run

    def finish(self, run: Run) -> Run:
        run.meta["complete"] = True
        settings, pages = self.plan.settings, {}
        if self.out:
            files.save(run, self.out)  # first, so that no fault in rendering can lose it
            page = Page(View([run]))
            pages = {run.meta["id"]: page} if settings.report else {}
            summary = fill("summary.md", page=page) if run.meta["kind"] == "compare" else None
            if pages or summary:
                files.save(run, self.out, page.alone if pages else None, summary)
        if settings.tracking:
            tracking.log([run], say, pages)
        if self.out and self.journal is None:
            discard(journal_folder(self.out))
        return run


def _extend(run: Run, measured: Measured) -> None:
    run.rows += measured.rows
    run.samples += measured.samples
    if run.meta["kind"] == "compare":
        run.meta["caveats"] = measured.caveats
    run.meta["warnings"] += [w for w in measured.warnings if w not in run.meta["warnings"]]


def found_something(runs: Iterable[Run]) -> bool:
    rows = (row for run in runs for row in run.rows if row.role != Role.YARDSTICK)
    return any(row.ok or row.reason == UNTIMED for row in rows)


def command_line(*words: str) -> str:
    return shlex.join(["gradclock", *words])
