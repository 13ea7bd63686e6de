"""What a name says of a saved file, or of a key in one."""

import re


def _words(anywhere: str, alone: str) -> re.Pattern[str]:
    return re.compile(f"{anywhere}|(?<![a-z])({alone})s?(?![a-z])", re.IGNORECASE)


_LOG = "log(?!.?(prob|mel|std|var|scale|lik|spec))"  # and no logarithm
_TIMING = _words(
    "elapsed|second|duration|runtime|timestamp|timing|throughput|speed", "time|fps|sec|ms|per.s"
)
_RECORD = _words(
    "loss|curve|hist|metric|accuracy|reward|grad.?norm|logg|logfile|trainlog|random.?state",
    f"acc|nll|lr|rng|{_LOG}",
)
_PROGRESS = _words("memory", "epoch|step|iter|mem")
_SETTINGS = _words("config|hparam|setting|command|hydra|overrides", "arg|cfg|opt|option")
_PRODUCT = re.compile("model|weight|ckpt|checkpoint|pred|emb", re.IGNORECASE)
_DECIMAL = re.compile(r"\d\.\d")
_OF_THE_RUN = re.compile(r"\.py\b|import torch|(workers|batch.?size|seed|device)\W? *[:=]")
_NO_MODEL = re.compile(
    r"tfevents|\.(log|wandb|db|png|jpe?g|gif|svg|pdf|html|mp4|avi|wav|pyc?|diff|patch)$"
    r"|^tmp\w{8}(\.\w+)?$"  # as `tempfile` names them
)


def is_a_timing(key: str) -> bool:
    return bool(_TIMING.search(key))


def tells_of_training(key: str) -> bool:
    """Whether it records how training went."""
    return any(words.search(key) for words in (_TIMING, _RECORD, _PROGRESS))


def tells_of_the_run(text: str) -> bool:
    """Whether it reads like a log, a command, settings or the script's own code."""
    return bool(_OF_THE_RUN.search(text) or (tells_of_training(text) and _DECIMAL.search(text)))


def _is_named(file: str, *kinds: re.Pattern[str]) -> bool:
    name = re.split("[/:]", file)[-1]  # without its folder or archive
    return any(words.search(name) for words in kinds) and not _PRODUCT.search(name)


def is_a_log(file: str) -> bool:
    return _is_named(file, _TIMING, _RECORD)


def is_of_settings(file: str) -> bool:
    return _is_named(file, _SETTINGS)


def may_hold_a_model(file: str) -> bool:
    return not _NO_MODEL.search(file.lower())
