"""What a name says of a saved file, or of a key in one."""

import re

_TIMING = re.compile(
    "elapsed|second|duration|runtime|timestamp|timing|throughput|speed"
    "|(?<![a-z])(time|fps)s?(?![a-z])",
    re.IGNORECASE,
)
_RECORD = re.compile(
    "loss|curve|hist|metric|accuracy|reward|log(?!i[st]|reg)|(?<![a-z])accs?(?![a-z])",
    re.IGNORECASE,
)
_PROGRESS = re.compile("memory|(?<![a-z])(epoch|step|iter|lr|mem)s?(?![a-z])", re.IGNORECASE)
_SETTINGS = re.compile(r"args|config|cfg|opts?\b|hparam|setting|command|hydra|overrides")
_PRODUCT = re.compile("model|weight|ckpt|checkpoint|pred|emb", re.IGNORECASE)
_NO_MODEL = re.compile(
    r"tfevents|\.(log|wandb|db|png|jpe?g|gif|svg|pdf|html|mp4|avi|wav|pyc?|diff|patch)$"
)


def is_a_timing(key: str) -> bool:
    return bool(_TIMING.search(key))


def tells_of_training(text: str) -> bool:
    """Whether a key, or a line of a file, records how training went."""
    return any(words.search(text) for words in (_TIMING, _RECORD, _PROGRESS))


def is_a_log(file: str) -> bool:
    """Or the run's settings. A faster script may change either."""
    name = re.split("[/:]", file)[-1]  # without its folder or archive
    is_named_so = any(words.search(name) for words in (_TIMING, _RECORD, _SETTINGS))
    return is_named_so and not _PRODUCT.search(name)


def may_hold_a_model(file: str) -> bool:
    return not _NO_MODEL.search(file)
