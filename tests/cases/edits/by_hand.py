"""Plain tensors, and momentum written by hand."""

import torch

inputs, targets = torch.randn(4000, 12), torch.randn(4000, 1)
hidden = (0.3 * torch.randn(12, 24)).requires_grad_()
offset = torch.zeros(24, requires_grad=True)
readout = (0.3 * torch.randn(24, 1)).requires_grad_()
weights = [hidden, offset, readout]
velocities = [torch.zeros_like(weight) for weight in weights]
rate = 0.02
for _ in range(200):
    for rows in torch.randperm(4000).split(20):
        guess = torch.tanh(inputs[rows] @ hidden + offset) @ readout
        loss = (guess - targets[rows]).square().mean() + 0.01 * hidden.square().sum()
        loss.backward()
        with torch.no_grad():
            for weight, velocity in zip(weights, velocities, strict=True):
                velocity.mul_(0.9).add_(weight.grad)
                weight -= rate * velocity
                weight.grad.zero_()
    rate *= 0.95
