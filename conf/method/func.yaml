target: gradclock.methods.reverse:func
quantities: [gradient, input_gradient]
order: 30
listed_with: [_compiled]
