"""How far the check of a script reached, in words."""

from gradclock.core.training import Likeness


def reach(like: Likeness) -> str:
    """Words that follow "compared over"."""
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


def outcome(like: Likeness) -> str:
    """One sentence, for as soon as the check is over."""
    if like["difference"]:
        return f"It trains differently: {like['difference']}."
    if like["unchecked"]:
        return f"It could not be checked, as {like['unchecked']}."
    return f"It trains alike over {reach(like)}."
