"""Training steps over all that the loader yields."""

from gradclock.quantities.step import Step


class Epoch(Step):
    waits = (True,)
    explained_as = "step"
