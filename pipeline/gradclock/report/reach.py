"""How far the check of a script reached, in words."""

from gradclock.core.training import Likeness


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def reach(like: Likeness) -> str:
    """Words that follow "compared over"."""
    steps, epochs = _counted(like["steps"], "step"), _counted(like["epochs"], "epoch")
    text = f"{steps} and the ends of {epochs}" if like["epochs"] else f"{steps} and no epoch's end"
    if like["has_skipped"]:
        text += ", skipping the steps between"
    if like["has_ended"]:
        return f"{text}, to the end of the script"
    return f"{text}. Later training was not reached"


def outcome(like: Likeness) -> str:
    """One sentence, for as soon as the check is over."""
    if like["difference"]:
        return f"It trains differently: {like['difference']}."
    if like["unchecked"]:
        return f"It could not be checked, as {like['unchecked']}."
    return f"It trains alike over {reach(like)}."
