"""Fixes that change how a model computes, and keep what it computes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradclock.errors import name_of
from gradclock.profiler.fixes.base import Fix, ModelFix, Observed, place
from gradclock.runner.loops.roots import path_to
from gradclock.torch_ext import batch
from gradclock.torch_ext.frames import Line, calling_line
from gradclock.torch_ext.layouts import image_format, is_scattered, to_channels_last

_NO_ARITHMETIC = re.compile(
    r".*[^_]_|__(get|getitem|setitem|len|iter|i[a-z]+)__|size|dim|numel|stride|is_.*|new_.*|.*_like"
    r"|view|permute|transpose|t|movedim|(un)?squeeze|expand|select|narrow|unbind|split|chunk|detach"
)
_SAME_DRAWS = {"fallback_random": True}  # so that compiled dropout draws as it did


def convert_inputs(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """On every call, which pays for it."""
    model.register_forward_pre_hook(
        lambda _, args, kwargs: batch.map_tensors(convert, (args, kwargs)), with_kwargs=True
    )


class Intercepting(TorchFunctionMode):
    """Hands each torch function of a model's forward pass to `call(function, args, kwargs)`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        return self.call(func, args, kwargs or {})

    def wrap(self, model: nn.Module) -> None:
        plain = model.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            with self:
                return plain(*args, **kwargs)

        model.forward = forward


@dataclass(kw_only=True)
class SparseGradients(Fix):
    """Give large embedding tables a gradient that holds only the rows that were looked up."""

    tables: tuple[tuple[int, str], ...]  # the model's number, and the table's name

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if not (clue := seen.clue("dense_embedding")):
            return
        blamed, sites = {site.module for site in clue.sites}, seen.observer.modules
        tables = {
            (model.number, name): (path_to(model.variable, name), module)
            for model in seen.models
            for name, module in model.module.named_modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and sites[id(module)].module in blamed
        }
        if tables:
            yield cls(
                name="sparse",
                code="\n".join(f"{path}.sparse = True" for path, _ in tables.values()),
                where=seen.after(*(seen.models[number].module for number, _ in tables)),
                clue=clue,
                tables=tuple(tables),
            )

    def on_model(self, number: int, model: nn.Module) -> None:
        for name, table in model.named_modules():
            if (number, name) in self.tables:
                vars(table)["sparse"] = True


@dataclass(kw_only=True)
class Contiguous(Fix):
    """Call `.contiguous()` on the scattered operands of one line."""

    line: Line

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        clues = (clue for clue in seen.clues if clue.cause == "strided_operand")
        for number, clue in enumerate(clues, 1):
            yield cls(
                name="contiguous" if number == 1 else f"contiguous_{number}",
                code=".contiguous()",
                where=place("on the strided operand at", clue.site),
                clue=clue,
                line=clue.site[:2],
            )

    def on_model(self, number: int, model: nn.Module) -> None:
        def gather(tensor: Tensor) -> Tensor:
            return tensor.contiguous() if is_scattered(tensor.shape, tensor.stride()) else tensor

        def call(func: Any, args: tuple, kwargs: dict) -> Any:
            computes = not _NO_ARITHMETIC.fullmatch(name_of(func))
            if computes and calling_line() in (self.line, None):
                args = batch.map_tensors(gather, args)
            return func(*args, **kwargs)

        Intercepting(call).wrap(model)


def _image_formats(model: nn.Module) -> dict[torch.memory_format, bool]:
    """The channels-last formats that its weights could have, and whether all of them do."""
    found: dict[torch.memory_format, bool] = {}
    for weight in model.parameters():
        if layout := image_format(weight):
            # A 1×1 or depthwise filter is contiguous in both formats, so only its strides tell.
            converted = torch.empty_like(weight, device="meta", memory_format=layout)
            found[layout] = found.get(layout, True) and weight.stride() == converted.stride()
    return found


class ChannelsLast(ModelFix):
    """Convert a model's weights. Its activations follow, from the first convolution on."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        for name in ("channels_last", "channels_last_3d"):
            wanted = {getattr(torch, name): False}
            models = [model for model in seen.models if _image_formats(model.module) == wanted]
            line, clue = f"{{0}}.to(memory_format=torch.{name})", seen.clue("memory_format")
            yield from cls.of(seen, models, line, name=name, clue=clue)

    def change(self, model: nn.Module) -> None:
        model.to(memory_format=getattr(torch, self.name))  # type: ignore[call-overload]


class ChannelsLastInputs(ModelFix):
    """Convert the images of a model that has no convolution to do so."""

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if clue := seen.clue("memory_format"):
            models = [model for model in seen.models if not _image_formats(model.module)]
            line = "# give {0} its images as .contiguous(memory_format=torch.channels_last)"
            if len(models) == len(seen.models):
                yield from cls.of(seen, models, line, name="channels_last", clue=clue)

    def change(self, model: nn.Module) -> None:
        convert_inputs(model, to_channels_last)


class CudaGraph(Fix):
    """Capture a factory's gradient, so that Python launches one graph."""

    method = "autograd_graph"

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        can_capture = seen.evidence.can_capture and seen.evidence.goal.baseline == "backward"
        if can_capture and (clue := seen.clue("launch_overhead")):
            call = f'gradclock.{seen.evidence.goal.name}(model, loss_fn, "{cls.method}")'
            where = "before the loop, to call in place of forward and backward"
            yield cls(
                name="cuda_graph",
                code=f"compute = {call}",
                where=where,
                clue=clue,
                advice=f"Capture them with {call}.",
            )


def _is_torchs_own(module: nn.Module) -> bool:
    """Its `compile` method would compile nothing, as the compiler skips torch's files."""
    return type(module).forward.__module__.startswith("torch.")


class Compile(ModelFix):
    """Use `torch.compile` on each model that has more than one layer to fuse."""

    compiles = True

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        models = [model for model in seen.models if any(True for _ in model.module.children())]
        options = 'options={{"fallback_random": True}}'
        line = f"{{0}}.compile({options})"
        if any(_is_torchs_own(model.module) for model in models):
            line = f"{{0}}.forward = torch.compile({{0}}.forward, {options})"
        if not seen.evidence.compiled:
            yield from cls.of(seen, models, line, name="compile", by_gradient=False)

    def change(self, model: nn.Module) -> None:
        if _is_torchs_own(model):
            model.forward = torch.compile(model.forward, options={**_SAME_DRAWS})
        else:
            model.compile(options={**_SAME_DRAWS})
