target: gradclock.methods.hvp:Repeated
quantities: [hvp]
order: 60
yardstick: true
