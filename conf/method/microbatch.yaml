target: gradclock.methods.microbatch:microbatch
quantities: [gradient, input_gradient]
order: 40
options: {parts: 4}
