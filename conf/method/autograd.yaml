target: gradclock.methods.reverse:Autograd
quantities: [gradient, input_gradient]
order: 20
usage: |
  loss = {loss}
  gradients = torch.autograd.grad(loss, {leaves}, allow_unused=True)
listed_with: [_compiled, _graph, _compiled_graph]
