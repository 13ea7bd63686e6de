"""Turning a method's failure into a reason that says what to change."""

import re
import traceback
from pathlib import Path

import torch

from gradclock.errors import Skipped, Unsupported, Wrong, summary
from gradclock.methods import workload
from gradclock.torch_ext.frames import PACKAGE, USER, located, rank, shown

OURS = "A fault in gradclock"
_TORCH = Path(torch.__file__).parent
_MACHINERY = re.compile(
    r"(autograd|_functorch|_inductor|_dynamo|fx|cuda|nn/(modules|utils)|optim|utils/data)/"
)
_PEERS = {"opacus", "backpack"}
# These only pass a call on.
_RELAYS = ("handle", "__torch_dispatch__", "__torch_function__", "guarded")
_NO_WAITING = "A CUDA graph cannot wait for the GPU. Remove item() and copies from the CPU"
_INNER = "Take the loss's own derivatives with torch.func"
_ADVICE = {
    "setup_context": "Give the autograd.Function a setup_context and generate_vmap_rule = True",
    "saved tensor hooks": "torch.func cannot run checkpointing. Turn it off",
    "use_reentrant": "Pass use_reentrant=False to checkpoint",
    ".item()": "Replace the branch on a tensor's value by torch.where",
    "data-dependent": "Replace the branch on a tensor's value by torch.where",
    "_local_scalar_dense": "Replace the branch on a tensor's value by torch.where",
    "sparse": "Build the embedding with sparse=False",
    "forward ad": "Replace the operator that has no forward-mode rule",
    "batching rule": "Replace the operator that vmap has no rule for",
    "capturing": _NO_WAITING,
    "synchronizing": _NO_WAITING,
    "support double backward": "Compile it with method=autograd_compiled",
    "donated buffers": "Compile it with method=autograd_compiled",
    "differentiated tensor": _INNER,
    "tensor.requires_grad_()": _INNER,
    "view size is not compatible": "Call reshape instead of view",
}


def is_fault(error: BaseException) -> bool:
    """Whether the method's own code failed, and not the model or what the method hands it to."""
    if isinstance(error, Unsupported | Wrong | Skipped):
        return False
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_relative_to(_TORCH):
            inside = path.relative_to(_TORCH).as_posix()
            if _MACHINERY.match(inside):
                return False
        elif frame.filename == workload.__file__ or _PEERS & set(path.parts[:-1]):
            return False
        elif (
            path.is_relative_to(PACKAGE) and not rank(frame.filename) and frame.name not in _RELAYS
        ):
            return True
    return True


def fault(error: BaseException) -> str:
    """In a method of the user's, its line. In one of ours, our line, for the report."""
    frames = traceback.extract_tb(error.__traceback__)
    last = next(
        f for f in reversed(frames) if rank(f.filename) or Path(f.filename).is_relative_to(PACKAGE)
    )
    if rank(last.filename) == USER:
        return located(error)
    where = f"{shown(last.filename)}:{last.lineno}"
    return f"{OURS}, at {where}: {summary(error).rstrip('.')}. Please report it."


def why_not(error: BaseException, plain: str, method: str = "") -> str:
    """`plain` is the quantity's baseline."""
    if isinstance(error, Unsupported):
        return str(error)
    if is_fault(error):
        return fault(error)
    if isinstance(error, Wrong):
        return f"On this model {error}. Use method={plain}."
    otherwise = "run it as built, on the CPU" if method == plain else f"use method={plain}"
    text = str(error).lower()
    advice = next((f"{fix}, or" for sign, fix in _ADVICE.items() if sign in text), "Mend that, or")
    return f"{located(error).rstrip('.')}. {advice} {otherwise}."
