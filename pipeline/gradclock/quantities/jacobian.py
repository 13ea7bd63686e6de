"""Each sample's output differentiated by its input: `Tensor[B, *output shape, *input shape]`."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradclock.errors import Wrong
from gradclock.methods.jacobian.checks import scattered
from gradclock.methods.jacobian.ends import Followed, output_at, rows_of, subject
from gradclock.methods.jacobian.sizing import sizes
from gradclock.methods.ownership.refusals import refusing_uncut
from gradclock.methods.problem import Gradients, Problem
from gradclock.methods.snapshot import guarding
from gradclock.methods.state import has_state
from gradclock.quantities.input_gradient import InputGradient
from gradclock.torch_ext import batch
from gradclock.torch_ext.heartbeat import beat
from gradclock.torch_ext.samples import COUPLED, refuse_batch_norm


def _alone(inputs: Any, index: int) -> Any:
    return batch.cut_out(inputs, slice(index, index + 1), len(subject(inputs)))


class Jacobian(InputGradient):
    noun, baseline, compared_as = "Jacobian", "loop", "jacobian"
    needs = "a floating-point input", "For token ids, pass their embeddings"

    def loss_of(self, problem: Problem, output: Any, targets: Any) -> Tensor:
        """The workload's own loss plays no part."""
        output = rows_of(output, None)
        return (output * scattered(output)).sum()

    def leaves(self, problem: Problem) -> Callable[..., tuple[Any, ...]]:
        def leaves(inputs: Any, *rest: Any) -> tuple[Any, ...]:
            leaf = subject(inputs).detach().requires_grad_()
            return batch.replaced(inputs, [subject(inputs)], [leaf.clone()]), *rest, {"input": leaf}

        return leaves

    def reference(self, problem: Problem, inputs: Any, targets: Any) -> Iterator[Gradients]:
        state = problem.state() if problem.dynamic or has_state(problem, inputs) else None
        for i in range(len(subject(inputs))):
            beat()
            if state and i:
                state.restore()
            sample = _alone(inputs, i)
            with guarding(state):
                found = torch.autograd.functional.jacobian(
                    lambda x, sample=sample: output_at(problem, sample, x).flatten(),
                    subject(sample).detach(),
                )
            yield {"the Jacobian": found.flatten()}

    def rows(self, problem: Problem, result: Any, inputs: Any, targets: Any) -> Iterator[Gradients]:
        x = subject(inputs)
        fits = isinstance(result, Tensor) and result.dim() >= x.dim() and len(result) == len(x)
        if not fits or result.shape[result.dim() - x.dim() + 1 :] != x.shape[1:]:
            raise Wrong("it returned no tensor of shape (samples, *output shape, *input shape)")
        return ({"the Jacobian": row.flatten()} for row in result)

    def result_bytes(self, problem: Problem) -> int:
        return subject(problem.work.inputs).nbytes * sizes(problem, problem.work.inputs).outputs

    def require_defined(self, problem: Problem, inputs: Any, targets: Any) -> list[str]:
        refuse_batch_norm(problem.model, COUPLED.replace("gradient", self.noun))
        point = subject(inputs).detach().requires_grad_()
        trial = replace(problem, cache=dict(problem.cache))
        with problem.restored():
            Followed(trial, nullcontext())(batch.cloned(inputs), point)
        with problem.restored(), refusing_uncut():
            output_at(problem, batch.cloned(_alone(inputs, 0)), point[:1])
        return (
            ["One sample cannot show that a method keeps samples apart."] if len(point) == 1 else []
        )
