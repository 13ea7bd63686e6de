"""Per-sample gradients from each layer's input and the gradient of its output."""
