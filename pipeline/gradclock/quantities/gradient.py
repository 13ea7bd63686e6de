"""The batch's gradient by the trainable weights: `{parameter name: Tensor}`."""

from gradclock.quantities import Quantity


class Gradient(Quantity):
    pass
