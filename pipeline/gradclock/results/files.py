"""The files of a result folder: writing them whole or not at all, and reading them strictly."""

import json
import os
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from gradclock.errors import BadInput
from gradclock.results.findings import Change, Explanation, Finding, LineCost
from gradclock.results.memory import Grower, Holder, MemoryFinding
from gradclock.results.records import FORMAT, Row, Run, Sample
from gradclock.results.run_record import RunRecord
from gradclock.results.tables import from_csv, read_text, to_csv
from gradclock.results.upgrade import LATER_COLUMNS, as_summed, upgrade

PATCH = "tune.patch"
NAMES = ("run.json", "cases.csv", "samples.csv", "findings.json", "report.html", PATCH)
SUMMARY = "summary.md"  # left unwritten where somebody else's is, as no run needs it


def write_files(files: Mapping[Path, str | bytes], stale: Sequence[Path] = ()) -> None:
    """Remove the stale files and replace the others, in order.

    That starts only once all are on disk, so a full disk changes nothing.
    """
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}.draft") for path in files}
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with drafts[path].open("wb") as file:
                file.write(
                    content.encode(errors="replace") if isinstance(content, str) else content
                )
                file.flush()
                os.fsync(file.fileno())
        for path in stale:
            path.unlink(missing_ok=True)
        for path, draft in drafts.items():
            os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()


def to_json(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False) + "\n"


def require_writable(folder: Path) -> None:
    """Refuse a folder that cannot be made or written, leaving nothing behind."""
    try:
        existing = next(p for p in (folder, *folder.absolute().parents) if p.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise BadInput(
            f"out={folder} cannot be written: {error.strerror}. Choose a folder that you can write."
        ) from None


def _is_ours(path: Path) -> bool:
    """Whether the folder's `run.json` is gradclock's and lists this file."""
    try:
        meta = json.loads(read_text(path.with_name("run.json")))
        return meta["format"] <= FORMAT and path.name in meta["files"]
    except (BadInput, ValueError, KeyError, TypeError):
        return False


def claim(folder: Path) -> None:
    """Refuse a folder where writing results would replace somebody else's file."""
    require_writable(folder)
    _refuse_others(folder, NAMES)


def _refuse_others(folder: Path, names: Sequence[str]) -> None:
    for path in (folder / name for name in names):
        if path.exists() and not _is_ours(path):
            raise BadInput(
                f"out={folder} holds a {path.name} that this version of gradclock did not write. "
                "Move that file, or choose another out=."
            )


def _checksum(records: Sequence[tuple]) -> int:
    """With numbers to 9 digits: it survives a re-save, but not rounding, edits or lost rows."""
    lines = (
        " ".join(f"{v:.9g}" if isinstance(v, int | float) else str(v) for v in r) for r in records
    )
    return (
        sum(zlib.crc32(" ".join(line.split()).encode(errors="replace")) for line in lines) % 2**32
    )


def _contents(run: Run) -> dict[str, dict[str, int]]:
    tables: dict[str, Sequence[tuple]] = {
        "cases.csv": list(map(as_summed, run.rows)),
        "samples.csv": run.samples,
    }
    return {name: {"rows": len(t), "checksum": _checksum(t)} for name, t in tables.items()}


def save(run: Run, folder: Path, report: str | None = None, summary: str | None = None) -> None:
    """Write a run over any earlier one in a folder that `claim` has accepted."""
    files: dict[str, str | bytes] = {
        "samples.csv": to_csv(Sample, run.samples),
        "cases.csv": to_csv(Row, run.rows),
    }
    if run.patch:
        files[PATCH] = run.patch
    if run.explanation is not None:
        files["findings.json"] = to_json({"format": FORMAT, **run.explanation})
    if report is not None:
        files["report.html"] = report
    if summary is not None and (not (folder / SUMMARY).exists() or _is_ours(folder / SUMMARY)):
        files[SUMMARY] = summary
    meta = {"format": FORMAT, **run.meta, "contents": _contents(run)}
    _replace(folder, files, meta)


def save_sweep(folder: Path, runs: Sequence[Run], jobs: int, report: str | None = None) -> None:
    """Write the top of a sweep's folder: the joined table, and a `run.json` naming the jobs."""
    files = {"cases.csv": to_csv(Row, [row for run in runs for row in run.rows])}
    if report is not None:
        files["report.html"] = report
    held = {str(run.meta["job"]): run.meta["id"] for run in runs}
    _replace(folder, files, {"format": FORMAT, "planned_jobs": jobs, "jobs": held})


def _replace(folder: Path, files: Mapping[str, str | bytes], meta: Mapping[str, object]) -> None:
    _refuse_others(folder, [*files, "run.json"])  # one may have come since `claim`
    stale = [folder / n for n in (*NAMES[1:], SUMMARY) if n not in files and _is_ours(folder / n)]
    # The listing goes first, so that a kill leaves no file that `claim` takes for another's.
    listing = {"run.json": to_json({**meta, "files": sorted([*files, "run.json"])})}
    write_files({folder / name: text for name, text in {**listing, **files}.items()}, stale)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{path} is cut short or damaged at line {error.lineno}. Restore it, or run again."
        ) from None
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise BadInput(f"{path} names no format, so gradclock did not write it. Check the path.")
    if version > FORMAT:
        raise BadInput(
            f"{path} has format {version}, and this gradclock reads up to format {FORMAT}. "
            "Upgrade gradclock."
        )
    return content


def _load_job(folder: Path, meta: dict[str, Any]) -> Run:
    if missing := sorted({"contents", "files"} - meta.keys()):
        raise BadInput(f"{folder / 'run.json'} lacks {missing[0]!r}. Restore it, or run again.")
    rows = sorted(from_csv(Row, folder / "cases.csv", LATER_COLUMNS), key=lambda row: row.case)
    run = Run(cast(RunRecord, meta), rows, from_csv(Sample, folder / "samples.csv"))
    for name, found in _contents(run).items():
        written = meta["contents"][name]
        if found["rows"] != written["rows"]:
            raise BadInput(
                f"{folder / name} has {found['rows']} rows, not the {written['rows']} that were "
                "written: it was cut short or edited. Restore it, or run again."
            )
        if found != written:
            raise BadInput(
                f"{folder / name} no longer holds the values that were written: a spreadsheet or "
                "an editor rounded or changed them. Restore it, or run again."
            )
    stored = _read_json(folder / "findings.json") if "findings.json" in meta["files"] else None
    try:
        upgrade(meta, rows, stored)
        TypeAdapter(RunRecord).validate_python(meta)
    except (ValidationError, AttributeError, KeyError, TypeError) as error:
        at = error.errors()[0]["loc"] if isinstance(error, ValidationError) else error.args
        raise BadInput(
            f"{folder} holds a JSON file that was edited or damaged ({'.'.join(map(str, at))}). "
            "Restore it, or run again."
        ) from None
    if stored:
        stored["findings"] = [Finding(**item) for item in stored["findings"]]
        stored["lines"] = [LineCost(**item) for item in stored["lines"]]
        if "changes" in stored:
            stored["changes"] = [Change(**item) for item in stored["changes"]]
        if memory := stored.get("memory"):
            memory["lines"] = [Holder(**item) for item in memory["lines"]]
            memory["growing"] = [Grower(**item) for item in memory["growing"]]
            memory["findings"] = [MemoryFinding(**item) for item in memory["findings"]]
        run.explanation = cast(Explanation, stored)
    if PATCH in meta["files"] and (folder / PATCH).is_file():  # it may have been moved to be used
        run.patch = (folder / PATCH).read_bytes()
    return run


def note_lost_jobs(runs: Sequence[Run], planned: int) -> str:
    """Name the jobs of a sweep that did not finish, and have its runs' reports say so."""
    complete = {run.meta["job"] for run in runs if run.meta["complete"]}
    lost = ", ".join(str(number) for number in range(planned) if number not in complete)
    for run in runs if lost else ():
        run.meta["lost_jobs"] = lost
    return lost


def _load_sweep(folder: Path, jobs: Mapping[str, str], planned: int) -> list[Run]:
    runs = [_load_job(folder / job, _read_json(folder / job / "run.json")) for job in jobs]
    for run, (job, run_id) in zip(runs, jobs.items(), strict=True):
        if run.meta["id"] != run_id:
            raise BadInput(
                f"{folder / job} holds a later run than the sweep in {folder}, whose other jobs "
                "may be of other code. Finish that later run, or name the jobs' folders."
            )
    note_lost_jobs(runs, planned)
    return runs


def load(folder: Path) -> list[Run]:
    """The run in a folder, a sweep's runs, or those of the result folders directly inside."""
    if folder.name in NAMES and folder.is_file():
        folder = folder.parent
    if not (folder / "run.json").exists():
        if inner := sorted(folder.glob("*/run.json")):
            return [run for path in inner for run in load(path.parent)]
        raise BadInput(f"{folder} holds no run.json. Name a folder that was a run's out=.")
    meta = _read_json(folder / "run.json")
    if "jobs" in meta:
        return _load_sweep(folder, meta["jobs"], meta.get("planned_jobs", 0))
    return [_load_job(folder, meta)]
