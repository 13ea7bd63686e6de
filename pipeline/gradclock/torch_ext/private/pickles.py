"""The names under which torch pickles its tensors and modules."""

from collections.abc import Mapping
from typing import Any

import torch

STORAGE_FROM_BYTES = "torch.storage", "_load_from_bytes"  # outside `torch.save`


def tensor_builder(module: str, name: str) -> Any:
    """What a pickle means by this name, if a dense tensor needs it. Or else None."""
    if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
        return lambda build, subclass, given, attributes: build(*given)
    if module == "torch._utils" and name.startswith(("_rebuild_tensor", "_rebuild_parameter")):
        return getattr(torch._utils, name)
    is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
    return vars(torch)[name] if is_dtype else None


def pickled_members(state: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """If this is a module's state: the tensors that its state dict has, and its children."""
    if "_modules" not in state:
        return None
    left_out = state["_non_persistent_buffers_set"]
    buffers = {name: each for name, each in state["_buffers"].items() if name not in left_out}
    return dict(state["_parameters"]) | buffers, state["_modules"]
