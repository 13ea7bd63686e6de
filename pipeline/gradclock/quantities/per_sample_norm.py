"""The L2 norm of each sample's gradient, over all trainable weights: `Tensor[B]`."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from gradclock.methods.layerwise.samples import SampleGradients
from gradclock.methods.loop import norms
from gradclock.methods.problem import Gradients
from gradclock.quantities.per_sample import BySample


class PerSampleNorm(BySample):
    norms_suffice, label = True, "norm"

    def of_sample(self, gradients: Gradients) -> Tensor:
        return vector_norm(torch.stack([vector_norm(g) for g in gradients.values()]))

    def of_samples(self, samples: SampleGradients) -> Tensor:
        return samples.norms().to(samples.dtype)

    def of_rows(self, gradients: Gradients) -> Tensor:
        return norms(g for g in gradients.values() if g is not None)
