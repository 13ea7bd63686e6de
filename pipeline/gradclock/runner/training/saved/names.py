"""What a name says of a saved file, or of a key in one."""

import re

_RECORD = re.compile(
    "loss|curve|hist|metric|accuracy|reward|log(?!i[st]|reg)"
    "|elapsed|second|runtime|timestamp|throughput|speed|memory"
    "|(?<![a-z])(time|epoch|step|iter|acc|lr|fps|mem)s?(?![a-z])",
    re.IGNORECASE,
)
_SETTINGS = re.compile("args|config|cfg|opt|hparam|setting|command|hydra|overrides", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"tfevents|\.(log|wandb|db|png|jpe?g|gif|svg|pdf|html|mp4|avi|wav|pyc?|diff|patch)$"
)


def is_a_record(name: str) -> bool:
    """Of how training went, which a faster script may change."""
    return bool(_RECORD.search(name))


def is_of_settings(name: str) -> bool:
    return bool(_SETTINGS.search(name))


def may_hold_a_model(name: str) -> bool:
    return not _NO_MODEL.search(name)
