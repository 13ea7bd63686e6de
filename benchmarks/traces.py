"""`explain` on profiler traces from real GPUs, and on a very large one made from them.

The folder holds the traces, and a README.md whose table has each one's file and busy share.
"""

import argparse
import gzip
import json
import re
import resource
import tempfile
import time
from pathlib import Path

import gradclock
from gradclock.report import units

OUT = Path(__file__).resolve().parents[1] / "outputs/benchmarks/traces.json"
LARGE_BYTES = 10**9
_LINKS = "correlation", "External id", "Sequence number"


def repeated(source: Path, target: Path) -> int:
    """Write the source's events again and again, each time later. Returns how many there are."""
    events = json.loads(gzip.decompress(source.read_bytes()))["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    length = max(e["ts"] + e["dur"] for e in spans) - min(e["ts"] for e in spans)
    rounds = 0
    with target.open("w") as file:
        file.write('{"traceEvents": [\n')
        while file.tell() < LARGE_BYTES:
            for event in events:
                args = event.get("args", {})
                links = {key: args[key] + rounds * 10**6 for key in _LINKS if key in args}
                later = {"ts": event["ts"] + rounds * length, "args": args | links}
                file.write(json.dumps(event | later) + ",\n")
            rounds += 1
        file.write("{}]}")
    return rounds * len(events)


def explained(path: Path) -> dict:
    with tempfile.TemporaryDirectory() as out:
        start = time.monotonic()
        gradclock.explain(str(path), out=out, tracking=False)
        found = json.loads(Path(out, "findings.json").read_text())
    return {
        "seconds": time.monotonic() - start,
        "device": found["trace"]["device"],
        "busy": found["device_busy"],
        "findings": {finding["cause"]: finding["share"] for finding in found["findings"]},
    }


def table(stored: dict) -> str:
    lines = [
        "| Trace | GPU | busy, by the sum of its events | busy, by `explain` | first finding |"
    ]
    lines.append("| --- | --- | --: | --: | --- |")
    for name, row in stored["real"].items():
        first = next((f"`{cause}`, {s:.0%}" for cause, s in row["findings"].items()), "none")
        lines.append(
            f"| {name} | {row['device']} | {row['sum']:.0%} | {row['busy']:.0%} | {first} |"
        )
    large = stored["large"]
    lines.append(
        f"| 1 GB, {large['events'] / 1e6:.1f} million events | | | | read in "
        f"{units.seconds(large['seconds'], 2)} and {units.size(large['peak_bytes'], 2)} |"
    )
    return "\n".join(lines)


def main(folder: Path) -> None:
    rows = re.findall(r"(?m)^\| `(.+?)` \|.*?\| (\d+)% \|", (folder / "README.md").read_text())
    real = {
        name.partition(".")[0]: explained(folder / name) | {"sum": int(busy) / 100}
        for name, busy in rows
    }
    with tempfile.TemporaryDirectory() as scratch:
        source = max((folder / name for name, _ in rows), key=lambda path: path.stat().st_size)
        events = repeated(source, path := Path(scratch, "large.json"))
        large = {"events": events, "seconds": explained(path)["seconds"]}
    large["peak_bytes"] = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    OUT.parent.mkdir(parents=True, exist_ok=True)
    OUT.write_text(json.dumps(stored := {"real": real, "large": large}, indent=1) + "\n")
    print(table(stored))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
