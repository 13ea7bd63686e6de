"""The end of a job: its files, its report, and MLflow."""

from gradclock.report.pages import Page, fill
from gradclock.report.view import View
from gradclock.results import files
from gradclock.results.journal import discard, journal_folder
from gradclock.results.records import Run
from gradclock.runner.jobs.job import Job
from gradclock.runner.progress import say
from gradclock.sweeps import tracking


def finish(job: Job, run: Run) -> Run:
    """Mark the run as complete, and write and log it as the settings say."""
    run.meta["complete"] = True
    settings, pages = job.plan.settings, {}
    if job.out:
        files.save(run, job.out)  # first, so that no fault in rendering can lose it
        page = Page(View([run]))
        pages = {run.meta["id"]: page} if settings.report else {}
        summary = fill("summary.md", page=page) if run.meta["kind"] == "compare" else None
        if pages or summary:
            files.save(run, job.out, page.alone if pages else None, summary)
    if settings.tracking:
        tracking.log([run], say, pages)
    if job.out and job.journal is None:
        discard(journal_folder(job.out))
    return run
