"""Whether a factory gives the same gradient with other arguments."""

import tempfile
from pathlib import Path

from gradclock.errors import Wrong
from gradclock.measure import sides
from gradclock.specs import Entry
from gradclock.workloads.frames import located

Outcome = tuple[str, str]  # one of `same`, `differs` and `not compared`; and the evidence


def _outcome(first: Entry, variant: Entry, folder: Path) -> Outcome:
    try:
        if (match := sides.match(variant, folder, False)) is None:
            sides.export(first, folder, True)
            match = sides.match(variant, folder, True)
    except Wrong as wrong:
        outcome = "not compared" if isinstance(wrong, sides.Unpaired) else "differs"
        return outcome, f"Cause: {wrong}."
    except Exception as error:
        return "not compared", f"{located(error).rstrip('.')}."
    assert match is not None
    if match.differences:
        return "differs", " ".join(match.differences)
    return "not compared" if match.gaps else "same", " ".join(match.gaps + match.notes)


def outcomes(first: Entry, variants: list[Entry]) -> list[Outcome]:
    with tempfile.TemporaryDirectory(prefix="gradclock-") as scratch:
        sides.export(first, Path(scratch), False)
        return [_outcome(first, variant, Path(scratch)) for variant in variants]
