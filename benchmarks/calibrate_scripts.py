"""Repeats `gradclock compare` of a script with itself, quiet and beside a busy process."""

import contextlib
import io
import json
import sys
from pathlib import Path
from statistics import median
from unittest import mock

import calibrate

import gradclock
from gradclock.results.files import write_files
from gradclock.runner.jobs import loops
from gradclock.runner.training import lockstep
from gradclock.runner.workers.processes import zygote

CASES = Path(__file__).parents[1] / "tests/cases/edits"
SCRIPTS = "policy.py", "by_hand.py", "diffusion.py", "recurrent.py"  # they take turns
OUT = calibrate.OUT / "calibration-scripts.json"


def trial(name: str) -> list:
    """The ratio, its interval and its verdict, with the default timing."""
    with contextlib.redirect_stderr(io.StringIO()):
        row = gradclock.compare(str(CASES / name), str(CASES / name)).cases.iloc[1]
    return [*(round(value, 5) for value in (row.ratio, row.ratio_low, row.ratio_high)), row.verdict]


def line(condition: str, trials: list[list]) -> str:
    false = sum(verdict in ("faster", "slower") for *_, verdict in trials)
    held = sum(low <= 1 <= high for _, low, high, _ in trials)
    errors = [abs(ratio - 1) for ratio, *_ in trials]
    shares = false / len(trials), held / len(trials), median(errors), max(errors)
    return f"| {condition} | {len(trials)} | {' | '.join(f'{share:.1%}' for share in shares)} |"


def table(stored: dict) -> str:
    head = "| A script against itself | repeats | false verdicts | interval holds the truth "
    lines = [line(condition, trials) for condition, trials in stored.items() if trials]
    return "\n".join([head + "| median error | worst error |", "| --- |" + " --: |" * 5, *lines])


def main(repeats: int, resume: bool) -> None:
    stored = json.loads(OUT.read_text()) if resume and OUT.exists() else {"quiet": [], "busy": []}
    # The check goes just far enough to find a short epoch, as only the timing is on trial.
    first, *_ = lockstep.PACES
    with (
        zygote(),
        mock.patch.object(lockstep, "PACES", {first: (1, 24)}),
        mock.patch.object(loops, "_CHECK_SHARE", 1),
    ):
        for condition, trials in stored.items():
            with calibrate.machine_kept(condition):
                while len(trials) < repeats:
                    trials.append(trial(SCRIPTS[len(trials) % len(SCRIPTS)]))
                    write_files({OUT: json.dumps(stored) + "\n"})
                    print(line(condition, trials), file=sys.stderr)
    print(table(stored))


if __name__ == "__main__":
    main(**vars(calibrate.argument_parser(__doc__).parse_args()))
