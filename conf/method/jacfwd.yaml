target: gradclock.methods.jacobian:Jacfwd
quantities: [jacobian]
order: 30
