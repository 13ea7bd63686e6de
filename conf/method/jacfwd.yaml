target: gradclock.methods.jacobian:Jacfwd
quantities: [jacobian]
order: 30
listed_with: [_compiled]
