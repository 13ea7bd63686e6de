"""A script's process group. Its ranks meet in the sandbox, as copies of it run side by side."""

import os
import socket
import sys
import threading
from contextlib import suppress
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlparse

import psutil
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradclock.errors import BadInput
from gradclock.runner.loops.steps import Finished, Steps
from gradclock.runner.ranks.launching import Launches
from gradclock.runner.ranks.world import World
from gradclock.runner.sandbox.redirect import replace_everywhere
from gradclock.runner.workers.serving import line
from gradclock.torch_ext.frames import USER, rank

# What `torchrun` gives a lone rank.
LONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "GROUP_RANK": "0", "WORLD_SIZE": "1"}
LONE_RANK |= {"LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
CAUSE = "cause"  # the key under which a rank tells the others why it has ended early
_LAST_MESSAGES_S = 0.5


def supply_variables() -> None:
    """To a script that counts on them. One that only asks whether they are set finds none."""
    kind: Any = type(os.environ)
    plain = kind.__getitem__

    def read(table: Any, name: str) -> str:
        is_needed = name in LONE_RANK and rank(sys._getframe(1).f_code.co_filename) == USER
        if is_needed and not (line.is_rank or "RANK" in table):
            os.environ.update({key: table.get(key, value) for key, value in LONE_RANK.items()})
        return plain(table, name)

    kind.__getitem__ = read


def _place(given: dict[str, Any]) -> tuple[int, int]:
    """The rank and the world's size, from the arguments, their address or the environment."""
    in_address = dict(parse_qsl(urlparse(given.get("init_method") or "").query))

    def value(name: str) -> int:
        if given.get(name, -1) not in (-1, None):
            return given[name]
        return int(in_address.get(name) or os.environ.get(name.upper(), LONE_RANK[name.upper()]))

    return value("rank"), value("world_size")


def meet_in(folder: Path, steps: Steps, launches: Launches, label: str) -> None:
    """From now on, whatever address the script names."""
    plain, groups = dist.init_process_group, list[str]()

    @wraps(plain)
    def init(*args: Any, **named: Any) -> None:
        given = signature(plain).bind(*args, **named).arguments
        own, size = _place(given)
        if not line.is_ours:
            raise BadInput(
                "gradclock cannot follow a rank that is started in this way. Start it with "
                "torch.multiprocessing.spawn, or leave that to ranks=."
            )
        if size > 1 and not (line.is_rank or launches.started):
            steps.end(
                BadInput(
                    f"{label} waits for {size} ranks, and is the only one. Give ranks={size}. On "
                    "several machines, use gradclock.observe() in the job."
                )
            )
        if size > 1 and not line.is_rank:
            line.become_rank(own)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        groups.append(f"file://{folder}/group{len(groups)}")
        given.update(init_method=groups[-1], store=None, rank=own, world_size=size)
        plain(**given)
        if len(groups) == 1:
            steps.connect(dist.FileStore(str(folder / "world")), own, size)

    replace_everywhere({plain: init})


def refuse_uneven_joins(steps: Steps, label: str) -> None:
    """Within `join()`, a rank that has run out of batches only answers the others' exchanges."""
    plain: Any = DistributedDataParallel.join_hook

    def refuse() -> None:
        steps.end(
            BadInput(
                f"Rank {steps.world.rank} of {label} runs out of batches before the others, and "
                "gradclock can follow only ranks that take the same steps. Give them as many "
                "batches each, as DistributedSampler does."
            )
        )

    def join_hook(model: DistributedDataParallel, **named: Any) -> Any:
        hook = plain(model, **named)
        hook.main_hook = refuse
        return hook

    DistributedDataParallel.join_hook = join_hook  # type: ignore[method-assign, assignment]


def require_one(world: World, label: str) -> None:
    """After the first step."""
    if line.is_rank and not world.store and os.environ.get("WORLD_SIZE") != "1":
        raise BadInput(
            f"{label} starts no process group, so each of its processes trains by itself. Run it "
            "as one process, without ranks=."
        )


def leave(world: World, reason: Exception) -> None:
    """Hang up soon, as the end of this process would. Ranks that wait for this one then fail."""

    def shut() -> None:
        connections = psutil.Process().net_connections("tcp")
        for connection in (each for each in connections if each.raddr):  # gloo must go on listening
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as own:
                own.shutdown(socket.SHUT_RDWR)

    if world.size > 1:
        if not isinstance(reason, Finished):
            world.post(CAUSE, reason)
        threading.Timer(_LAST_MESSAGES_S, shut).start()
