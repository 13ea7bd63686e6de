target: gradclock.methods.hvp:DoubleBackward
quantities: [hvp]
order: 10
