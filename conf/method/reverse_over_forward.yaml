target: gradclock.methods.hvp:ReverseOverForward
quantities: [hvp]
order: 30
