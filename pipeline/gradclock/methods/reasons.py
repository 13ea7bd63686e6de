"""Turning a method's failure into a reason that says what to change."""

from gradclock.errors import Unsupported, Wrong
from gradclock.results.records import PER_SAMPLE, TRAINING
from gradclock.workloads.frames import located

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
    "capturing": "A CUDA graph cannot wait for the GPU. Remove item() and copies from the CPU",
    "view size is not compatible": "Call reshape instead of view",
}


def why_not(error: BaseException, quantity: str, method: str = "") -> str:
    if isinstance(error, Unsupported):
        return str(error)
    plain = (
        "loop" if quantity in PER_SAMPLE else "dataloader" if quantity in TRAINING else "backward"
    )
    if isinstance(error, Wrong):
        return f"On this model {error}. Use method={plain}."
    otherwise = "run it as built, on the CPU" if method == plain else f"use method={plain}"
    text = str(error).lower()
    advice = next((f"{fix}, or" for sign, fix in _ADVICE.items() if sign in text), "Mend that, or")
    return f"{located(error).rstrip('.')}. {advice} {otherwise}."
