target: gradclock.methods.verified:layerwise
quantities: [per_sample, per_sample_norm]
order: 30
checks_itself: true
