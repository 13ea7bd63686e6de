target: gradclock.methods.forward_mode:ForwardMode
quantities: [gradient, input_gradient]
order: 50
