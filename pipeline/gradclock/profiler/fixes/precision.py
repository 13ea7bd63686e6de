"""Fixes that compute with fewer digits. They change the result, so they are the user's choice."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from gradclock.profiler.fixes.base import Fix, ModelFix, Observed
from gradclock.profiler.fixes.models import Intercepting, convert_inputs
from gradclock.torch_ext import batch, switches


def _cast(old: torch.dtype, new: torch.dtype, tree: Any) -> Any:
    return batch.map_tensors(lambda t: t.to(new) if t.dtype == old else t, tree)


def _cast_outputs(model: nn.Module, old: torch.dtype, new: torch.dtype) -> None:
    """So that the loss still meets the type of its targets."""
    model.register_forward_hook(lambda _, __, output: _cast(old, new, output))


def _has_float32_products(seen: Observed) -> bool:
    products = (op for op in seen.evidence.trace.ops if op.flops and op.inputs)
    return any(op.inputs[0].dtype == "torch.float32" for op in products)


@dataclass(kw_only=True)
class Float32(ModelFix):
    """Compute in float32 where float64 has crept in."""

    is_inside: bool  # whether forward itself makes float64 tensors, or holds them as constants
    keeps_result = False

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if clue := seen.clue("float64"):
            is_inside = any(
                x.dtype == "torch.float32" for op in seen.evidence.ops for x in op.inputs
            )
            line = "{0}.float()  # and make its inputs, targets and constants float32"
            more = {"name": "float32", "clue": clue, "is_inside": is_inside}
            yield from cls.of(seen, seen.models, line, **more)

    def change(self, model: nn.Module) -> None:
        narrow = partial(_cast, torch.float64, torch.float32)
        is_wide = any(weight.dtype == torch.float64 for weight in model.parameters())
        model.float()
        convert_inputs(model, narrow)
        if self.is_inside:
            Intercepting(lambda f, args, kwargs: narrow(f(*narrow(args), **kwargs))).wrap(model)
        if is_wide:
            _cast_outputs(model, torch.float32, torch.float64)


class Tf32(Fix):
    keeps_result = False

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        is_off = switches.precisions()["cuda.matmul"] != "tf32"
        if seen.observer.steps.device.has_tf32 and is_off and _has_float32_products(seen):
            code = 'torch.set_float32_matmul_precision("high")'
            yield cls(name="tf32", code=code, by_gradient=False)

    def on_model(self, number: int, model: nn.Module) -> None:
        torch.set_float32_matmul_precision("high")


@dataclass(kw_only=True)
class Bf16(ModelFix):
    """Run each model under autocast."""

    device: str
    keeps_result = False

    @classmethod
    def find(cls, seen: Observed) -> Iterator[Fix]:
        if _has_float32_products(seen):
            kind = seen.observer.steps.device.place.type
            line = f'{{0}}.forward = torch.autocast("{kind}", torch.bfloat16)({{0}}.forward)'
            line += "  # and call .float() on its output"
            yield from cls.of(seen, seen.models, line, name="bf16", by_gradient=False, device=kind)

    def change(self, model: nn.Module) -> None:
        model.forward = torch.autocast(self.device, torch.bfloat16)(model.forward)
        _cast_outputs(model, torch.bfloat16, torch.float32)
