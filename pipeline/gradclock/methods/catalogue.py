"""The methods that gradclock ships, as plain data. `checks/builders.py` has their code."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradclock.errors import spelling

_TRAINING = {"step", "epoch"}  # these fetch their own batches, which no recording can repeat
SUFFIXES = "_compiled_graph", "_compiled", "_graph"


@dataclass(frozen=True)
class MethodSpec:
    """A shipped method, a file of a project's `conf/method/`, or a workload's own method `base`."""

    name: str
    base: str = ""
    target: str = ""
    quantities: tuple[str, ...] = ()
    options: dict[str, object] = field(default_factory=dict)
    compile: bool = False
    graph: bool = False
    requires: str = ""
    order: int = 100
    listed: bool = True  # whether a run takes it without its being named
    listed_with: tuple[str, ...] = ()  # the suffixes with which a run takes it, too
    checks_itself: bool = False
    yardstick: bool = False  # shown beside the others, and never named as the winner
    usage: str = ""
    targets: dict[str, str] = field(default_factory=dict)  # for quantities that need other code
    compiles_itself: bool = False
    shipped: str = ""  # the shipped method whose code it runs, unless it has a `target`

    @property
    def is_own(self) -> bool:
        """Whether the workload brings its code."""
        return not (self.target or self.shipped)

    @property
    def compiles(self) -> bool:
        return self.compile or self.compiles_itself


def _wrapped(method: MethodSpec, suffix: str) -> MethodSpec:
    return replace(
        method,
        name=method.name + suffix,
        compile="_compiled" in suffix,
        graph="_graph" in suffix,
        listed=suffix in method.listed_with,
        listed_with=(),
        usage="",
    )


def with_listed(method: MethodSpec) -> list[MethodSpec]:
    """The method, and those of its compiled and captured forms that a run takes unasked."""
    return [method, *(_wrapped(method, suffix) for suffix in method.listed_with)]


def find(name: str, among: Mapping[str, MethodSpec]) -> MethodSpec | None:
    """One of these methods, or with a suffix its compiled or captured form."""
    for spelt in (name, spelling(name)):
        if spelt in among:
            return among[spelt]
        for suffix in SUFFIXES:
            plain = among.get(spelt.removesuffix(suffix))
            if plain and not (plain.compiles or plain.graph or _TRAINING & {*plain.quantities}):
                return _wrapped(plain, suffix)
    return None


def in_order(methods: Iterable[MethodSpec]) -> dict[str, MethodSpec]:
    """By name, with their listed forms. A quantity's first method is its default."""
    plain = {method.name: method for method in methods}
    forms = {form.name: form for method in plain.values() for form in with_listed(method)} | plain
    ordered = sorted(forms.values(), key=lambda m: (m.compiles or m.graph, m.order, m.name))
    return {method.name: method for method in ordered}


def _shipped(name: str, quantities: tuple[str, ...], order: int, **more: Any) -> MethodSpec:
    return MethodSpec(name, name, shipped=name, quantities=quantities, order=order, **more)


def _variation(method: MethodSpec, ending: str, **options: object) -> MethodSpec:
    """The method with other options. It runs only when it is named."""
    name = f"{method.name}_{ending}"
    return replace(method, name=name, options=options, listed=False, listed_with=())


_GRADIENTS, _STEPS = ("gradient", "input_gradient"), ("step", "epoch")
_ROWS = "per_sample", "per_sample_norm"
_BY_SAMPLE = *_ROWS, "clipped_sum"
_ALL_FORMS, _COMPILED = ("_compiled", "_graph", "_compiled_graph"), ("_compiled",)
# The lines that a report shows for a method that needs no function of ours.
_BACKWARD = "model.zero_grad()\nloss = {loss}\nloss.backward()"
_COMPILE = f"model.compile()  # once; the same as torch.compile(model), in place\n{_BACKWARD}"
_AUTOGRAD = "loss = {loss}\ngradients = torch.autograd.grad(loss, {leaves}, allow_unused=True)"
_STEP = "    loss = {loss}\n    loss.backward()\n    optimizer.step()\n    optimizer.zero_grad()"
_LOADED = "for {item} in loader:\n    inputs, targets = {arrange}\n" + _STEP
_RESIDENT = "batches = [{arrange} for {item} in loader]  # once\n"
_RESIDENT += "for inputs, targets in batches:\n" + _STEP

_MICROBATCH = _shipped("microbatch", _GRADIENTS, 40, options={"parts": 4})
_VMAP = _shipped("vmap", _BY_SAMPLE, 20, listed_with=_ALL_FORMS)
_BACKPACK = _shipped("backpack", _ROWS, 62, requires="backpack")
SHIPPED = (
    _shipped("backward", _GRADIENTS, 10, usage=_BACKWARD),
    _shipped("autograd", _GRADIENTS, 20, usage=_AUTOGRAD, listed_with=_ALL_FORMS),
    _shipped("func", _GRADIENTS, 30, listed_with=_COMPILED),
    _MICROBATCH,
    _variation(_MICROBATCH, "16", parts=16),
    _variation(_MICROBATCH, "64", parts=64),
    _shipped("forward_mode", _GRADIENTS, 50),
    _shipped("torch_compile", _GRADIENTS, 100, usage=_COMPILE, compiles_itself=True),
    _shipped("loop", (*_BY_SAMPLE, "jacobian"), 10),
    _VMAP,
    _variation(_VMAP, "chunked", chunk_size=16),
    _variation(_VMAP, "math", math_attention=True),
    _shipped("layerwise", _BY_SAMPLE, 30, checks_itself=True, listed_with=_ALL_FORMS),
    _shipped("ghost", ("per_sample_norm",), 40, checks_itself=True, options={"ghost": True}),
    _shipped("auto", (*_BY_SAMPLE, "hvp", "jacobian"), 45, checks_itself=True, listed=False),
    _shipped("opacus_ghost", ("clipped_sum",), 59, requires="opacus"),
    _shipped("opacus_hooks", _BY_SAMPLE, 60, requires="opacus", options={"mode": "hooks"}),
    _shipped("opacus_expanded", _ROWS, 61, requires="opacus", options={"mode": "expanded"}),
    _BACKPACK,
    _variation(_BACKPACK, "save_memory", save_memory=True),
    _shipped("double_backward", ("hvp",), 10, listed_with=_ALL_FORMS),
    _shipped("forward_over_reverse", ("hvp",), 20, listed_with=_ALL_FORMS),
    _shipped("reverse_over_forward", ("hvp",), 30, listed_with=_ALL_FORMS),
    _shipped("repeated", ("hvp",), 60, yardstick=True),
    _shipped("jacrev", ("jacobian",), 20, listed_with=_COMPILED),
    _shipped("jacfwd", ("jacobian",), 30, listed_with=_COMPILED),
    _shipped("dataloader", _STEPS, 10, usage=_LOADED),
    _shipped("resident", _STEPS, 20, usage=_RESIDENT, options={"resident": True}),
)
