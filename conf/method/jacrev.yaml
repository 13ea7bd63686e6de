target: gradclock.methods.jacobian:Jacrev
quantities: [jacobian]
order: 20
listed_with: [_compiled]
