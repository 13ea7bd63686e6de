target: gradclock.methods.reverse:Backward
quantities: [gradient, input_gradient]
order: 10
usage: |
  model.zero_grad()
  loss = {loss}
  loss.backward()
