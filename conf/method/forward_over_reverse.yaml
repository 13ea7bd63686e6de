target: gradclock.methods.hvp:ForwardOverReverse
quantities: [hvp]
order: 20
