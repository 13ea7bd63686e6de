"""The ways to compute a quantity. Each takes a `Problem` and returns `call(inputs, targets)`."""
