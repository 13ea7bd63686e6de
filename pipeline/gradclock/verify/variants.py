"""Whether a factory gives the same gradient with other arguments."""

from pathlib import Path

from gradclock.core.cases import PlannedCase
from gradclock.core.run_record import Standing
from gradclock.errors import Wrong
from gradclock.scratch import scratch_folder
from gradclock.verify import compare
from gradclock.workloads.frames import located


def _outcome(first: PlannedCase, variant: PlannedCase, folder: Path) -> tuple[Standing, str]:
    try:
        if (match := compare.match(variant, folder, False)) is None:
            compare.export(first, folder, True)
            match = compare.match(variant, folder, True)
    except Wrong as wrong:
        unpaired = isinstance(wrong, compare.Unpaired)
        return "not compared" if unpaired else "differs", f"Cause: {wrong}."
    except Exception as error:
        return "not compared", f"{located(error).rstrip('.')}."
    assert match is not None
    if match.differences:
        return "differs", " ".join(match.differences)
    return "not compared" if match.gaps else "same", " ".join(match.gaps + match.notes)


def outcomes(first: PlannedCase, variants: list[PlannedCase]) -> list[tuple[Standing, str]]:
    """Each with its evidence."""
    with scratch_folder() as scratch:
        compare.export(first, scratch, False)
        return [_outcome(first, variant, scratch) for variant in variants]
