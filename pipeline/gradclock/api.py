"""`run`, `explain` and `compare` from Python. The caller's process runs none of the model."""

import os
import random
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradclock.config import compose, settings
from gradclock.errors import BadInput, summary, unknown
from gradclock.jobs.dispatch import execute
from gradclock.measure.processes import zygote
from gradclock.pickling import pickled
from gradclock.report import pages, terminal
from gradclock.report.answers import answer
from gradclock.report.view import View
from gradclock.results import files
from gradclock.results.records import Row, Run
from gradclock.results.tables import columns
from gradclock.specs import Source

if TYPE_CHECKING:
    import pandas


class Finding(dict[str, Any]):
    """An entry of `findings.json`, whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Result:
    """What `run`, `explain`, `compare` and `load` return."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = list(runs)

    @cached_property
    def cases(self) -> "pandas.DataFrame":
        """The rows of `cases.csv`."""
        import pandas

        rows = [vars(row) for run in self._runs for row in run.rows]
        numbers = {name: float for name, kind in columns(Row).items() if kind not in (str, int)}
        return pandas.DataFrame(rows, columns=list(columns(Row))).astype(numbers)

    @cached_property
    def samples(self) -> "pandas.DataFrame":
        """The rows of `samples.csv`."""
        import pandas

        return pandas.DataFrame([sample for run in self._runs for sample in run.samples])

    def _explained(self, key: str) -> list[Finding]:
        return [
            Finding(item) for run in self._runs for item in (run.explanation or {}).get(key, [])
        ]

    @property
    def findings(self) -> list[Finding]:
        """From `explain`, largest first."""
        return self._explained("findings")

    @property
    def lines(self) -> list[Finding]:
        """From `explain`, costliest first."""
        return self._explained("lines")

    @property
    def answer(self) -> str:
        """The recommendation, or the study's answer."""
        return "\n\n".join(answer(view).text for view in View.of(self._runs))

    @property
    def warnings(self) -> list[str]:
        return [warning for run in self._runs for warning in run.meta["warnings"]]

    @property
    def passed(self) -> bool:
        """For `compare`: whether the command would exit 0."""
        if any(run.meta["kind"] != "compare" for run in self._runs):
            raise AttributeError("Only the result of gradclock.compare can pass or fail.")
        return all(run.meta["passed"] for run in self._runs)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the result files and `report.html`. `gradclock.load` opens them again."""
        if len(self._runs) > 1:
            raise BadInput("This result joins several stored runs. Copy their folders instead.")
        files.claim(out := Path(folder).expanduser())
        files.save(self._runs[0], out, pages.single_file(self._runs))
        return out

    def __repr__(self) -> str:
        return terminal.as_text(self._runs)

    def _repr_html_(self) -> str:
        return pages.fragment(self._runs)


def load(folder: str | os.PathLike[str]) -> Result:
    """Open the results in a folder."""
    return Result(files.load(Path(folder).expanduser()))


def _workload(factory: Any) -> Any:
    if isinstance(factory, str):
        return factory
    if not callable(factory) or hasattr(factory, "state_dict"):
        raise BadInput(
            f"The factory is a {type(factory).__name__}. Pass a function that returns "
            "(model, inputs, targets, loss_fn), without calling it."
        )
    name = getattr(getattr(factory, "func", factory), "__name__", type(factory).__name__)
    try:
        return Source(name, pickled=pickled(factory))
    except Exception as error:
        raise BadInput(
            f"{name} cannot be sent to a worker ({summary(error)}). "
            "Create that object inside the factory."
        ) from None


def _execute(kind: str, factories: Sequence[Any], given: dict[str, Any]) -> Result:
    for key in given.keys() - set(compose.setting_names()):
        raise unknown("setting", key, compose.setting_names())
    workloads = [_workload(factory) for factory in factories]
    words = [getattr(w, "label", repr(w)) for w in workloads]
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


def run(build: Any = None, **settings: Any) -> Result:
    """Time and check each way to compute a quantity. Settings are those of the command line.

    `build` is a factory, or text such as "model.py:build". Nothing is written without `out=`.
    """
    return _execute("run", [] if build is None else [build], settings)


def explain(build: Any, **settings: Any) -> Result:
    """Charge the time to source lines, and find the causes: see `.findings` and `.lines`."""
    return _execute("explain", [build], settings)


def compare(before: Any, after: Any, **settings: Any) -> Result:
    """Whether two factories give the same gradient, and which is faster: see `.passed`."""
    return _execute("compare", [before, after], settings)
