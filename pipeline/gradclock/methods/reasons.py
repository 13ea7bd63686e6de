"""Turning a method's failure into a reason that says what to change."""

from gradclock.errors import Unsupported, Wrong
from gradclock.results.records import PER_SAMPLE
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
    "view size is not compatible": "Call reshape instead of view, or keep layout=as_built",
}


def why_not(error: BaseException, quantity: str) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    fallback = "loop" if quantity in PER_SAMPLE else "backward"
    if isinstance(error, Wrong):
        return f"On this model {error}. Use method={fallback}."
    text = str(error).lower()
    advice = next((f"{fix}, or use" for sign, fix in _ADVICE.items() if sign in text), "Use")
    return f"{located(error).rstrip('.')}. {advice} method={fallback}."
