"""Everything that awaits a GPU, in short steps that resume. It ends in one archive."""

import argparse
import contextlib
import json
import math
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import gpu_scripts
import yaml

ROOT = Path(__file__).resolve().parents[1]
OUT = Path("outputs/gpu")
DEVICE = "cuda"
STEP_S = 9 * 60
TRIES = 5  # a step that reaches its limit goes on from where it was


def steps(size: str) -> Iterator[tuple[str, list[str]]]:
    """Each one's name, and its arguments to Python."""
    for path in sorted(Path("tests").rglob("test_*.py")):
        if "mark.gpu" in path.read_text():
            yield path.stem, ["-m", "pytest", "-q", "-m", "gpu", str(path)]
    for command, variant in product(gpu_scripts.COMMANDS, gpu_scripts.VARIANTS):
        words = f"benchmarks/gpu_scripts.py {command} {variant} --out={OUT}/scripts"
        yield f"{command}-{variant}", words.split()
    for study in yaml.safe_load(Path("params.yaml").read_text())["studies"]:
        words = f"study={study} size={size} device=[cpu,{DEVICE}] out={OUT}/results/{study}"
        yield study, ["-m", "gradclock", "run", *words.split(), "report=off", "tracking=off"]
    for name, part in (("race", "gpu"), ("full_size", "full_size")):
        yield name, ["benchmarks/speed.py", part, f"--out=../{OUT}/benchmarks"]
    options = ["--resume", f"--device={DEVICE}", f"--out={OUT}/benchmarks"]
    for repeats in range(5, 51, 5):
        yield f"calibration-{repeats}", ["benchmarks/calibrate.py", str(repeats), *options]


def attempt(words: list[str], log: Path, seconds: float) -> int | None:
    """The exit status, or None if the time ran out."""
    with log.open("a") as file:
        process = subprocess.Popen([sys.executable, *words], stdout=file, stderr=file)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)
        process.wait()
        return None


def run(todo: dict[str, list[str]], minutes: float) -> list[str]:
    """Returns the steps that are not done."""
    deadline, logs = time.monotonic() + 60 * minutes, OUT / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    for name, words in todo.items():
        for _ in range(TRIES):
            if (logs / f"{name}.done").exists() or (left := deadline - time.monotonic()) <= 0:
                break
            print(f"{name}: ", end="", flush=True)
            status = attempt(words, log := logs / f"{name}.log", min(STEP_S, left))
            print({0: "done", None: "paused"}.get(status, f"failed, see {log}"))
            if status == 0:
                log.with_suffix(".done").touch()
            elif status:
                break
    return [name for name in todo if not (logs / f"{name}.done").exists()]


def main(minutes: float, size: str) -> None:
    words = sys.executable, "-m", "gradclock", "machine"
    machine, stored = subprocess.check_output(words, text=True), OUT / "results/machine.json"
    if not json.loads(machine)["gpus"]:
        sys.exit("torch can use no GPU here. `gradclock check device=cuda` says why.")
    if stored.exists() and stored.read_text() != machine:
        sys.exit(f"{OUT} is from another machine or other versions. Move it away, and run again.")
    stored.parent.mkdir(parents=True, exist_ok=True)
    stored.write_text(machine)
    left = run(dict(steps(size)), minutes)
    print(f"Wrote {shutil.make_archive(str(OUT), 'gztar', OUT)}, for `make reference ARCHIVE=`.")
    if left:
        sys.exit(f"Not done: {', '.join(left)}. The same command goes on with those.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--size", default="default", help="of the studies")
    with contextlib.chdir(ROOT):
        main(**vars(parser.parse_args()))
