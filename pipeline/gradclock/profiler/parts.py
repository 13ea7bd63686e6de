"""A step's loader and optimizer: where each was built, and the least that each must do."""

import copy
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from gradclock.errors import name_of
from gradclock.profiler.charges import Site, Spot
from gradclock.profiler.evidence import Evidence, Part
from gradclock.profiler.rounds import Rounds
from gradclock.torch_ext import batch, private
from gradclock.torch_ext.frames import calling_line
from gradclock.torch_ext.patching import replaced
from gradclock.torch_ext.weights import held_by


class Makers:
    """The line that built each module, loader and optimizer."""

    def __init__(self) -> None:
        self.lines: dict[int, tuple[object, Any]] = {}  # by id, for as long as each lives

    def _note(self, made: object) -> None:
        frame: Any = sys._getframe(2)
        while frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is made:
            frame = frame.f_back  # past its own class's `super().__init__()`
        if made is not None and (key := id(made)) not in self.lines:
            forgets = weakref.ref(made, lambda _: self.lines.pop(key, None))
            self.lines[key] = forgets, calling_line(start=frame)

    def _noting(self, build: Any) -> Any:
        @wraps(build)
        def noted(made: object, *args: Any, **kwargs: Any) -> None:
            self._note(made)
            build(made, *args, **kwargs)

        return noted

    @contextmanager
    def watching(self) -> Iterator[None]:
        register = nn.modules.module.register_module_module_registration_hook
        with ExitStack() as stack:
            stack.enter_context(register(lambda parent, name, child: self._note(child)))
            for kind in (nn.Module, DataLoader, Optimizer):
                noted = self._noting(vars(kind)["__init__"])
                stack.enter_context(replaced(kind, "__init__", noted))
            yield

    def site(self, made: object, otherwise: Site, name: str = "") -> Site:
        file, line = self.lines.get(id(made), (None, None))[1] or otherwise[:2]
        return Site(file, line, name)


def bytes_of(tree: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in batch.tensors(tree))


def loader_part(loader: object, site: Site, data: Any) -> Part:
    workers = loader.num_workers if isinstance(loader, DataLoader) else 0
    return Part(name_of(type(loader)), site, 2 * bytes_of(data), workers)


def follow_workers(seen: Evidence, loader: Any, rounds: Rounds, home: Site) -> None:
    """Share the wait for other processes among the lines that fetch one batch in this one."""
    here = copy.copy(loader)
    here.num_workers = here.timeout = 0

    def fetch() -> None:
        next(iter(here))
        rounds.end("data", home)

    with suppress(Exception):  # it may need its `worker_init_fn`
        seconds = rounds.run(fetch).seconds()
        waited = seen.wall.pop(Spot(home, "data"), 0) / sum(seconds.values())
        seen.wall.update({spot: spent * waited for spot, spent in seconds.items()})
        seen.trace.calls = rounds.calls() | seen.trace.calls


def optimizer_part(optimizers: Sequence[Optimizer], site: Site) -> Part:
    """It must read the gradients, and read and write the weights and its state."""
    name = " and ".join(dict.fromkeys(name_of(type(each)) for each in optimizers))
    groups = [group for each in optimizers for group in each.param_groups]
    nbytes = sum(
        3 * bytes_of(held_by(o)) + 2 * bytes_of(list(o.state.values())) for o in optimizers
    )
    options = []
    in_use = {
        "fused": any(group.get("fused") for group in groups),
        "foreach": any(map(private.uses_foreach, optimizers)),
    }
    for option, is_used in in_use.items():
        if is_used:
            break
        if all(option in each.defaults for each in optimizers):
            options.append(option)
    return Part(name, site, nbytes, options=options)
