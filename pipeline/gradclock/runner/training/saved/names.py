"""What a name says of a saved file, or of a place in one.

No name keeps anything from being compared. It only tells how grave a difference is, and a name
that is not listed here is taken for a result's.
"""

import re
from pathlib import Path


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])({words})(e?s)?(?![a-z])", re.IGNORECASE)


_CLOCK = _any_word(
    "time|runtime|walltime|timing|timestamp|elapsed|duration|took|eta|dt|"
    "second|sec|s|ms|minute|throughput|speed|fps|sps|mfu"
)
_MEMORY = _any_word("memory|mem|rss|vram|[kmg]i?b")
_STATISTIC = _any_word("mean|std|var|scale|pred|prediction|label|target")
_PROGRESS = _any_word("epoch|step|iter|iteration")
_METRIC = _any_word(
    "loss|acc|accuracy|accuracie|nll|ppl|perplexity|reward|lr|learning.?rate|grad.?norm|"
    "history|hist|curve|metric|progress|logfile|"
    "(train)?log(?!.?(prob|mel|std|var|scale|lik|spec))"  # and no logarithm
)
_GROUP_OF_SETTINGS = _any_word(
    "config|hparam|param|setting|command|cmd|hydra|override|arg|cfg|opt|option"
)
_SETTING = _any_word(
    "hyper_parameter|worker|thread|prefetch|pin|device|compile|compiled|fused|foreach|amp|tf32|"
    "benchmark|channels_last|batch.?size|interval|every|freq|frequency|(logging|save|eval)_step|"
    "verbose|argv|pid|host|hostname|date|dir|dirpath|path|version|commit|loop"
)
_BY_PRODUCT = _any_word("hparam|debug|profile|profiler|trace|lock")
_STORE = re.compile(r"cache|/(torchinductor|mlruns|wandb)")
_PRODUCT = re.compile(r"model|weight|ckpt|checkpoint|pred|emb|(?<!la)test|\.npy$", re.IGNORECASE)
_CHART = re.compile(r"\.(svg|pdf|html)$", re.IGNORECASE)
_MEDIA = re.compile(r"\.(png|jpe?g|gif|bmp|tiff?|webp|wav|mp[34]|avi|webm)$", re.IGNORECASE)
_NO_OUTPUT = re.compile(
    r"\.(wandb|pyc?|diff|patch)$"  # a tracker's log, or code
    r"|^tmp\w{8}(\.\w+)?$"  # as `tempfile` names them
)


def is_of_a_clock(name: str) -> bool:
    return bool(_CLOCK.search(name) and not _STATISTIC.search(name))


def is_of_memory(name: str) -> bool:
    return bool(_MEMORY.search(name) and not _STATISTIC.search(name))


def is_of_a_setting(name: str) -> bool:
    """Of one that an edit for speed may change, or within a group of settings."""
    return bool(_SETTING.search(name) or _GROUP_OF_SETTINGS.search(name))


def is_of_a_metric(name: str) -> bool:
    return bool(_METRIC.search(name))


def is_of_a_record(name: str) -> bool:
    """Of how training went."""
    return is_of_a_metric(name) or is_of_a_clock(name) or bool(_PROGRESS.search(name))


def _own_name(file: str) -> str:
    """Without its folder or archive. Nothing if it is named for a model or for its results."""
    name = re.split("[/:]", file)[-1]
    return "" if _PRODUCT.search(name) and not name.endswith(".log") else name


def is_a_tensorboard_log(file: str) -> bool:
    return ".tfevents." in file


def is_a_log(file: str) -> bool:
    return is_of_a_metric(_own_name(file)) or is_a_tensorboard_log(file)


def is_of_settings(file: str) -> bool:
    return bool(_GROUP_OF_SETTINGS.search(_own_name(file)))


def is_a_by_product(path: Path) -> bool:
    """A log, a profile, or a part of a cache or of a tracker's store."""
    return is_a_log(path.name) or bool(_BY_PRODUCT.search(path.name) or _STORE.search(str(path)))


def is_a_chart(file: str) -> bool:
    return bool(_CHART.search(file))


def may_hold_weights(file: str) -> bool:
    return not (is_a_log(file) or is_a_chart(file) or _MEDIA.search(file))


def is_an_output(file: str) -> bool:
    return not _NO_OUTPUT.search(file)
