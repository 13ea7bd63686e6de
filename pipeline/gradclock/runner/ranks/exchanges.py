"""Noticing where a rank's thread exchanges tensors with the others, or waits for them."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradclock.results.records import COMMUNICATION
from gradclock.torch_ext import private
from gradclock.torch_ext.patching import replaced

if TYPE_CHECKING:
    from gradclock.runner.loops.steps import Steps

# What `DistributedDataParallel` does before its forward pass, after that, and after backward.
BUFFERS, SEARCH, GRADIENTS = "buffers", "search", "gradients"


class Exchange(NamedTuple):
    name: str  # one of those three, or a collective's, as in `all_reduce`
    is_launch: bool = False  # of a collective, as opposed to the wait for it


class Exchanges:
    """Each is the phase `communication` of its step. On an accelerator the host does not wait."""

    def __init__(self, steps: "Steps") -> None:
        self.steps = steps
        self.due: DistributedDataParallel | None = None  # that the next backward pass will average
        self.has_scattered = False  # in this backward pass, as FSDP2 does with its gradients

    def watch(self, stack: ExitStack) -> None:
        before, after = private.around_ddp_forward()
        handlers: dict[tuple[Any, str], Any] = dict.fromkeys(private.collective_waits(), self._wait)
        handlers |= dict.fromkeys(private.collective_launches(), self._launch)
        handlers |= {before: self._before_forward, after: self._after_forward}
        for (holder, name), handler in handlers.items():
            stack.enter_context(replaced(holder, name, _uncompiled(handler, getattr(holder, name))))

    def _within(self, exchange: Exchange, call: Callable[[], Any]) -> Any:
        steps = self.steps
        if not steps.is_in_the_loop or steps.phase == COMMUNICATION or steps.device.queues_work:
            return call()
        with steps.exchanging(exchange):
            return call()

    def _launch(self, call: Callable[[], Any], group: object) -> Any:
        name = private.collective_name(sys._getframe())
        self.has_scattered |= name.startswith("reduce_scatter")
        return self._within(Exchange(name, is_launch=True), call)

    def _wait(self, call: Callable[[], Any], work: object) -> Any:
        return self._within(Exchange(private.collective_name(sys._getframe())), call)

    def _before_forward(self, call: Callable[[], Any], model: DistributedDataParallel) -> Any:
        return self._within(Exchange(BUFFERS), call)

    def _after_forward(self, call: Callable[[], Any], model: DistributedDataParallel) -> Any:
        if torch.is_grad_enabled():
            self.due = model if model.require_backward_grad_sync else None
        return self._within(Exchange(SEARCH), call)

    def backward(self, roots: Sequence[Tensor], run: Callable[[], Any]) -> Any:
        """DDP waits for the averages in a callback at the pass's end. Ours comes just before it."""
        model, self.due, steps = self.due, None, self.steps
        if model is None:
            self.has_scattered = False
            result = run()
            steps.shape.update(["averaged"] * self.has_scattered)
            return result
        steps.shape["averaged"] += 1
        if steps.device.queues_work or not roots[0].grad_fn:
            return run()
        with ExitStack() as stack:

            def enter() -> None:
                stack.enter_context(steps.exchanging(Exchange(GRADIENTS)))

            hook = roots[0].grad_fn.register_prehook(lambda _: private.after_backward(enter))
            stack.callback(hook.remove)
            return run()


def _uncompiled(handler: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    def call(subject: object, *args: Any, **named: Any) -> Any:
        return handler(partial(plain, subject, *args, **named), subject)

    return torch.compiler.disable(call)
