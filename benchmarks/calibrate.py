"""Repeats `gradclock check`, quiet and beside a busy process, against torch.utils.benchmark."""

import argparse
import contextlib
import io
import json
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch.utils.benchmark import Timer

from gradclock.commands import calibration
from gradclock.results.files import write_files
from gradclock.runner.factories.loading import move
from gradclock.runner.workers.processes import zygote
from gradclock.sweeps.config import compose
from gradclock.sweeps.config.plan import Planner
from gradclock.sweeps.models.calibration import repeated

# Bursts of arithmetic and memory traffic on every core, which start and stop at random.
BUSY = """
import random, time, torch
x, y = torch.randn(700, 700), torch.randn(20_000_000)
while True:
    end = time.time() + random.uniform(0.05, 0.6)
    while time.time() < end:
        x @ x, y.mul_(1.0)
    time.sleep(random.uniform(0, 0.3))
"""
OUT = Path(__file__).parents[1] / "outputs/benchmarks"
TRUTHS = (1.0, calibration.LARGER)
Trial = list[tuple[float, float, float, str]]  # for each truth: ratio, low, high and verdict


@contextlib.contextmanager
def machine_kept(condition: str) -> Iterator[None]:
    """Quiet or busy. The busy process also ends if this one is told to."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    noise = subprocess.Popen([sys.executable, "-c", BUSY if condition == "busy" else ""])
    try:
        yield
    finally:
        noise.kill()


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("repeats", type=int, nargs="?", default=100)
    parser.add_argument("--resume", action="store_true", help="go on from the trials so far")
    return parser


def ours(config: dict) -> tuple[Trial, float]:
    """Also the time that its turns took: every block, retaken or not, and the warm-up calls."""
    with contextlib.redirect_stderr(io.StringIO()):
        run = calibration.run_check(config, "calibrate")
    spent = sum(s.seconds * (s.calls + (s.phase == "total")) for s in run.samples)
    return [(r.value, r.low, r.high, r.verdict) for r in calibration.ratios(run)], spent


def theirs(seconds: float, device: str) -> Trial:
    """It gives no verdict, so it gets our rule on a bootstrap interval of its blocks' medians."""
    generator, medians = np.random.default_rng(), []
    for repeats in (10, 10, 11):
        work = repeated(repeats=repeats)
        names = {
            "call": work.methods["repeat"],
            "data": (work.model, *move(work, torch.device(device))),
        }
        times = Timer("call(*data)", globals=names).blocked_autorange(min_run_time=seconds).times
        medians.append(np.median(generator.choice(times, (1000, len(times))), axis=1))
    found = []
    for other in medians[1:]:
        sure_low, low, value, high, sure_high = np.percentile(
            other / medians[0], [0.5, 2.5, 50, 97.5, 99.5]
        )
        different = "slower" if sure_low > 1 else "faster" if sure_high < 1 else "unclear"
        found.append((value, low, high, "same" if low >= 0.97 and high <= 1.03 else different))
    return found


def line(name: str, trials: list[Trial]) -> str:
    counts, errors = Counter[str](), []
    for trial in trials:
        counts["false"] += trial[0][3] in ("faster", "slower")
        counts["found"] += trial[1][3] == "slower"
        for (value, low, high, _), truth in zip(trial, TRUTHS, strict=True):
            counts["held"] += low <= truth <= high
            errors.append(abs(value / truth - 1))
    shares = [
        counts["false"] / len(trials),
        counts["found"] / len(trials),
        counts["held"] / len(errors),
    ]
    cells = [f"{share:.1%}" for share in (*shares, median(errors), max(errors))]
    return f"| {name} | {len(trials)} | {' | '.join(cells)} |"


def table(stored: dict) -> str:
    head = (
        f"| {stored.get('device', '')}".rstrip()
        + " | repeats | false verdicts | 10% found | interval holds the truth | median error "
    )
    lines = [line(name, trials) for name, trials in stored["trials"].items()]
    return "\n".join([head + "| worst error |", "| --- |" + " --: |" * 6, *lines])


def main(repeats: int, resume: bool, device: str, out: Path) -> None:
    path = out / ("calibration.json" if device == "cpu" else f"calibration-{device}.json")
    config = compose.job_values(compose.compose(["threads=1", f"device={device}"]))
    with zygote() as parent:
        stored = {"machine": Planner(parent).inventory.machine, "trials": defaultdict(list)}
        stored |= {"device": device} if device != "cpu" else {}
        if resume and path.exists():
            earlier = json.loads(path.read_text())
            if earlier["machine"] != stored["machine"]:
                sys.exit(f"{path} is from another machine. Run again without --resume.")
            stored["trials"].update(earlier["trials"])
        for condition in ("quiet", "busy"):
            ours_so_far = stored["trials"][f"gradclock, {condition}"]
            with machine_kept(condition):
                while len(ours_so_far) < repeats:
                    trial, spent = ours(config)
                    pair = {
                        "gradclock": trial,
                        "`torch.utils.benchmark`": theirs(spent / 3, device),
                    }
                    for name, found in pair.items():
                        rounded = [(*np.round(one[:3], 5).tolist(), one[3]) for one in found]
                        stored["trials"][f"{name}, {condition}"].append(rounded)
                    write_files({path: json.dumps(stored) + "\n"})
                    print(line(condition, ours_so_far), file=sys.stderr)
    print(table(stored))


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=OUT)
    main(**vars(parser.parse_args()))
