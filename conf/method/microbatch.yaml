target: gradclock.methods.microbatch:Microbatch
quantities: [gradient, input_gradient]
order: 40
options: {parts: 4}
