"""Whether a factory gives the same gradient with other arguments."""

from pathlib import Path

from gradclock.errors import Wrong
from gradclock.runner.cases import PlannedCase
from gradclock.runner.gradients import compare
from gradclock.runner.scratch import scratch_folder
from gradclock.runner.workers.requests import Standing
from gradclock.torch_ext.frames import located


def _outcome(first: PlannedCase, variant: PlannedCase, folder: Path) -> Standing:
    try:
        if (match := compare.match(variant, folder, False)) is None:
            compare.export(first, folder, True)
            match = compare.match(variant, folder, True)
    except Wrong as wrong:
        unpaired = isinstance(wrong, compare.Unpaired)
        return Standing("not compared" if unpaired else "differs", f"Cause: {wrong}.")
    except Exception as error:
        return Standing("not compared", f"{located(error).rstrip('.')}.")
    assert match is not None
    if match.differences:
        return Standing("differs", " ".join(match.differences))
    evidence = " ".join(match.gaps + match.notes)
    return Standing("not compared" if match.gaps else "same", evidence, match.rel_error)


def outcomes(first: PlannedCase, variants: list[PlannedCase]) -> list[Standing]:
    """How the gradient of each variant stands to that of the first."""
    with scratch_folder() as scratch:
        compare.export(first, scratch, False)
        return [_outcome(first, variant, scratch) for variant in variants]
