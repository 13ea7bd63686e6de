"""The messages for samples that affect each other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from gradclock.errors import Mixed, Unsupported, name_of, summary
from gradclock.methods.ownership.outcomes import UNKNOWN
from gradclock.methods.ownership.places import Place
from gradclock.methods.ownership.trace import Trace
from gradclock.methods.problem import Problem

_SEQUENTIAL = nn.RNNBase, nn.MultiheadAttention
_BATCH_FIRST = (
    " The batch is cut into samples by its first dimension. If that is the sequence, put the batch "
    "first, and transpose inside the model."
)


def mixed(problem: Problem, trace: Trace, places: list[Place]) -> Unsupported:
    """It is `Mixed`, which no other method would mend, unless it rests on a guess."""
    for doubt in (doubt for doubt in trace.doubts if doubt.cause == UNKNOWN):
        return Unsupported(
            f"The samples cannot be followed through {doubt.site[0]}{doubt.place.at}, and seem to "
            "affect each other. Replace that, or use method=loop."
        )
    names = {id(layer): name for name, layer in problem.model.named_modules()}
    layer, at = places[0].layer, " or".join(dict.fromkeys(p.at for p in places if p.at))
    if id(layer) in names:
        who = f"Layer {names[id(layer)]!r}" if names[id(layer)] else "The model's forward"
        what = type(layer).__name__
    else:
        who, what = "The loss", name_of(problem.work.loss_fn or problem.model)
    layers = (m for m in problem.model.modules() if isinstance(m, _SEQUENTIAL))
    return Mixed(
        f"{who} ({what}){at} makes samples affect each other, so that no sample has a "
        f"{problem.goal.noun} of its own. Make that work on each sample by itself."
        + ("" if all(layer.batch_first for layer in layers) else _BATCH_FIRST)
    )


@contextmanager
def refusing_uncut(whole: Callable[[], object] = object) -> Iterator[None]:
    """Around a pass of a part of the batch. If the `whole` fails too, its error is the caller's."""
    try:
        yield
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        cause = summary(error, 120)
    else:
        return
    whole()
    raise Mixed(
        "The batch cannot be cut into samples by its first dimension: the model runs on the whole, "
        f"but not on a part ({cause}). Give each input that differs between samples a row for "
        "each, and rearrange it inside the model."
    )
