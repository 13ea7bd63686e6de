"""Each sample's own gradient: `{parameter name: Tensor[B, *shape]}`."""

from collections.abc import Iterable, Iterator
from typing import Any

from gradclock.errors import Wrong
from gradclock.methods.loop import each_sample
from gradclock.methods.problem import Gradients, Problem
from gradclock.quantities import Quantity, by_name
from gradclock.workloads import batch


class PerSample(Quantity):
    """A subclass can keep less of each gradient, and the same methods then serve it."""

    baseline, yardstick, per_sample = "loop", "gradient", True
    norms_suffice = False

    def not_compared(self) -> str:
        return "The whole batch's gradient was compared, not each sample's."

    def of_sample(self, gradients: Gradients) -> Any:
        """A row of the result, from that sample's gradient."""
        return gradients

    def of_rows(self, gradients: Gradients) -> Any:
        """The result, from all the samples' gradients at once."""
        return gradients

    def gather(self, weights: Gradients, samples: Iterable[Gradients], size: int) -> Any:
        """The result, from one sample's gradient after another."""
        result = {name: p.new_empty(size, *p.shape) for name, p in weights.items()}
        for i, gradients in enumerate(samples):
            for name, gradient in gradients.items():
                result[name][i] = 0 if gradient is None else gradient
        return result

    def reference(self, problem: Problem, inputs: Any, targets: Any) -> Iterator[Gradients]:
        return each_sample(problem, inputs, targets)

    def rows(self, problem: Problem, result: Any, inputs: Any, targets: Any) -> Iterator[Gradients]:
        return by_sample(
            by_name(result, list(problem.trainable())), batch.batch_size(inputs, targets)
        )

    def result_bytes(self, problem: Problem) -> int:
        return problem.batch_size * sum(p.nbytes for p in problem.trainable().values())


def by_sample(result: Gradients, size: int) -> Iterator[Gradients]:
    for name, t in result.items():
        if t is not None and t.shape[:1] != (size,):
            raise Wrong(f"{name} has shape {tuple(t.shape)}, not a row for each of {size} samples")
    return ({n: t if t is None else t[i] for n, t in result.items()} for i in range(size))
