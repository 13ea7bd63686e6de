target: gradclock.methods.verified:layerwise
quantities: [per_sample_norm]
order: 40
options: {ghost: true}
checks_itself: true
