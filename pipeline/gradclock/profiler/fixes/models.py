"""Fixes that change how a model computes, and keep what it computes."""

import ast
from collections.abc import Iterator

import torch
from torch import nn

from gradclock.profiler.evidence import MODEL_PHASES, Clue
from gradclock.profiler.fixes.base import Edits, Fix
from gradclock.profiler.fixes.observed import Observed
from gradclock.profiler.patches.bindings import source_of
from gradclock.profiler.patches.rewrites import IT
from gradclock.profiler.upcoming import word_of
from gradclock.torch_ext.layouts import image_format, is_scattered

_SAME_DRAWS = 'options={{"fallback_random": True}}'  # so that compiled dropout draws as it did
_BY_LAYOUT, _BY_COMPILING = 0.3, 0.3  # guesses at the part of a model's time that each may save
_MODULES = {"torch", "F", "functional", "self", "linalg", "fft"}


class SparseGradients(Fix):
    """Give large embedding tables a gradient that holds only the rows that were looked up."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if not (clue := seen.clue("dense_embedding")):
            return
        blamed, sites = {site.module for site in clue.sites}, seen.observer.modules
        tables = [
            module
            for model in seen.models
            for module in model.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and sites[id(module)].module in blamed
        ]

        def edits() -> Edits:
            for table in tables:
                if seen.observer.makers.is_direct(table):
                    yield from seen.set_argument(table, "sparse", "True")
                else:
                    yield from seen.after([table], "{0}.sparse = True")

        if tables:
            yield cls(name="sparse", edits=edits(), clue=clue)


def _operands(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BinOp(left=left, right=right):
            return [left, right]
        case ast.Call(func=ast.Attribute(value=owner), args=args) if word_of(owner) not in _MODULES:
            return [owner, *args]
        case ast.Call(args=args):
            return args
    return []


def _gathered(seen: Observed, clue: Clue) -> Edits:
    """The operand is in the call that is named like the operator, or else in the innermost."""
    source = source_of(clue.site.file)
    ops = (op for op in seen.evidence.ops if op.site == clue.site and not op.backward)
    found = [
        (op, i) for op in ops for i, x in enumerate(op.inputs) if is_scattered(x.shape, x.stride)
    ]
    for op, index in sorted(found, key=lambda each: -each[0].seconds)[:1]:
        nodes = [node for node in source.at(clue.site.line, ast.expr) if _operands(node)]
        named = (
            n for n in nodes if word_of(getattr(n, "func", n)) in (op.name, "einsum", "matmul")
        )
        products = (n for n in nodes if isinstance(getattr(n, "op", None), ast.MatMult))
        for node in [*named, *products, *nodes[::-1]][:1]:
            given = [each for each in _operands(node) if not isinstance(each, ast.Constant)]
            for operand in given[index : index + 1] if len(given) == len(op.inputs) else given[:1]:
                yield from source.wrap(operand, f"{IT}.contiguous()")


class Contiguous(Fix):
    """Call `.contiguous()` on the scattered operand of one line."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        clues = (clue for clue in seen.clues if clue.cause == "strided_operand")
        for number, clue in enumerate(clues, 1):
            name = "contiguous" if number == 1 else f"contiguous_{number}"
            yield cls(name=name, edits=_gathered(seen, clue), clue=clue)


def _image_formats(model: nn.Module) -> dict[torch.memory_format, bool]:
    """The channels-last formats that its weights could have, and whether all of them do."""
    found: dict[torch.memory_format, bool] = {}
    for weight in model.parameters():
        if layout := image_format(weight):
            # A 1×1 or depthwise filter is contiguous in both formats, so only its strides tell.
            converted = torch.empty_like(weight, device="meta", memory_format=layout)
            found[layout] = found.get(layout, True) and weight.stride() == converted.stride()
    return found


class ChannelsLast(Fix):
    """Convert a model's weights. Its activations follow, from the first convolution on."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        clue, saves = seen.clue("memory_format"), _BY_LAYOUT * seen.share(*MODEL_PHASES)
        doubt = seen.later.may_need_plain_weights() if seen.later else ""
        condition = doubt and f"no later code needs the weights in their usual layout, and {doubt}"
        for name in ("channels_last", "channels_last_3d"):
            wanted = {getattr(torch, name): False}
            if models := [model for model in seen.models if _image_formats(model) == wanted]:
                edits = seen.after(models, f"{{0}}.to(memory_format=$torch.{name})")
                yield cls(name=name, edits=edits, clue=clue, saves=saves, condition=condition)


class ChannelsLastInputs(Fix):
    """Convert the images of a model that has no convolution to do so."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if (clue := seen.clue("memory_format")) and not any(map(_image_formats, seen.models)):
            convert = "inputs[0].contiguous(memory_format=$torch.channels_last)"
            code = f"{{0}}.register_forward_pre_hook(lambda _, inputs: ({convert}, *inputs[1:]))"
            edits, condition = seen.after(seen.models[:1], code), seen.if_a_model_is_copied()
            yield cls(name="channels_last", edits=edits, clue=clue, condition=condition)


class CudaGraph(Fix):
    """Capture a factory's gradient, so that Python launches one graph."""

    method = "autograd_graph"

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        can_capture = seen.evidence.can_capture and seen.evidence.goal.baseline == "backward"
        if can_capture and (clue := seen.clue("launch_overhead")):
            call = f'gradclock.{seen.evidence.goal.name}(model, loss_fn, "{cls.method}")'
            yield cls(name="cuda_graph", edits=(), clue=clue, advice=f"Capture them with {call}.")


def _is_torchs(model: nn.Module) -> bool:
    """Then its method `compile` would do nothing, as the compiler skips torch's files."""
    return type(model).forward.__module__.startswith("torch.")


def _compiled(seen: Observed, models: list[nn.Module]) -> Edits:
    for model in models:
        code = f"{{0}}.compile({_SAME_DRAWS})"
        if _is_torchs(model):
            code = f"{{0}}.forward = $torch.compile({{0}}.forward, {_SAME_DRAWS})"
        yield from seen.after([model], code)


class Compile(Fix):
    """Use `torch.compile` on each model that has more than one layer to fuse."""

    compiles = True

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        models = [model for model in seen.models if any(True for _ in model.children())]
        if models and not seen.evidence.compiled:
            yield cls(
                name="compile",
                edits=_compiled(seen, models),
                saves=_BY_COMPILING * seen.share(*MODEL_PHASES),
                condition=seen.if_a_model_is_copied() if any(map(_is_torchs, models)) else "",
                by_gradient=False,
            )
