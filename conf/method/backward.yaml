target: gradclock.methods.reverse:Backward
quantities: [gradient, input_gradient]
order: 10
usage: |
  {loss}.backward()
