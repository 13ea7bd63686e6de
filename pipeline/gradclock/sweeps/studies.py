"""A plain job: all its cases, how their variants stand, and the explanation that it asks for."""

from gradclock.errors import BadInput
from gradclock.profiler.explain import FOLLOWED, explanation
from gradclock.results.records import Run
from gradclock.runner.jobs.job import Job
from gradclock.runner.jobs.variants import compare_variants
from gradclock.runner.progress import say
from gradclock.sweeps.config import catalogue


def run_study(job: Job) -> Run:
    """Measure a job of `gradclock run`, with or without a study."""
    run = job.measure(job.begin("run"))
    if variants := compare_variants(job, run):
        run.meta["variants"] = variants
    wanted = job.plan.settings.explain
    cases = [c for c in job.plan.cases if c.case.workload == wanted and not c.skip]
    for planned in cases[:1]:
        if planned.case.method not in FOLLOWED:
            baseline = job.plan.inventory.quantities[planned.case.quantity].baseline
            planned = planned.with_method(catalogue.methods()[baseline])
        say(f"Explaining {wanted}")
        try:
            run.explanation, measured = explanation(job, planned)
            run.meta["warnings"] += [f"Explaining {wanted}: {text}" for text in measured.warnings]
        except BadInput as error:
            run.meta["warnings"].append(f"{wanted} could not be explained: {error}")
    return run
