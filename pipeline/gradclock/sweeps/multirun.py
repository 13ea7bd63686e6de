"""Hydra's multirun: every job is validated first, and the results are joined at the end."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig

from gradclock.errors import BadInput, summary
from gradclock.report.pages import single_file
from gradclock.results import files
from gradclock.results.journal import Journal, discard, journal_folder
from gradclock.results.records import Run
from gradclock.runner import locks
from gradclock.runner.code import Edited, digests, require_unchanged
from gradclock.runner.jobs.job import Job
from gradclock.runner.jobs.provenance import fingerprint
from gradclock.runner.jobs.variants import first_arguments
from gradclock.runner.progress import say
from gradclock.runner.workers.processes import zygote
from gradclock.sweeps.config import compose, folders, settings
from gradclock.sweeps.config.plan import Planner
from gradclock.sweeps.finishing import finish
from gradclock.sweeps.studies import run_study

_planners: list[Planner] = []  # the validating process's, which its own jobs reuse


@dataclass(frozen=True)
class Task:
    """What a launcher calls for each job, in this process or on another machine."""

    direct: dict[str, object]
    command: str
    out: Path
    journal: Path
    sweep_id: str
    code: dict[str, str]  # the user's code and configs as the sweep found them
    first_args: dict[str, str]

    def __call__(self, config: DictConfig) -> None:
        with suppress(Edited):  # the sweep reports it, once
            self._run(config)

    def _run(self, config: DictConfig) -> None:
        number = HydraConfig.get().job.num
        # A library's temporary module may exist on the submitting machine alone.
        require_unchanged(
            {f: d for f, d in self.code.items() if f.endswith(".yaml") or Path(f).exists()}
        )
        with zygote() as parent:
            planner = _planners[-1] if _planners else Planner(parent)
            plan = planner.plan(settings.read(compose.job_values(config) | self.direct))
            say(f"Job {number}: {HydraConfig.get().job.override_dirname.replace('++', '')}")
            folder, journal = self.out / str(number), self.journal / str(number)
            job = Job(plan, parent, self.command, folder, number, journal, self.sweep_id)
            job.first_args = self.first_args
            finish(job, run_study(job))


def _claim(out: Path, jobs: int) -> None:
    for folder in (out, *(out / str(number) for number in range(jobs))):
        files.claim(folder)
    hydras = out / "multirun.yaml"
    if hydras.exists() and "name: gradclock" not in hydras.read_text(errors="replace"):
        raise BadInput(f"out={out} holds another program's multirun.yaml. Choose another out=.")


def _join(out: Path, runs: list[Run], jobs: int, task: Task, report: bool) -> None:
    lost = files.note_lost_jobs(runs, jobs)
    if runs and report:
        files.save_sweep(out, runs, jobs, single_file(runs))
    if lost:
        require_unchanged(task.code)
        say(f"These jobs did not finish: {lost}. The same command and out= run only those.")
    else:
        for number in range(jobs):
            discard(task.journal / str(number))
        discard(task.journal)


def _finished(out: Path, jobs: int, sweep_id: str) -> list[Run]:
    runs = []
    for number in range(jobs):
        with suppress(BadInput):
            runs += [
                run for run in files.load(out / str(number)) if run.meta.get("sweep") == sweep_id
            ]
    return runs


def run_sweep(
    overrides: Sequence[str], direct: dict[str, Any], command: str
) -> tuple[list[Run], Path]:
    configs = digests(str(path) for top in folders.folders() for path in top.rglob("*.yaml"))
    jobs = compose.expand(overrides, multirun=True)
    if any("hydra/launcher=submitit" in text for text in overrides) and not find_spec("submitit"):
        raise BadInput('The submitit launchers are not installed. Run: pip install ".[cluster]"')
    first = compose.compose(jobs[0])
    settings.refuse_large(
        len(jobs)
        * sum(g.fewest_cases() for g in settings.read(compose.job_values(first) | direct).grids)
    )
    checked = [settings.read(compose.job_values(compose.compose(job)) | direct) for job in jobs]
    if any(one.debug or one.revisions for one in checked):
        raise BadInput("A sweep takes neither debug=true nor rev=. Leave out -m, or those.")
    out = Path(direct.get("out") or first.out or first.hydra.sweep.dir).expanduser()
    with locks.writing(out, command, say), zygote() as parent:
        _claim(out, len(jobs))
        planner = Planner(parent)
        plans = [planner.plan(one) for one in checked]
        settings.refuse_large(sum(len(plan.cases) for plan in plans))
        if "BasicLauncher" in first.hydra.launcher._target_:  # a login node needs no GPU
            planner.require_a_device(plans)
        journal = Journal(journal_folder(out).absolute(), repr((jobs, *map(fingerprint, plans))))
        code = configs | {file: digest for plan in plans for file, digest in plan.code.items()}
        firsts = first_arguments(planned for plan in plans for planned in plan.cases)
        task = Task(direct, command, out.absolute(), journal.folder, journal.run_id, code, firsts)
        folder = QuotedString(str(out.absolute()).replace("${", r"\${"), Quote.single).with_quotes()
        own = [f"hydra.sweep.dir={folder}", "hydra.sweep.subdir=${hydra.job.num}"]
        _planners.append(planner)
        try:
            compose.application().multirun(
                "gradclock", task, [*compose.normalise(overrides), *own], False
            )
        except OSError:
            raise
        except KeyboardInterrupt:
            raise KeyboardInterrupt(out) from None
        except Exception as error:  # the other jobs have run all the same
            say(f"A job failed: {summary(error)}")
        finally:
            _planners.pop()
            runs = _finished(out, len(jobs), journal.run_id)
            if runs:
                files.save_sweep(out, runs, len(jobs))
        _join(out, runs, len(jobs), task, checked[0].report)
    return runs, out
