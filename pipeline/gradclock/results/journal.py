"""The finished comparisons of an unfinished job, kept so that the same command can resume."""

import hashlib
import json
import os
import re
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from gradclock.results.files import write_files
from gradclock.results.likeness import TrainingMatch
from gradclock.results.memory import Outlook
from gradclock.results.records import Row, Sample
from gradclock.results.run_record import Span


@dataclass
class Measured:
    """What one comparison yielded."""

    rows: list[Row] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # on "the same gradient", between sides
    likeness: dict[int, TrainingMatch] = field(default_factory=dict)  # of loops, by case
    growth: dict[int, Outlook] = field(default_factory=dict)  # of their memory, by case
    timed: Span = field(default_factory=lambda: Span(steps=0, period=0))  # of loops


def journal_folder(out: Path) -> Path:
    """Inside `out`, except under DVC, which deletes a stage's outputs before it runs."""
    if root := os.environ.get("DVC_ROOT"):
        name = hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:16]
        return Path(root, ".dvc", "tmp", "gradclock", name)
    return out / ".gradclock-journal"


class Journal:
    """A file per comparison. Files left under another fingerprint are dropped, never read."""

    def __init__(self, folder: Path, fingerprint: str) -> None:
        self.folder = folder
        try:
            head = json.loads((folder / "head.json").read_text())
            resumes = head["fingerprint"] == fingerprint
        except (OSError, ValueError, KeyError):
            resumes = False
        if not resumes:
            discard(folder)
            head = {"fingerprint": fingerprint, "id": uuid.uuid4().hex}
            write_files({folder / "head.json": json.dumps(head)})
        self.run_id: str = head["id"]

    def read(self, comparison: int) -> Measured | None:
        try:
            entry = json.loads((self.folder / f"{comparison}.json").read_text())
        except (OSError, ValueError):
            return None
        if entry.get("id") != self.run_id:  # a cluster's job outlived the sweep that started it
            return None
        return TypeAdapter(Measured).validate_python(entry)

    def write(self, comparison: int, measured: Measured) -> None:
        entry = {"id": self.run_id, **asdict(measured)}
        write_files({self.folder / f"{comparison}.json": json.dumps(entry)})


def discard(folder: Path) -> None:
    """Remove a journal's own files, and its folder if nothing else is there."""
    for path in folder.glob("*"):
        if re.fullmatch(r"\.?(head|\d+)\.json(\.\d+\.draft)?", path.name):
            path.unlink()
    with suppress(OSError):
        folder.rmdir()
