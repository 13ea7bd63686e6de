"""The `gradclock` command. It imports little, so that help and typing errors answer at once."""

import errno
import io
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from gradclock.commands.arguments import Arguments, ours, parse
from gradclock.errors import BadInput, unknown
from gradclock.version import __version__

HELP = """\
gradclock: which way of computing a PyTorch gradient is fastest, is it right, and why is it slow?

  gradclock explain train.py -- ITS ARGS    where the time goes, by source line, and what to change
  gradclock explain python train.py ARGS    the same, as you would paste it; or train.ipynb
  gradclock explain train.py ranks=2        the same on several ranks; or paste torchrun ...
  gradclock explain trace.json.gz           the same, from torch.profiler's trace, or a folder
  gradclock tune train.py -- ITS ARGS       the fastest changes that need no rewrite, each checked
  gradclock compare old.py new.py -- ARGS   trains alike? faster? exits 1 if not, 3 if unchecked
  gradclock compare model.py:build rev=main that git revision against your working tree
  gradclock run model.py:build [SETTINGS]   time and check each way to your model's gradient
  gradclock run train.py 'batch_size=[32,64]' -- --batch-size {batch_size}
                                            sweep a script's own flags; also {device}, {args.NAME}
  gradclock run study=per_sample            run a study; -m makes a job of each a,b combination
  gradclock report FOLDER... [out=FOLDER]   render stored results, and log them to MLflow
  gradclock check                           the smallest difference that this machine resolves
  gradclock init FOLDER [model.py:build]    a DVC and MLflow project around your model or script
  gradclock machine [out=FILE]              the hardware and versions that timings depend on

A script may also be a module's name, or a factory such as model.py:build: a function that
takes batch_size and returns (model, inputs, targets, loss_fn).
Settings are Hydra overrides. A list, as in 'method=[loop,vmap]', is measured in turns.

  quantity=    gradient, input_gradient, per_sample, per_sample_norm, clipped_sum,
               hvp, jacobian, step, epoch
  method=      backward, autograd, func, loop, vmap, layerwise, ..., or all
  device=      cpu, cuda, cuda:N, mps, xpu, all
  layout=      as_built, contiguous, permuted, strided, channels_last
  precision=   as_built, fp32, tf32, bf16
  batch_size=  threads=  ranks=  +args.NAME=  seconds=  timeout=  budget=
  out=  name=  tracking=off  size=full  debug=true

`gradclock run --cfg job` prints every setting.
"""
COMMANDS = ("run", "explain", "tune", "compare", "report", "check", "init", "machine")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or {"-h", "--help"} & set(ours(words)) or words[0] == "help":
        print(HELP, end="")
        return 0 if words else 2
    if words[0] == "--version":
        print(f"gradclock {__version__}")
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal has no µ
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if words[0] not in COMMANDS:
            raise unknown("command", words[0], COMMANDS)
        arguments = parse(words)
        if arguments.multirun and words[0] != "run":
            raise BadInput(f"-m is for `gradclock run`. Run `gradclock {words[0]}` without it.")
        return _dispatch(words[0], arguments)
    except BadInput as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:  # it names the folder, once a run has one
        advice = ""
        if interrupt.args:
            advice = f" With {shlex.quote(f'out={interrupt.args[0]}')}, the same command resumes."
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        return 130
    except OSError as error:
        if not error.filename and error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        print(
            f"Cannot write {error.filename or 'the output'}: {error.strerror}. Earlier results "
            "are whole. Make room, and run the same command again.",
            file=sys.stderr,
        )
        return 1


def _dispatch(command: str, arguments: Arguments) -> int:
    from gradclock.runner.workers.processes import zygote

    times = command not in ("report", "init") and not arguments.show_config
    with zygote() if times else nullcontext():  # torch loads while Hydra and the rest do
        from gradclock.commands import actions

        shows = arguments.show_config and command not in ("report", "init", "machine")
        return vars(actions)["show_config" if shows else command](arguments)
