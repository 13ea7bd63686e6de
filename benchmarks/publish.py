"""Stores the latest benchmark results in the repository, and puts their tables in the docs."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import calibrate
import calibrate_scripts
import explain_cases
import limits
import memory_cases
import mutations
import rank_cases
import script_cases
import speed
import traces
import tune_cases

ROOT = Path(__file__).parents[1]
STORED = ROOT / "reports/benchmarks"
PAGES = ROOT / "docs/benchmarks"
_TABLES = {
    "calibration.json": calibrate.table,
    "calibration-cuda.json": calibrate.table,
    "calibration-scripts.json": calibrate_scripts.table,
    "mutations.json": mutations.table,
    "explain-cases.json": explain_cases.table,
    "explain-shared.json": explain_cases.shared_table,
    "memory-cases.json": memory_cases.table,
    "rank-cases.json": rank_cases.table,
    "script-cases.json": script_cases.table,
    "tune-cases.json": tune_cases.table,
    "traces.json": traces.table,
    "limits.json": limits.table,
}


def tables() -> Iterator[tuple[Path, str]]:
    """Each table that the stored results give, with its page."""
    for path in sorted(STORED.iterdir()):
        if path.is_dir():
            page = "second-order.md" if path.name in speed.SECOND_ORDER else "per-sample.md"
            yield from ((PAGES / page, table) for table in speed.tables(path))
        else:
            yield PAGES / "verdicts.md", _TABLES[path.name](json.loads(path.read_text()))


if __name__ == "__main__":
    shutil.copytree(ROOT / "outputs/benchmarks", STORED, dirs_exist_ok=True)
    for page, table in tables():
        text, opening = page.read_text(), "|".join(table.split("|")[:3])
        old = re.search(rf"(?m)^{re.escape(opening)}.*(\n\|.*)*", text)
        page.write_text(text.replace(old[0], table) if old else f"{text}\n{table}\n")
