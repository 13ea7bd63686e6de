"""The program of the zygote and its workers. It imports torch only when they need it."""

from gradclock.runner.workers import zygote
from gradclock.runner.workers.serving import Answerer


def _load() -> Answerer:
    from gradclock.commands.handlers import answer
    from gradclock.runner.sandbox.redirect import index_modules
    from gradclock.torch_ext.private import preload

    preload()
    index_modules()
    return answer


def main() -> None:
    zygote.main(_load)
