"""A model that is one rank's copy. Its results are that rank's own, and nothing is exchanged."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradclock.errors import Unsupported
from gradclock.torch_ext import private

_SHARDING = {"FSDPModule", "FullyShardedDataParallel"}


class _Local(nn.Module):
    """In the wrapper's place, so that the weights keep their names."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def without_ddp(model: nn.Module) -> nn.Module:
    return _Local(model.module) if isinstance(model, DistributedDataParallel) else model


def ranks() -> int:
    """In this process's group, or 0 without one."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def require_local(model: nn.Module) -> None:
    """Raise Unsupported if a pass through it would involve other ranks."""
    if not ranks():
        return
    for name, module in model.named_modules():
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if kinds & _SHARDING or any(map(private.is_sharded, module.parameters(recurse=False))):
            raise Unsupported(
                "The model's weights are sharded among the ranks, as by FSDP, so none has a "
                "sample's whole gradient. Use DistributedDataParallel."
            )
        is_synced = isinstance(module, nn.SyncBatchNorm) and module.training
        if is_synced or isinstance(module, DistributedDataParallel):
            raise Unsupported(
                f"`{name}` is a {type(module).__name__}, which exchanges tensors with other ranks. "
                "Pass a model that has none inside it."
            )
