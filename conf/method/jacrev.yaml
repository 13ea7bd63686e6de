target: gradclock.methods.jacobian:Jacrev
quantities: [jacobian]
order: 20
