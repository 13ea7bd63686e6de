"""Where ranks wait for each other, and the part of a sharded tensor that one of them holds."""

import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradclock.torch_ext.private.versions import serves

_COLLECTIVES = "torch.distributed.distributed_c10d"
_LAUNCH = re.compile("_?(all|reduce|broadcast|gather|scatter|send|recv|(monitored_)?barrier)")


@serves("Following several ranks")
def collective_waits() -> list[tuple[Any, str]]:
    """The holder and name of each function that blocks until a collective is done."""
    from torch.distributed import _functional_collectives as functional

    return [(torch.distributed.Work, "wait"), (functional, functional.wait_tensor.__name__)]


def collective_launches() -> list[tuple[Any, str]]:
    """The same for each method that starts one."""
    group = torch.distributed.ProcessGroup
    return [(group, name) for name in vars(group) if _LAUNCH.match(name)]


def collective_name(frame: FrameType | None) -> str:
    """Of the outermost function of `torch.distributed` on the stack. Without one it is `wait`."""
    name = "wait"
    while frame:
        if frame.f_globals.get("__name__") == _COLLECTIVES:
            name = frame.f_code.co_name
        frame = frame.f_back
    return name


@serves("Following several ranks")
def around_ddp_forward() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """The holder and name of what DDP calls before its module's forward pass, and after it."""
    ddp = torch.nn.parallel.DistributedDataParallel
    return (ddp, ddp._pre_forward.__name__), (ddp, ddp._post_forward.__name__)


@serves("Following several ranks")
def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass. Callbacks run after its last node, in the order given."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@serves("Following several ranks")
def default_store() -> Any:
    """The key-value store through which the default process group met."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`, as the weights of FSDP2 are."""
    module = sys.modules.get("torch.distributed.tensor")
    return bool(module and isinstance(tensor, module.DTensor))


@serves("Following several ranks")
def local_part(tensor: Any) -> Tensor:
    """This rank's shard, as the same object each time. Any other tensor is its own."""
    return tensor._local_tensor if is_sharded(tensor) else tensor
