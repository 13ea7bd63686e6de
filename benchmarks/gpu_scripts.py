"""`explain`, `compare` and `tune` on a script on a GPU, held to the script's own clock.

It exits 1 if a step's time is over 10% off, or if a right edit does not pass.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import gradclock

SCRIPT = Path(__file__).with_name("gpu_train.py")
VARIANTS = {
    "amp": ["--amp"],
    "tf32": ["--tf32"],
    "loader": ["--load", "0.04"],
    "compile": ["--compile"],
}
COMMANDS = "explain", "compare", "tune"
MOST_ERROR = 0.1


def own_time(argv: list[str]) -> float:
    """Seconds a step, with nothing of gradclock's in the process. The first epoch is left out."""
    printed = subprocess.check_output([sys.executable, SCRIPT, *argv, "--epochs=6"], text=True)
    return median(map(float, printed.split()[1:]))


def measure(command: str, argv: list[str], out: Path) -> tuple[float, bool]:
    """The time that the command gives the script's step, and whether all else went well."""
    settings = {"argv": argv, "out": out, "tracking": False}
    if command == "compare":
        with tempfile.TemporaryDirectory() as folder:
            edited = Path(folder, "edited.py")
            edited.write_text(SCRIPT.read_text().replace("loss.item()", "loss.detach()"))
            result = gradclock.compare(str(SCRIPT), str(edited), **settings)
        print(result)
        return result.cases.median_s[0], result.passed
    result = {"explain": gradclock.explain, "tune": gradclock.tune}[command](
        str(SCRIPT), **settings
    )
    print(result)
    if command == "tune":
        return result.cases.median_s[0], "wrong" not in set(result.cases.status)
    return json.loads((out / "findings.json").read_text())["call_s"], True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("variant", choices=VARIANTS)
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu/scripts"))
    given, theirs = parser.parse_known_args()  # the rest is the script's
    argv = [*VARIANTS[given.variant], *theirs]
    true_s = own_time(argv)
    found_s, is_right = measure(given.command, argv, given.out / f"{given.command}-{given.variant}")
    print(f"By its own clock a step takes {true_s * 1e3:.1f} ms, and by ours {found_s * 1e3:.1f}.")
    sys.exit(0 if is_right and abs(found_s / true_s - 1) <= MOST_ERROR else 1)
