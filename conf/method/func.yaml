target: gradclock.methods.reverse:func
quantities: [gradient, input_gradient]
order: 30
