"""`run`, `explain` and `compare` from Python. The caller's process runs none of the model."""

import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from gradclock.commands.dispatch import execute
from gradclock.errors import BadInput, name_of, summary, unknown
from gradclock.report import pages, terminal
from gradclock.report.answers import answer
from gradclock.report.view import View
from gradclock.results import files
from gradclock.results.findings import Change, Finding, LineCost, RankCost
from gradclock.results.memory import Memory
from gradclock.results.records import Row, Run, Sample
from gradclock.results.run_record import LargestBatch
from gradclock.results.tables import columns
from gradclock.runner.cases import Target
from gradclock.runner.workers.pickling import pickled
from gradclock.runner.workers.processes import zygote
from gradclock.sweeps.config import compose, settings

if TYPE_CHECKING:
    import pandas


Factory = Callable[..., Any] | str
Folder = str | os.PathLike[str]


def _frame(kind: type, records: Iterable[Iterable[object]]) -> "pandas.DataFrame":
    import pandas

    rows = [[str(value) if isinstance(value, str) else value for value in r] for r in records]
    numbers = {name: float for name, hint in columns(kind).items() if get_args(hint)}
    return pandas.DataFrame(rows, columns=list(columns(kind))).astype(numbers)


class Result:
    """What `run`, `explain`, `compare` and `load` return. Times are in seconds, sizes in bytes.

    >>> result = gradclock.run(build)
    >>> print(result.answer, result.cases[["method", "status", "median_s"]])
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = list(runs)

    @cached_property
    def cases(self) -> "pandas.DataFrame":
        """A row for each case, with the columns of `cases.csv`. Only `ok` rows have figures."""
        return _frame(Row, [row for run in self._runs for row in run.rows])

    @cached_property
    def samples(self) -> "pandas.DataFrame":
        """A row for each timed block, with the columns of `samples.csv`."""
        return _frame(Sample, [sample for run in self._runs for sample in run.samples])

    @property
    def findings(self) -> list[Finding]:
        """From `explain`, largest first."""
        return [f for run in self._runs if run.explanation for f in run.explanation["findings"]]

    @property
    def lines(self) -> list[LineCost]:
        """From `explain`, costliest first."""
        return [line for run in self._runs if run.explanation for line in run.explanation["lines"]]

    @property
    def memory(self) -> Memory | None:
        """From `explain`: the `peak_bytes`, what holds them, what grows, and its `findings`."""
        found = (run.explanation.get("memory") for run in self._runs if run.explanation)
        return next(found, None)

    @property
    def ranks(self) -> list[RankCost]:
        """From `explain` on several ranks: each one's own work, its exchanges and its waiting."""
        explanations = (run.explanation for run in self._runs if run.explanation)
        return [cost for each in explanations for cost in each.get("ranks", [])]

    @property
    def largest(self) -> list[LargestBatch]:
        """What `batch_size="max"` found, with the sizes that it tried."""
        return [each for run in self._runs for each in run.meta.get("largest", [])]

    @property
    def changes(self) -> list[Change]:
        """From `tune`: each change that was worth a try, and what came of it."""
        explanations = (run.explanation for run in self._runs if run.explanation)
        return [change for each in explanations for change in each.get("changes", [])]

    @property
    def combined_speedup(self) -> float | None:
        """From `tune`: old time over new with the recommended changes, or None without any."""
        explanations = (run.explanation for run in self._runs if run.explanation)
        return next((each.get("combined_speedup") for each in explanations), None)

    @property
    def patch(self) -> bytes:
        """From `tune`: the recommended changes, as in `tune.patch`, or nothing."""
        return b"".join(run.patch for run in self._runs)

    @property
    def answer(self) -> str:
        """The recommendation, or the study's answer."""
        return "\n\n".join(answer(view).text for view in View.of(self._runs))

    @property
    def warnings(self) -> list[str]:
        """What may have disturbed the times."""
        return [warning for run in self._runs for warning in run.meta["warnings"]]

    @property
    def passed(self) -> bool:
        """For `compare`: whether the command would exit 0. Other results raise AttributeError."""
        if any(run.meta["kind"] != "compare" for run in self._runs):
            raise AttributeError("Only the result of gradclock.compare can pass or fail.")
        return all(run.meta["passed"] for run in self._runs)

    def save(self, folder: Folder) -> Path:
        """Write the files and `report.html`, for `load`. Raises BadInput if others' are there."""
        if len(self._runs) > 1:
            raise BadInput("This result joins several stored runs. Copy their folders instead.")
        files.claim(out := Path(folder).expanduser())
        files.save(self._runs[0], out, pages.single_file(self._runs))
        return out

    def __repr__(self) -> str:
        return terminal.as_text(self._runs)

    def _repr_html_(self) -> str:
        return pages.fragment(self._runs)


def load(folder: Folder) -> Result:
    """Open a run's `out=` folder, of any release. Raises BadInput if it is missing or damaged.

    - `folder`: One run's, a sweep's, or one that holds several of those.

    >>> gradclock.load("mine").cases
    """
    return Result(files.load(Path(folder).expanduser()))


def _workload(factory: Factory) -> Target | str:
    if isinstance(factory, str):
        return factory
    if not callable(factory) or hasattr(factory, "state_dict"):
        raise BadInput(
            f"The factory is a {type(factory).__name__}. Pass a function that returns "
            "(model, inputs, targets, loss_fn), without calling it."
        )
    name = name_of(factory)
    try:
        return Target(name, pickled=pickled(factory))
    except Exception as error:
        raise BadInput(
            f"{name} cannot be sent to a worker ({summary(error)}). "
            "Create that object inside the factory."
        ) from None


def _execute(kind: str, factories: Sequence[Factory], given: dict[str, Any]) -> Result:
    for key in given.keys() - set(compose.setting_names()):
        raise unknown("setting", key, compose.setting_names())
    workloads = [_workload(factory) for factory in factories]
    words = [repr(w) if isinstance(w, str) else w.label for w in workloads]
    command = f"gradclock.{kind}({', '.join(words + [f'{k}={v!r}' for k, v in given.items()])})"
    state = random.getstate()  # libraries that a job imports draw from it
    try:
        with zygote():
            groups = [f"{key}={given.pop(key)}" for key in compose.GROUPS if key in given]
            config = compose.job_values(compose.compose(groups))
            config |= {} if given.get("out") else {"tracking": False}
            config |= given | ({"workload": workloads} if workloads else {})
            out = Path(config["out"]).expanduser() if config["out"] else None
            return Result([execute(kind, settings.read(config), command, out)])
    finally:
        random.setstate(state)


def run(
    build: Factory | None = None,
    *,
    workload: str | Sequence[str] | None = None,
    quantity: str | Sequence[str] | None = None,
    method: str | Sequence[str] | None = None,
    device: str | Sequence[str] | None = None,
    batch_size: int | str | Sequence[int | str] | None = None,
    layout: str | Sequence[str] | None = None,
    precision: str | Sequence[str] | None = None,
    threads: int | Sequence[int] | None = None,
    ranks: int | Sequence[int] | None = None,
    args: Mapping[str, Any] | None = None,
    max_norm: float | None = None,
    study: str | None = None,
    size: str | None = None,
    seconds: float | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    compile_timeout: float | None = None,
    seed: int | None = None,
    phases: bool | None = None,
    max_slowdown: float | str | None = None,
    max_memory: float | str | None = None,
    memory: int | str | None = None,
    debug: bool | None = None,
    out: Folder | None = None,
    name: str | None = None,
    tracking: bool | None = None,
    report: bool | None = None,
    **settings: Any,
) -> Result:
    """Time and check each way to compute a quantity, in other processes.

    A list for an axis is measured in turns. A setting that is left out has the default of
    docs/settings.md. An unusable one raises BadInput. A method that fails only gets a status.

    - `build`: A function that takes `batch_size` and returns `(model, inputs, targets, loss_fn)` or
      a `Workload`. Or text: "model.py:build", or a script's path.
    - `workload`: In its place, names from `conf/workload/`.
    - `quantity`, `method`: What to compute, and in which ways.
    - `device`, `batch_size`, `layout`, `precision`, `threads`: The other axes.
    - `ranks`: How many processes run a script, as `torchrun` would start them.
    - `args`: The factory's other arguments, or the values for a script's `{args.NAME}`.
    - `max_norm`: The bound of `clipped_sum`.
    - `study`, `size`: A file of `conf/study/`, and `smoke`, `default` or `full`.
    - `seconds`, `workers`: How long each case is timed, and in how many fresh processes.
    - `timeout`, `compile_timeout`: The seconds that one call may take, and one that compiles.
    - `seed`: For the model, its batch and its dropout.
    - `phases`: Whether to time forward and backward apart.
    - `max_slowdown`, `max_memory`: What `compare` still passes, as in "5%".
    - `memory`: A limit, as in "8GB". With `batch_size="max"`, the batch is the largest that fits.
    - `debug`: Whether to check each case in this process, for a debugger, and time nothing.
    - `out`: A folder for the files. Nothing is written without it.
    - `name`, `tracking`: The MLflow experiment, and whether to log to it.
    - `report`: Whether to write `report.html`.
    - `settings`: Any other, such as a quantity's own, or a script's arguments as `argv`.

    >>> gradclock.run(build, quantity="per_sample", batch_size=[8, 64]).answer
    """
    given = {k: v for k, v in locals().items() if k not in ("build", "settings") and v is not None}
    return _execute("run", [] if build is None else [build], given | settings)


def explain(build: Factory, **settings: Any) -> Result:
    """Charge the time to source lines, and find the causes: see `.findings` and `.lines`.

    - `build`: A factory as for `run`, or the path of a script or of a trace from `torch.profiler`.
    - `settings`: Those of `run`, with one value for each axis. `argv` holds a script's own
      arguments.

    >>> [(f.cause, f.file, f.line) for f in gradclock.explain(build).findings]
    """
    return _execute("explain", [build], settings)


def tune(build: Factory, **settings: Any) -> Result:
    """Try edits to its source for `budget=` seconds: see `.answer`, `.patch` and `.changes`.

    - `build`: A factory as for `run`, or a script's path.
    - `settings`: Those of `explain`, and `budget`.

    >>> gradclock.tune("train.py", argv=["--batch-size", "32"]).combined_speedup
    """
    return _execute("tune", [build], settings)


def compare(before: Factory, after: Factory | None = None, **settings: Any) -> Result:
    """Whether two factories or scripts compute the same, and which is faster: see `.passed`.

    - `before`, `after`: Two factories as for `run`, or two scripts' paths. With `rev`, only one.
    - `settings`: Those of `explain`, `max_slowdown` and `max_memory`. With `rev="main"`, that git
      revision is compared with the working tree. `rev=["a", "b"]` takes two.

    >>> gradclock.compare(build, fixed, max_slowdown="20%").passed
    """
    return _execute("compare", [before] if after is None else [before, after], settings)
