"""Whether two loops train alike and how far that was checked, as a record and in words."""

from typing import NotRequired

from typing_extensions import TypedDict

_DRAWS_OTHERWISE = (
    "Its tensors' layout or its loader's workers change where random numbers fall, so a run will "
    "differ from the original as one with another seed would"
)


class TrainingMatch(TypedDict):
    """The outcome of the check for one loop."""

    difference: str  # empty if none was found
    only_precision: bool  # whether that is all of the difference
    unchecked: str  # why nothing can be said, if so
    error: float  # the typical one of a tensor's gradient
    steps: int  # how many were compared
    epochs: int  # how many ends of one were passed
    has_skipped: bool
    has_ended: bool  # whether the check came to the script's end
    step_ratio: float  # its steps for each of the original's
    periods: list[int]
    all_steps: NotRequired[int]  # in the whole script, if the check came to its end
    draws_otherwise: NotRequired[bool]  # whether its layouts or workers move its random numbers
    missed_branch: NotRequired[str]  # the line of one that only this loop has, and that never ran
    saves_otherwise: NotRequired[str]  # how the files that it saves differ, where that may be meant
    eased: str  # how and why the check was less strict than usual, if it was


def _extent(like: TrainingMatch) -> str:
    text = f"{like['steps']:,} steps and "
    if like["epochs"] > 1:
        text += f"the ends of {like['epochs']:,} epochs"
    else:
        text += "one epoch's end" if like["epochs"] else "no epoch's end"
    if like["has_skipped"]:
        later = "" if like["has_ended"] else ", and later ones were not reached"
        return f"{text}. The steps between were skipped{later}"
    if like["has_ended"]:
        return f"{text}, which is the whole script"
    return f"{text}. Later training was not reached"


def reach(like: TrainingMatch) -> str:
    """Words that follow "compared over"."""
    draws = _DRAWS_OTHERWISE if like.get("draws_otherwise") else ""
    missed = (line := like.get("missed_branch")) and f"The check never took its branch at {line}"
    return ". ".join(filter(None, [_extent(like), missed, like["eased"].rstrip("."), draws]))


def on_files(like: TrainingMatch) -> str:
    """Sentences on how its saved files differ, or nothing."""
    return f"{like['saves_otherwise']}." if like.get("saves_otherwise") else ""


def outcome(like: TrainingMatch) -> str:
    """One sentence, for as soon as the check is over."""
    if like["difference"]:
        return f"It trains differently: {like['difference']}."
    if like["unchecked"]:
        return f"It could not be checked, as {like['unchecked']}."
    return f"It trains alike over {reach(like)}. {on_files(like)}".strip()
